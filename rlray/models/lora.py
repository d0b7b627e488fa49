"""The tensors of a LoRA adapter, and how they are merged into the base model. The engines need this, but not PEFT."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlray.config import LoraConfig
from rlray.errors import UserError


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns the model's linear layers by name, except for the LM head, which may be tied to the embedding."""
    head = model.get_output_embeddings()
    layers = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and module is not head:
            layers[name] = module
    return layers


def weight_matrix(layer: nn.Module) -> Tensor:
    """Returns a view of a linear layer's weight as [outputs, inputs]. GPT-2's Conv1D stores it transposed."""
    weight = layer.get_parameter("weight")
    return weight.T if isinstance(layer, Conv1D) else weight


def target_layers(model: PreTrainedModel, config: LoraConfig) -> dict[str, nn.Module]:
    """Returns the linear layers that `lora.targets` selects by the end of their names, in the model's order."""
    layers = linear_layers(model)
    if config.targets is None:
        return layers
    selected: set[str] = set()
    for suffix in config.targets:
        matches = [name for name in layers if name == suffix or name.endswith(f".{suffix}")]
        if not matches:
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise UserError(f"lora.targets: the model has no layer {suffix!r} that can be adapted, only {known}")
        selected.update(matches)
    return {name: layer for name, layer in layers.items() if name in selected}


def factor_names(layer: str) -> tuple[str, str]:
    """Returns the names that PEFT's files give to a layer's factors: A, [rank, inputs], and B, [outputs, rank]."""
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


def adapter_shapes(model: PreTrainedModel, config: LoraConfig) -> dict[str, tuple[int, ...]]:
    """Returns the name and shape of every tensor of an adapter for this model."""
    shapes: dict[str, tuple[int, ...]] = {}
    for layer_name, layer in target_layers(model, config).items():
        a_name, b_name = factor_names(layer_name)
        outputs, inputs = weight_matrix(layer).shape
        shapes[a_name] = (config.rank, inputs)
        shapes[b_name] = (outputs, config.rank)
    return shapes


def merge_settings(model: PreTrainedModel, config: LoraConfig) -> tuple[float, list[str]]:
    """Returns the `scale` and `transposed` arguments of `merge`, as plain values that can be sent to vLLM's workers."""
    scale = config.alpha / config.rank
    transposed = [name for name, module in model.named_modules() if isinstance(module, Conv1D)]
    return scale, transposed


def merge(
    base: Iterable[tuple[str, Tensor]],
    adapter: Mapping[str, Tensor],
    scale: float,
    transposed: Collection[str],
    device: torch.device,
) -> Iterator[tuple[str, Tensor]]:
    """Yields each (name, tensor) of `base`, with `scale * B @ A` added to the weight of every adapted layer.

    The sum is computed on `device` in fp32 and rounded once. The tensors of `base` are not changed.
    `transposed` names the layers whose weight is stored as [inputs, outputs].
    """
    # The seed is fixed, so that every worker and every version rounds with the same random numbers.
    rounding_rng = torch.Generator(device).manual_seed(0)
    for name, tensor in base:
        layer_name = name.removesuffix(".weight")
        a_name, b_name = factor_names(layer_name)
        if a_name not in adapter:
            yield name, tensor
            continue

        weight = tensor.to(device).float()
        a = adapter[a_name].to(device).float()
        b = adapter[b_name].to(device).float()
        if layer_name in transposed:
            merged = torch.addmm(weight, a.T, b.T, alpha=scale)
        else:
            merged = torch.addmm(weight, b, a, alpha=scale)
        del weight  # An fp32 copy, which need not stay in memory while the result is rounded and loaded.
        if tensor.dtype == torch.bfloat16:
            merged = _stochastic_round_to_bf16(merged, rounding_rng)
        yield name, merged


def _stochastic_round_to_bf16(exact: Tensor, rng: torch.Generator) -> Tensor:
    """Rounds fp32 values up or down at random, without bias. Rounding to nearest would erase a small adapter."""
    # bf16 is the upper 16 bits of fp32: add random lower bits, which may carry over, and then clear the lower bits.
    bits = torch.randint(2**16, exact.shape, generator=rng, dtype=torch.int32, device=exact.device)
    bits.add_(exact.view(torch.int32))
    bits.bitwise_and_(-(2**16))
    return bits.view(torch.float32).bfloat16()
