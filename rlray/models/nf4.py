"""A frozen base in 4 bits, through bitsandbytes. The learner keeps it packed; engines and exports unpack it."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlray.extras import require
from rlray.models.lora import linear_layers, matrix

require("nf4")
import bitsandbytes as bnb  # noqa: E402

BLOCK = 64


class Nf4Linear(nn.Module):
    """Unlike bitsandbytes' own layer, it has plain buffers, which FSDP2 leaves alone and any device can take."""

    packed: Tensor
    absmax: Tensor
    bias: Tensor | None

    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        """Every process has to get the same bits: so `layer` is on the CPU, and its values go through bf16."""
        super().__init__()
        weight = matrix(layer).detach().bfloat16().float().contiguous()
        packed, state = bnb.functional.quantize_4bit(weight, blocksize=BLOCK, quant_type="nf4")
        self.register_buffer("packed", packed)
        self.register_buffer("absmax", state.absmax)
        self.register_parameter("bias", dict(layer.named_parameters()).get("bias"))
        self._shape, self._dtype = weight.shape, dtype

    def forward(self, inputs: Tensor) -> Tensor:
        return bnb.matmul_4bit(inputs.to(self._dtype), self.packed, self._state(), bias=self.bias)

    def unpacked(self) -> Tensor:
        return bnb.functional.dequantize_4bit(self.packed, self._state())

    def _state(self) -> bnb.functional.QuantState:
        return bnb.functional.QuantState(self.absmax, self._shape, blocksize=BLOCK, quant_type="nf4", dtype=self._dtype)


@torch.no_grad()
def round_to_nf4(model: PreTrainedModel) -> None:
    """Gives the linear layers the values that they have in 4 bits, but leaves them in their dtype."""
    for layer in linear_layers(model).values():
        matrix(layer).copy_(Nf4Linear(layer, matrix(layer).dtype).unpacked())
