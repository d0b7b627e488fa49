"""Quicker linear layers for decoding on a CPU, where a product has few rows and mostly waits for its weights.

torch's default library, MKL, first copies the whole weight into its own layout. oneDNN does that only with its second
operand, so given the weight first it reads it in place. No copy is kept that a weight update could leave stale.
"""

import functools
import platform

import torch
from torch import Tensor, nn

# The most rows at which that wins, measured with AVX2. MKL's copy costs more for a weight that is beyond the caches.
MAX_ROWS = 32
MAX_ROWS_OF_LARGE_WEIGHT = 64
LARGE_WEIGHT = 2**22


def speed_up_small_batches(model: nn.Module) -> None:
    """Changes the frozen fp32 `nn.Linear` layers of a model on an x86 CPU. Other layers stay as they are."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return
    for layer in model.modules():
        # A subclass, or a layer whose `forward` was replaced, may do more than multiply.
        if type(layer) is not nn.Linear or "forward" in vars(layer):
            continue
        weight = layer.weight
        if weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad:
            layer.forward = functools.partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight = layer.weight
    max_rows = MAX_ROWS_OF_LARGE_WEIGHT if weight.numel() >= LARGE_WEIGHT else MAX_ROWS
    if not 1 < inputs.shape[:-1].numel() <= max_rows:
        return nn.functional.linear(inputs, weight, layer.bias)
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    transposed: Tensor = torch.ops.mkldnn._linear_pointwise(weight, rows, None, "none", [], "")  # [outputs, rows]
    outputs = transposed.T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs.add_(layer.bias)
