"""An adapter under training, through PEFT, and the folders that it is saved in."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlray.errors import UserError
from rlray.extras import require
from rlray.models import lora
from rlray.models.spec import ModelSpec, named_weights

# PEFT is an extra, so it is imported on use.
if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer

_NAME = "default"
_WEIGHTS, _CONFIG = "adapter_model.safetensors", "adapter_config.json"


def attach(model: PreTrainedModel, spec: ModelSpec) -> PreTrainedModel:
    """Freezes a model on the CPU or the meta device, and gives it a new adapter in fp32 that changes nothing yet."""
    require("lora")
    import peft

    linear, targets = list(lora.linear_layers(model)), lora.targets(model, spec.lora)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=spec.lora.rank,
        lora_alpha=spec.lora.alpha,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
    )
    try:
        with torch.device(model.device):
            peft.inject_adapter_in_model(config, model, _NAME)
    except ValueError as error:
        raise UserError(f"lora: PEFT cannot adapt this model: {error}") from None
    for factor in factors(model).values():
        factor.data = factor.data.float()
    if spec.lora.quantize:
        from rlray.models.nf4 import Nf4Linear  # bitsandbytes is optional.

        for path in (f"{name}.base_layer" if name in targets else name for name in linear):
            model.set_submodule(path, Nf4Linear(model.get_submodule(path), spec.dtype))
    return model.eval()


def factors(model: nn.Module) -> dict[str, nn.Parameter]:
    """The adapter's tensors, under the names that they travel and are saved by."""
    found: dict[str, nn.Parameter] = {}
    for name, layer in _layers(model).items():
        a, b = lora.factor_names(name)
        found |= {a: layer.lora_A[_NAME].get_parameter("weight"), b: layer.lora_B[_NAME].get_parameter("weight")}
    return found


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """The model is its base meanwhile. PEFT's own switch would also change `requires_grad`, behind FSDP's back."""
    layers = _layers(model).values()
    for layer in layers:
        layer.set_scale(_NAME, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_NAME, 1)


def _layers(model: nn.Module) -> dict[str, "LoraLayer"]:
    from peft.tuners.lora import LoraLayer

    return {name: part for name, part in model.named_modules() if isinstance(part, LoraLayer)}


def write(folder: Path, model: PreTrainedModel, tensors: Mapping[str, Tensor], base: str) -> None:
    """PEFT's files. `base` is the model's name in the run's config."""
    save_file(dict(tensors), folder / _WEIGHTS, {"format": "pt"})
    config = model.peft_config[_NAME]
    dataclasses.replace(config, base_model_name_or_path=base, inference_mode=True).save_pretrained(str(folder))


def read(folder: Path) -> dict[str, Tensor]:
    return load_file(folder / _WEIGHTS)


@torch.no_grad()
def write_merged(target: Path, adapter: Path, spec: ModelSpec) -> None:
    """A Hugging Face folder of the policy, in fp32. Its tokenizer and stop ids are those saved with the adapter."""
    model = spec.base(torch.float32)
    weights, settings = named_weights(model), lora.merge_settings(model, spec.lora)
    for name, tensor in lora.merge(weights.items(), read(adapter), *settings, model.device):
        if tensor is not weights[name]:
            weights[name].copy_(tensor)
    # Transformers loads generation settings that it refuses to save. The adapter's copy replaces these.
    model.generation_config = type(model.generation_config)()
    model.save_pretrained(target)
    shutil.copytree(adapter, target, ignore=shutil.ignore_patterns(_WEIGHTS, _CONFIG), dirs_exist_ok=True)
