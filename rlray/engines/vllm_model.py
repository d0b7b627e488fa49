"""The form in which vLLM serves a model: unquantized, as a text model, and under its checkpoint's tensor names."""

import copy
import hashlib
import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

from rlray.errors import UserError
from rlray.host import cache_folder
from rlray.models.checkpoint_names import StoredPart, stored_parts
from rlray.models.spec import ModelSpec, named_weights
from rlray.models.wrappers import is_wrapper

OTHER_ENGINE = "Set generators.engine=transformers."


@dataclass(frozen=True)
class ServedModel:
    folder: Path
    """The folder that vLLM starts from."""
    class_name: str
    has_weights: bool
    """Whether vLLM reads weights there as it starts. Otherwise the folder has only a config."""
    has_towers: bool
    """Whether this is a wrapper whose decoder has no class of its own, so that vLLM has to leave the towers out."""
    parts: dict[str, list[StoredPart]]
    """What vLLM is given for each of the learner's tensors."""

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        skeleton = spec.skeleton(spec.dtype)
        served = _text_model(skeleton)
        try:
            parts = stored_parts(served)
        except UserError as error:
            raise UserError(f"{error}, so vLLM cannot be updated. {OTHER_ENGINE}") from None
        if served.config.model_type == "gpt_oss":
            parts = {name: _one_for_each_expert(name, parts_of_one) for name, parts_of_one in parts.items()}
        if served is not skeleton:
            names = _names_in_text_model(skeleton, served)
            parts = {name: parts[names[name]] if name in names else [] for name in named_weights(skeleton)}

        has_weights = served is skeleton and not spec.quantization and spec.start.folder is None
        folder = spec.folder if has_weights else _config_folder(served, spec)
        return cls(folder, type(served).__name__, has_weights, is_wrapper(served.config), parts)


def _text_model(skeleton: PreTrainedModel) -> PreTrainedModel:
    """Returns the skeleton of a wrapper's text-only class, if it has one. vLLM then needs no processor for images."""
    config = copy.deepcopy(skeleton.config.get_text_config())
    if not is_wrapper(skeleton.config) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return skeleton
    # The wrapper's config decides this, and its text config may disagree.
    config.tie_word_embeddings = skeleton.get_output_embeddings().weight is skeleton.get_input_embeddings().weight
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=skeleton.dtype)


def _names_in_text_model(wrapper: PreTrainedModel, text_model: PreTrainedModel) -> dict[str, str]:
    """Maps the names of a wrapper's decoder and head to the names of the same tensors in the text-only class."""
    names = {}
    pairs = [
        (wrapper.get_decoder(), text_model.get_decoder()),
        (wrapper.get_output_embeddings(), text_model.get_output_embeddings()),
    ]
    for in_wrapper, in_text_model in pairs:
        old_prefix = _module_name(wrapper, in_wrapper)
        new_prefix = _module_name(text_model, in_text_model)
        for name in in_wrapper.state_dict():
            names[f"{old_prefix}.{name}"] = f"{new_prefix}.{name}"
    return names


def _module_name(model: nn.Module, wanted: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is wanted)


def _one_for_each_expert(name: str, parts: list[StoredPart]) -> list[StoredPart]:
    """Splits gpt-oss's stacks of experts. vLLM reads a whole stack when it starts, and drops it in a reload."""
    layer, experts, projection = name.partition(".experts.")
    if not experts:
        return parts
    (stack,) = parts
    count, *shape = stack.shape
    step, *strides = stack.strides
    return [
        StoredPart(f"{layer}.experts.{index}.{projection}", tuple(shape), tuple(strides), index * step)
        for index in range(count)
    ]


def _config_folder(served: PreTrainedModel, spec: ModelSpec) -> Path:
    """Writes the served model's config, with the model's own code if that may run.

    The folder is named after its contents, because the path is part of the key of vLLM's cache of compiled code.
    """
    config = json.loads(served.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    config["architectures"] = [type(served).__name__]
    files = {"config.json": json.dumps(config).encode()}
    if spec.trust_remote_code:
        files |= {path.name: path.read_bytes() for path in sorted(spec.folder.glob("*.py"))}

    folder = cache_folder() / "vllm" / "configs" / hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        partial = folder / f"{name}.{uuid.uuid4().hex}"  # Other generators write the same files.
        partial.write_bytes(content)
        partial.replace(folder / name)
    return folder
