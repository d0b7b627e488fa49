"""The LM head at a chosen precision."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlray.models.spec import ModelSpec


def set_head_precision(model: PreTrainedModel, spec: ModelSpec) -> None:
    """Makes the model's head multiply in `spec.head_dtype`, whatever its weights and autocast say."""
    if spec.head_dtype == spec.dtype:
        return
    head = model.get_output_embeddings()

    def forward(hidden: Tensor) -> Tensor:
        # Rounding first makes the learner's fp32 master weights give what an engine's bf16 copy gives.
        operands = [None if t is None else t.to(spec.dtype).float() for t in (hidden, head.weight, head.bias)]
        with torch.autocast(hidden.device.type, enabled=False):
            return torch.nn.functional.linear(*operands)  # type: ignore[arg-type]

    head.forward = forward
    if spec.device == "cuda":  # TF32 holds bf16 values exactly, and runs on the tensor cores.
        torch.set_float32_matmul_precision("high")


def token_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """The distribution that tokens are sampled from and scored under."""
    logits = logits.float()
    return torch.log_softmax(logits if temperature == 1 else logits / temperature, dim=-1)
