"""What an adapter is made of, and how it is merged into its base. The engines need no more of LoRA than this."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlray.config import LoraConfig
from rlray.errors import UserError


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """All but the head, which may be tied to the embedding."""
    head = model.get_output_embeddings()
    return {
        name: part for name, part in model.named_modules() if isinstance(part, nn.Linear | Conv1D) and part is not head
    }


def matrix(layer: nn.Module) -> Tensor:
    """A view of a linear layer's weight as [outputs, inputs]."""
    weight = layer.get_parameter("weight")
    return weight.T if isinstance(layer, Conv1D) else weight


def targets(model: PreTrainedModel, config: LoraConfig) -> dict[str, nn.Module]:
    layers = linear_layers(model)
    if config.targets is None:
        return layers
    matches = {end: {name for name in layers if f".{name}".endswith(f".{end}")} for end in config.targets}
    if unknown := [end for end, names in matches.items() if not names]:
        known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
        raise UserError(f"lora.targets: the model has no layer {unknown[0]!r} that can be adapted, only {known}")
    return {name: layer for name, layer in layers.items() if any(name in names for names in matches.values())}


def factor_names(layer: str) -> tuple[str, str]:
    """Of A, [rank, inputs], and B, [outputs, rank], as they are in PEFT's files."""
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


def adapter_shapes(model: PreTrainedModel, config: LoraConfig) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in targets(model, config).items():
        (a, b), (outputs, inputs) = factor_names(name), matrix(layer).shape
        shapes |= {a: (config.rank, inputs), b: (outputs, config.rank)}
    return shapes


def merge_settings(model: PreTrainedModel, config: LoraConfig) -> tuple[float, list[str]]:
    """The `scale` and `transposed` of `merge`, as plain values that can go to vLLM's workers."""
    return config.alpha / config.rank, [name for name, part in model.named_modules() if isinstance(part, Conv1D)]


def merge(
    base: Iterable[tuple[str, Tensor]],
    adapter: Mapping[str, Tensor],
    scale: float,
    transposed: Collection[str],
    device: torch.device,
) -> Iterator[tuple[str, Tensor]]:
    """The policy's tensors, one at a time. Each is summed in fp32 and rounded once, and `base` stays as it is."""
    dither = torch.Generator(device).manual_seed(0)  # The same in every worker and for every version.
    for name, tensor in base:
        layer = name.removesuffix(".weight")
        if factor_names(layer)[0] not in adapter:
            yield name, tensor
            continue
        a, b = (adapter[factor].to(device).float() for factor in factor_names(layer))
        left, right = (a.T, b.T) if layer in transposed else (b, a)
        exact = torch.addmm(tensor.to(device).float(), left, right, alpha=scale)
        yield name, _unbiased_bf16(exact, dither) if tensor.dtype == torch.bfloat16 else exact


def _unbiased_bf16(exact: Tensor, dither: torch.Generator) -> Tensor:
    """Rounds up or down at random, right on average. To the nearest value, a small adapter would round away."""
    bits = torch.randint(2**16, exact.shape, generator=dither, dtype=torch.int32, device=exact.device)
    return bits.add_(exact.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()
