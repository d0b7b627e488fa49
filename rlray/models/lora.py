"""The tensors of a LoRA adapter, and how they are merged into the base model. The engines need this, but not PEFT.

The engines load merged weights, and vLLM's own LoRA support is not used. So decoding is as fast as without an adapter,
and an update pauses requests for about as long as one of all weights.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlray.config import LoraConfig
from rlray.errors import UserError

# The names of fused experts' two matrices, in their order. Each is [experts, outputs, inputs], or that transposed.
_EXPERT_MATRICES = (["gate_up_proj", "down_proj"], ["up_proj", "down_proj"])
# Experts are merged in groups of about this many weights, which bounds the fp32 copies on the device.
_MERGED_AT_ONCE = 2**26


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns the model's linear layers by name, except for the LM head, which may be tied to the embedding."""
    head = model.get_output_embeddings()
    layers = {}
    for name, module in model.named_modules():
        is_router = type(module).__name__.endswith("Router")  # Some derive from Linear, but return their choices.
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not is_router:
            layers[name] = module
    return layers


def weight_matrix(layer: nn.Module) -> Tensor:
    """Returns a view of a linear layer's weight as [outputs, inputs]. GPT-2's Conv1D stores it transposed."""
    weight = layer.get_parameter("weight")
    return weight.T if isinstance(layer, Conv1D) else weight


def fused_experts(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns by name the modules that hold all experts of a layer, in the form that Transformers has for those."""
    return {
        name: module
        for name, module in model.named_modules()
        if "is_transposed" in vars(module) and expert_matrices(module) in _EXPERT_MATRICES
    }


def expert_matrices(module: nn.Module) -> list[str]:
    return [name for name, parameter in module.named_parameters(recurse=False) if parameter.dim() == 3]


def target_layers(model: PreTrainedModel, config: LoraConfig) -> dict[str, nn.Module]:
    """Returns the linear layers and the fused experts that `lora.targets` selects by the end of their names."""
    layers = linear_layers(model) | (fused_experts(model) if config.experts else {})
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
    """Returns the names that PEFT's files give to a layer's factors: A, [rank, inputs], and B, [outputs, rank].

    Fused experts have A as [experts * rank, inputs], and B as [outputs, rank * experts].
    """
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


def by_expert(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns views of PEFT's factors: A as [experts, rank, inputs], and B as [experts, outputs, rank]."""
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)


def factors_of(weight_name: str) -> tuple[str, str]:
    """Returns the names of the factors for one of the model's tensors. An adapter has them if it adapts that tensor."""
    layer, _, tensor = weight_name.rpartition(".")
    if tensor in ("weight", "down_proj"):
        return factor_names(layer)
    if tensor in ("gate_up_proj", "up_proj"):  # PEFT wraps the experts once for each matrix, and for this one first.
        return factor_names(f"{layer}.base_layer")
    return factor_names(weight_name)


def target_weights(model: PreTrainedModel, config: LoraConfig) -> dict[str, tuple[int, int, int]]:
    """Returns (experts, outputs, inputs) for each weight that is adapted. A linear layer counts as one expert."""
    sizes = {}
    for name, layer in target_layers(model, config).items():
        if isinstance(layer, nn.Linear | Conv1D):
            outputs, inputs = weight_matrix(layer).shape
            sizes[f"{name}.weight"] = (1, outputs, inputs)
        for matrix in expert_matrices(layer):
            weight = layer.get_parameter(matrix)
            experts, outputs, inputs = (weight.mT if is_transposed(layer) else weight).shape
            sizes[f"{name}.{matrix}"] = (experts, outputs, inputs)
    return sizes


def adapter_shapes(model: PreTrainedModel, config: LoraConfig) -> dict[str, tuple[int, ...]]:
    """Returns the name and shape of every tensor of an adapter for this model."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, (experts, outputs, inputs) in target_weights(model, config).items():
        a_name, b_name = factors_of(name)
        shapes[a_name] = (experts * config.rank, inputs)
        shapes[b_name] = (outputs, config.rank * experts)
    return shapes


def merge_settings(model: PreTrainedModel, config: LoraConfig) -> tuple[float, list[str]]:
    """Returns the `scale` and `transposed` arguments of `merge`, as plain values that can be sent to vLLM's workers."""
    scale = config.alpha / config.rank
    transposed = [name for name, module in model.named_modules() if is_transposed(module)]
    return scale, transposed


def is_transposed(layer: nn.Module) -> bool:
    return isinstance(layer, Conv1D) or bool(vars(layer).get("is_transposed"))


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
        a_name, b_name = factors_of(name)
        if a_name not in adapter:
            yield name, tensor
            continue

        a = adapter[a_name].to(device).float()
        b = adapter[b_name].to(device).float()
        if tensor.dim() == 3:
            a, b = by_expert(a, b, experts=len(tensor))
        left, right = (a.mT, b.mT) if name.rpartition(".")[0] in transposed else (b, a)
        add_product = _add_product_to_experts if tensor.dim() == 3 else _add_product
        yield name, add_product(tensor, left, right, scale, rounding_rng)


def _add_product(weight: Tensor, left: Tensor, right: Tensor, scale: float, rng: torch.Generator) -> Tensor:
    """Returns `weight + scale * left @ right` on the factors' device: in bf16 if the weight is, and else in fp32."""
    add = torch.baddbmm if weight.dim() == 3 else torch.addmm
    exact = add(weight.to(left.device).float(), left, right, alpha=scale)
    return stochastic_round_to_bf16(exact, rng) if weight.dtype == torch.bfloat16 else exact


def _add_product_to_experts(weight: Tensor, left: Tensor, right: Tensor, scale: float, rng: torch.Generator) -> Tensor:
    merged = torch.empty_like(weight, device=left.device)
    group_size = max(1, _MERGED_AT_ONCE // weight[0].numel())
    for start in range(0, len(weight), group_size):
        group = slice(start, start + group_size)
        merged[group] = _add_product(weight[group], left[group], right[group], scale, rng)
    return merged


def stochastic_round_to_bf16(exact: Tensor, rng: torch.Generator) -> Tensor:
    """Rounds fp32 values up or down at random, without bias. Rounding to nearest would erase a small adapter."""
    # bf16 is the upper 16 bits of fp32: add random lower bits, which may carry over, and then clear the lower bits.
    bits = torch.randint(2**16, exact.shape, generator=rng, dtype=torch.int32, device=exact.device)
    bits.add_(exact.view(torch.int32))
    bits.bitwise_and_(-(2**16))
    return bits.view(torch.float32).bfloat16()
