"""How a model is to be run, decided in one place for the learner and both engines."""

import contextlib
import copy
import inspect
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from rlray.config import Config, LoraConfig
from rlray.errors import UserError
from rlray.models.device import compute_dtype, own_device
from rlray.models.lora import adapter_shapes
from rlray.models.quantized import Quantization, check_quantization, check_unquantized, dequantized_weights
from rlray.models.source import ModelSource, find_model
from rlray.models.starting_adapter import StartingAdapter
from rlray.models.template import end_of_turn, load_tokenizer, set_template
from rlray.models.weight_files import has_head_of_its_own
from rlray.models.wrappers import auto_class, remove_towers, renamings_from_text_names

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT = 32_768


@dataclass(frozen=True)
class ModelSpec:
    """A model's files, and the device, precision, context, template and adapter that a run uses it with."""

    folder: Path
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    fp32_head: bool = True
    max_context: int | None = None
    trust_remote_code: bool = False
    chat_template: str = "model"
    lora: LoraConfig = field(default_factory=LoraConfig)
    start: StartingAdapter = field(default_factory=StartingAdapter)
    """The adapter that `model` names, if it names one. `folder` is then its base."""
    name: str | None = None
    """The full model's hub name or path, as a saved adapter records it."""
    commit: str | None = None

    @classmethod
    def from_config(cls, config: Config, weights: bool = True) -> Self:
        """Returns the spec of a run's model. With `weights=False`, a hub model's weights are not downloaded."""
        return cls.from_source(
            find_model(config.to_dict(), weights),
            device=own_device(),
            dtype=compute_dtype(config.precision.dtype),
            fp32_head=config.precision.fp32_head,
            max_context=config.generators.max_context,
            trust_remote_code=config.trust_remote_code,
            chat_template=config.chat.template,
            lora=config.lora,
        )

    @classmethod
    def from_source(cls, source: ModelSource, **options: Any) -> Self:
        """Returns the spec of these files, with `options` as its other fields."""
        spec = cls(source.folder, name=source.name, commit=source.commit, **options)
        if source.adapter is None:
            return spec
        skeleton = spec.skeleton(spec.dtype)
        with spec._reading("the adapter", source.adapter):
            start = StartingAdapter.read(source.adapter, skeleton)
        lora = spec.lora
        if lora.rank:
            start, lora = start.continued(skeleton, lora)
        return replace(spec, start=start, lora=lora)

    def folder_with(self, file_name: str) -> Path:
        """Returns the starting adapter's folder if it has that file, such as a tokenizer's, and else the model's."""
        adapter = self.start.folder
        return adapter if adapter and (adapter / file_name).is_file() else self.folder

    @cached_property
    def architecture(self) -> Any:
        """The Hugging Face config of the model as it is run: unquantized, and tied only if its files are."""
        config = copy.deepcopy(self._stored_architecture)
        if self.quantization:
            check_quantization(self.quantization, config.model_type)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        with self._reading("the weights"):
            if vars(config).get("tie_word_embeddings") and has_head_of_its_own(self.folder):
                config.tie_word_embeddings = False
                config.get_text_config().tie_word_embeddings = False
        return config

    @cached_property
    def quantization(self) -> Quantization | None:
        """The `quantization_config` of the model's files, which `load` undoes."""
        config = self._stored_architecture
        return vars(config).get("quantization_config") or vars(config.get_text_config()).get("quantization_config")

    @cached_property
    def _stored_architecture(self) -> Any:
        with self._reading("config.json"):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The model's tokenizer, with the run's chat template."""
        folder = self.folder_with("tokenizer_config.json")
        with self._reading("the tokenizer", folder):
            tokenizer = load_tokenizer(folder, self.architecture, self.trust_remote_code)
        set_template(tokenizer, self.chat_template)
        return tokenizer

    @property
    def position_limit(self) -> int | None:
        """The longest sequence that the model takes. One without position embeddings has no limit."""
        return getattr(self.architecture.get_text_config(), "max_position_embeddings", None)

    @cached_property
    def context(self) -> int:
        """The maximum number of tokens in a prompt and its reply together."""
        limit = self.position_limit
        if limit and self.max_context and self.max_context > limit:
            raise UserError(f"generators.max_context is {self.max_context}, but the model's limit is {limit}")
        wanted: int = self.max_context or min(limit or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
        switch = _rope_switch(self.architecture)
        if switch and wanted > switch:
            logger.warning(
                "The context is capped at %d tokens. Beyond that, this model's longrope changes the position encoding "
                "of all tokens, so they would not be trained as they were sampled.",
                switch,
            )
            return switch
        return wanted

    @cached_property
    def vocab_size(self) -> int:
        return int(self.architecture.get_text_config().vocab_size)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The ids that end a reply: the template's end of turn, the tokenizer's EOS and the generation config's.

        A model without a generation config has its EOS in config.json.
        """
        path = self.folder_with("generation_config.json") / "generation_config.json"
        with self._reading(path.name, path.parent):
            if not path.is_file():
                path = self.folder / "config.json"
            configured = json.loads(path.read_text()).get("eos_token_id")
        configured_ids = configured if isinstance(configured, list) else [configured]
        candidates = [self.tokenizer.eos_token_id, end_of_turn(self.tokenizer), *configured_ids]
        return frozenset(token_id for token_id in candidates if token_id is not None and token_id < self.vocab_size)

    @property
    def head_dtype(self) -> torch.dtype:
        return torch.float32 if self.fp32_head else self.dtype

    def load(self, dtype: torch.dtype, trained: Path | None = None) -> PreTrainedModel:
        """Loads the model onto its device, with dropout off. `trained` is a checkpoint's folder with other weights."""
        skeleton = self.skeleton(dtype)
        options = {"config": skeleton.config, "dtype": dtype, "output_loading_info": True}
        if trained:
            options["key_mapping"] = renamings_from_text_names(skeleton)
        folder = trained or self.folder
        with self._reading("the weights", folder):
            if self.quantization:
                weights = dequantized_weights(folder, self.quantization, dtype)
                model, report = type(skeleton).from_pretrained(None, state_dict=weights, **options)
            else:
                check_unquantized(folder)
                model, report = type(skeleton).from_pretrained(folder, **options)
        model.generation_config = skeleton.generation_config
        _prepare(model)
        missing = sorted(model.state_dict().keys() & report["missing_keys"])
        if missing:  # Transformers would fill these with random numbers.
            raise UserError(f"model: {folder} lacks {len(missing)} tensors, such as {missing[0]}")
        if not trained:
            self.start.apply_to(model)
        return model.to(self.device)

    def base(self, dtype: torch.dtype) -> PreTrainedModel:
        """Loads the frozen base model that a LoRA adapter is merged into, in host memory."""
        model = replace(self, device="cpu").load(dtype).requires_grad_(False)
        if self.lora.quantize:
            from rlray.models.nf4 import round_to_nf4  # bitsandbytes is optional.

            round_to_nf4(model)
        return model

    def skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        """Builds the model on the meta device, where it takes no memory."""
        with self._reading("the model"), torch.device("meta"):
            model = auto_class(self.architecture).from_config(
                copy.deepcopy(self.architecture), dtype=dtype, trust_remote_code=self.trust_remote_code
            )
        with self._reading("generation_config.json"), contextlib.suppress(OSError):
            # Without that file, the settings from config.json stay.
            model.generation_config = GenerationConfig.from_pretrained(self.folder)
        return _prepare(model)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the name and shape of every tensor in a weight update. With LoRA those are the adapter's."""
        model = self.skeleton(self.dtype)
        if self.lora.rank:
            return adapter_shapes(model, self.lora)
        return {name: tuple(tensor.shape) for name, tensor in named_weights(model).items()}

    @contextlib.contextmanager
    def _reading(self, what: str, folder: Path | None = None) -> Iterator[None]:
        """Turns an error in reading the model's files into a UserError that names `what` was being read."""
        try:
            yield
        except (UserError, MemoryError, RuntimeError):  # Torch reports a lack of memory as a RuntimeError.
            raise
        except Exception as error:  # noqa: BLE001 - The tokenizers library raises plain Exceptions.
            if not self.trust_remote_code and "trust_remote_code" in str(error):
                raise UserError(
                    f"model: {self.folder} needs its own Python code. To let that run, set trust_remote_code=true."
                ) from None
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"model: cannot load {what} in {folder or self.folder}: {cause}") from None


def _rope_switch(architecture: Any) -> int | None:
    """Returns the length beyond which a model with longrope uses its other frequencies."""
    rope = architecture.get_text_config().to_dict().get("rope_parameters") or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _prepare(model: PreTrainedModel) -> PreTrainedModel:
    """Removes a wrapper's towers, turns dropout off, and makes sure that the model accepts `logits_to_keep`."""
    remove_towers(model)
    if "logits_to_keep" not in inspect.signature(model.forward).parameters:
        # Code that comes with a model may not know this option. Callers also accept the logits of every token.
        model.register_forward_pre_hook(_without_logits_to_keep, with_kwargs=True)
    return model.eval()


def _without_logits_to_keep(model: torch.nn.Module, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {name: value for name, value in options.items() if name != "logits_to_keep"}


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns parameters and saved buffers by their Hugging Face names. A tied tensor appears under its first name."""
    weights = {}
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            weights[name] = tensor
    return weights


def layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Returns the model's repeated blocks: the children of the ModuleList that holds the most parameters."""
    module_lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    if not module_lists:
        return []
    largest = max(module_lists, key=_parameter_count)
    return list(largest)


def _parameter_count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
