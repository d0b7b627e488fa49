"""A frozen base model in 4 bits, through bitsandbytes. The learner keeps it packed; engines and exports unpack it."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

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
        # Every process has to get the same bits, so all quantize on the CPU and from values rounded to bf16.
        weight = weight_matrix(layer).detach().bfloat16().float().contiguous()
        packed, state = bnb.functional.quantize_4bit(weight, blocksize=BLOCK_SIZE, quant_type="nf4")
        self.register_buffer("packed", packed)
        self.register_buffer("absmax", state.absmax)
        self.register_parameter("bias", dict(layer.named_parameters()).get("bias"))
        self._shape = weight.shape
        self._dtype = dtype

    def forward(self, inputs: Tensor) -> Tensor:
        return bnb.matmul_4bit(inputs.to(self._dtype), self.packed, self._quant_state(), bias=self.bias)

    def unpacked(self) -> Tensor:
        return bnb.functional.dequantize_4bit(self.packed, self._quant_state())

    def _quant_state(self) -> bnb.functional.QuantState:
        return bnb.functional.QuantState(
            self.absmax, self._shape, blocksize=BLOCK_SIZE, quant_type="nf4", dtype=self._dtype
        )


@torch.no_grad()
def round_to_nf4(model: PreTrainedModel) -> None:
    """Rounds the weights of the linear layers to the values that NF4 gives them, and keeps their dtype."""
    for layer in linear_layers(model).values():
        weight = weight_matrix(layer)
        weight.copy_(Nf4Linear(layer, weight.dtype).unpacked())
