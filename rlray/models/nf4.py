"""A frozen base model in 4 bits, through bitsandbytes. The learner keeps it packed; engines and exports unpack it.

Every linear layer but the head is rounded, at 4.5 bits a weight. Fused experts are not. An adapter belongs to the
rounded base, so to use it with PEFT, load the base in NF4 too, without double quantization.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlray.extras import require
from rlray.models.lora import linear_layers, weight_matrix

require("nf4")
import bitsandbytes as bnb  # noqa: E402

BLOCK_SIZE = 64


class Nf4Linear(nn.Module):
    """A frozen linear layer whose weight is stored as NF4.

    Unlike bitsandbytes' own layer it has plain buffers, which FSDP2 leaves alone and which can move to any device.
    """

    packed: Tensor
    absmax: Tensor
    bias: Tensor | None

    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        """Quantizes `layer`, which must be on the CPU. `dtype` is the one to compute in."""
        super().__init__()
        weight = weight_matrix(layer)
        packed, state = _quantize(weight)
        self.register_buffer("packed", packed)
        self.register_buffer("absmax", state.absmax)
        self.register_parameter("bias", dict(layer.named_parameters()).get("bias"))
        self._shape = weight.shape
        self._dtype = dtype

    def forward(self, inputs: Tensor) -> Tensor:
        return bnb.matmul_4bit(inputs.to(self._dtype), self.packed, self._quant_state(), bias=self.bias)

    def _quant_state(self) -> bnb.functional.QuantState:
        return bnb.functional.QuantState(
            self.absmax, self._shape, blocksize=BLOCK_SIZE, quant_type="nf4", dtype=self._dtype
        )


def _quantize(matrix: Tensor) -> tuple[Tensor, bnb.functional.QuantState]:
    # Every process has to get the same bits, so all quantize on the CPU and from values rounded to bf16.
    values = matrix.detach().bfloat16().float().contiguous()
    return bnb.functional.quantize_4bit(values, blocksize=BLOCK_SIZE, quant_type="nf4")


def rounded_weight(layer: nn.Module, weight: Tensor) -> Tensor:
    """Returns the values that NF4 gives to `weight` as that linear layer's, in the same layout and dtype."""
    is_transposed = isinstance(layer, Conv1D)
    packed, state = _quantize(weight.T if is_transposed else weight)
    state.dtype = weight.dtype
    rounded: Tensor = bnb.functional.dequantize_4bit(packed, state)
    return rounded.T if is_transposed else rounded


@torch.no_grad()
def round_to_nf4(model: PreTrainedModel) -> None:
    """Rounds the weights of the linear layers to the values that NF4 gives them, and keeps their dtype."""
    for layer in linear_layers(model).values():
        weight = layer.get_parameter("weight")
        weight.copy_(rounded_weight(layer, weight))
