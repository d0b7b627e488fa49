"""The forward pass of fused experts under a LoRA adapter.

PEFT adds `B @ A` to the weights in every pass. That keeps a second copy of all experts for the backward pass, computes
a gradient of their full size, and in bf16 rounds a young adapter away. Here tokens go through the factors themselves.

Each expert has two pairs of factors, which are saved as PEFT's `target_parameters`: one for its gate and up projections
together, and one for its down projection.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _grouped_linear

# Grouped products need rows that are a multiple of 16 bytes long, so the rank is padded to a multiple of this.
_RANK_MULTIPLE = 8


def adapted_forward(wrapper: Any, adapter_name: str, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Replaces the forward pass of PEFT's wrapper for `down_proj`, which is around its wrapper for the other matrix.

    `hidden` is [tokens, hidden]. `chosen` and `weights` are the router's, and [tokens, experts of a token].
    """
    experts = wrapper.get_base_layer()
    expert_ids, order = chosen.flatten().sort()
    all_ids = torch.arange(wrapper.num_experts, device=hidden.device)
    ends = torch.searchsorted(expert_ids, all_ids, right=True, out_int32=True)

    def project(adapted: Any, inputs: Tensor) -> Tensor:
        bias = getattr(experts, f"{adapted.parameter_name}_bias")[expert_ids] if experts.has_bias else None
        base: Tensor = _grouped_linear(inputs, adapted.get_param(), ends, bias, experts.is_transposed)
        a, b, scale = _padded_factors(adapted, adapter_name, experts.is_transposed)
        return base.add(_grouped_linear(_grouped_linear(inputs, a, ends), b, ends), alpha=scale)

    inner = project(wrapper.base_layer, hidden[order // chosen.shape[1]])
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    outputs = project(wrapper, inner)[order.argsort()].unflatten(0, chosen.shape)
    return (outputs * weights[..., None]).sum(1).to(hidden.dtype)


def _padded_factors(adapted: Any, adapter_name: str, is_transposed: bool) -> tuple[Tensor, Tensor, float]:
    """Returns A as [experts, rank, inputs], B as [experts, outputs, rank], and their scale."""
    left, right, scale = adapted.get_delta_factors(adapter_name)
    a, b = (left.mT, right.mT) if is_transposed else (right, left)
    padding = -a.shape[1] % _RANK_MULTIPLE
    return nn.functional.pad(a, (0, 0, 0, padding)).contiguous(), nn.functional.pad(b, (0, padding)).contiguous(), scale
