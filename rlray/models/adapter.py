"""The LoRA adapter that the learner trains through PEFT, and the folders that it is saved in."""

import contextlib
import dataclasses
import functools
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
from rlray.models.experts import adapted_forward
from rlray.models.hub import ADAPTER_WEIGHTS
from rlray.models.spec import ModelSpec

# PEFT is an extra, so it is imported on use.
if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer

_ADAPTER_NAME = "default"


def attach(model: PreTrainedModel, spec: ModelSpec) -> PreTrainedModel:
    """Freezes a model that is on the CPU or the meta device, and adds an fp32 adapter.

    The adapter changes nothing yet, or as much as the spec's starting adapter does.
    """
    require("lora")
    import peft

    # These are listed before PEFT wraps the targets and adds linear layers of its own.
    linear_names = list(lora.linear_layers(model))
    targets = lora.target_layers(model, spec.lora)
    expert_names = [name for name in targets if name not in linear_names]
    linear_targets = [name for name in targets if name in linear_names]
    expert_weights = [f"{name}.{matrix}" for name in expert_names for matrix in lora.expert_matrices(targets[name])]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=spec.lora.rank,
        lora_alpha=spec.lora.alpha,
        target_modules=linear_targets,
        target_parameters=expert_weights or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
    )
    try:
        with torch.device(model.device):
            peft.inject_adapter_in_model(config, model, _ADAPTER_NAME)
    except ValueError as error:
        raise UserError(f"lora: PEFT cannot adapt this model: {error}") from None
    # PEFT shortens these to endings such as "q_proj", which in the original may also name a vision tower's layers.
    model.peft_config[_ADAPTER_NAME].target_modules = linear_targets
    for name in expert_names:
        wrapper = model.get_submodule(name)
        wrapper.forward = functools.partial(adapted_forward, wrapper, _ADAPTER_NAME)
    for factor in factors(model).values():
        factor.data = factor.data.float()
    spec.start.copy_into(factors(model), spec.lora.alpha / spec.lora.rank)

    if spec.lora.quantize:
        from rlray.models.nf4 import Nf4Linear  # bitsandbytes is optional.

        for name in linear_names:
            path = f"{name}.base_layer" if name in targets else name
            model.set_submodule(path, Nf4Linear(model.get_submodule(path), spec.dtype))
    return model.eval()


def factors(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the adapter's A and B matrices, under the names that they are sent and saved by."""
    parameters: dict[str, nn.Parameter] = {}
    for layer_name, layer in _adapted_layers(model).items():
        a_name, b_name = lora.factor_names(layer_name)
        parameters[a_name] = layer.lora_A[_ADAPTER_NAME].get_parameter("weight")
        parameters[b_name] = layer.lora_B[_ADAPTER_NAME].get_parameter("weight")
    return parameters


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Disables the adapter inside the block, so that the model computes what its base does.

    This sets the adapter's scale to 0. PEFT's own switch would also change `requires_grad`, without FSDP knowing.
    """
    layers = _adapted_layers(model).values()
    for layer in layers:
        layer.set_scale(_ADAPTER_NAME, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_ADAPTER_NAME, 1)


def _adapted_layers(model: nn.Module) -> dict[str, "LoraLayer"]:
    from peft.tuners.lora import LoraLayer

    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def write(folder: Path, model: PreTrainedModel, tensors: Mapping[str, Tensor], spec: ModelSpec) -> None:
    """Saves the adapter's `tensors` as a PEFT folder. The weights that a starting adapter replaced go with them."""
    save_file(dict(tensors) | spec.start.replaced_for_peft(), folder / ADAPTER_WEIGHTS, {"format": "pt"})
    config = dataclasses.replace(
        model.peft_config[_ADAPTER_NAME],
        base_model_name_or_path=spec.name or str(spec.folder),
        revision=spec.commit,
        modules_to_save=spec.start.replaced_modules or None,
        inference_mode=True,
    )
    config.save_pretrained(str(folder))


def read(folder: Path) -> dict[str, Tensor]:
    """Returns the adapter's tensors from a PEFT folder."""
    return load_file(folder / ADAPTER_WEIGHTS)
