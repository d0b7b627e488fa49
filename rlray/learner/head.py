"""From the last hidden states to the log-probs of the trained tokens, without holding all logits at once.

The backward pass is written by hand. Autograd would make several copies of each chunk's logits, and a full-size
gradient of the head's weight for every chunk.

A head that is more than a linear layer, a scale and a soft cap has no `layer`. The states are then the model's own
logits, so all of a pass's trained logits are held, and `precision.fp32_head` does not apply.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from rlray.models.device import on_device
from rlray.models.head import Head, fp32_product, token_logprobs

# Logits in one chunk: 512 MiB in fp32. Two are alive at a time, or three if the entropy is trained.
CHUNK_LOGITS = 2**27
# Element-wise work takes this many logits at a time. On a CPU its temporaries then stay in the cache.
SLICE_LOGITS = 2**21
GPU_SLICE_LOGITS = 2**25
# In bf16, a chunk's gradient of the weight is computed for this many tokens of the vocabulary at a time.
SLICE_VOCABULARY = 2**14
Entropy = Literal["skip", "measure", "train"]


@dataclass(frozen=True)
class Scoring:
    """How a pass scores its tokens."""

    head: Head
    dtype: torch.dtype
    """The head's operands are rounded to this, so that fp32 master weights give what an engine's bf16 copy gives."""
    temperature: float
    entropy: Entropy


def score_tokens(states: Tensor, rows: Tensor, targets: Tensor, scoring: Scoring) -> Tensor:
    """Scores `targets[i]` after `states[rows[i]]`. Returns [2, targets]: the log-probs, and the entropies or zeros.

    `rows` is in host memory. Call it outside autocast. Its gradient can be taken once, and only with `backward`.
    """
    layer = scoring.head.layer
    weight = None if layer is None else layer.weight
    bias = None if layer is None else layer.bias
    chunks = _chunks(rows, len(states), states.shape[1] if weight is None else len(weight), states.device)
    rows = on_device(rows, states.device)
    logprobs, entropies = _Scores.apply(states, weight, bias, rows, targets, chunks, scoring)
    return torch.stack([logprobs, entropies[rows]])


class _Scores(torch.autograd.Function):
    """Returns each target's log-prob and each state's entropy. All chunks but the first are computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        rows: Tensor,
        targets: Tensor,
        chunks: list[tuple[slice, Tensor]],
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor]:
        operands = [None if tensor is None else tensor.to(scoring.dtype) for tensor in (weight, bias)]
        picked = states.new_empty(len(targets), dtype=torch.float32)
        entropies = states.new_zeros(len(states), dtype=torch.float32)
        # In reverse, so that the chunk which is kept is a full one.
        for span, members in reversed(chunks):
            logprobs, offsets = _logprobs(states[span], operands, scoring)  # [chunk, vocabulary]
            picked[members] = logprobs[rows[members] - span.start, targets[members]]
            if scoring.entropy != "skip":
                entropies[span] = -torch.cat([part.exp().mul_(part).sum(1) for part in _slices(logprobs)])

        ctx.save_for_backward(states, weight, rows, targets, entropies, logprobs, offsets, *operands)
        ctx.chunks = chunks
        ctx.scoring = scoring
        return picked, entropies

    @staticmethod
    def backward(ctx: Any, picked_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, rows, targets, entropies, logprobs, offsets, *operands = ctx.saved_tensors
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        scoring: Scoring = ctx.scoring
        picked_grad = picked_grad * (scoring.head.scale / scoring.temperature)
        entropy_grad = entropy_grad * (scoring.head.scale / scoring.temperature)
        row_grad = torch.zeros_like(entropies).index_add_(0, rows, picked_grad)

        states_grad = torch.empty_like(states)
        bias_grad = entropies.new_zeros(len(weight)) if trains_bias else None
        # Adding straight to the gradient of earlier passes saves a tensor of the weight's size, and a pass over it.
        accumulates = trains_weight and weight.is_leaf and weight.grad is not None and weight.dtype == torch.float32
        weight_grad = weight.grad if accumulates else None

        for span, members in ctx.chunks:
            if span.start > 0:
                logprobs, offsets = _logprobs(states[span], operands, scoring)
            slopes = _slopes_of_cap(logprobs, offsets, scoring) if scoring.head.cap else None
            # By the logits, a log-prob has the derivative onehot - p, and the entropy H has -p * (log p + H).
            factors = row_grad[span, None]
            if scoring.entropy == "train":
                factors = (logprobs + entropies[span, None]).mul_(entropy_grad[span, None]).add_(factors)
            logits_grad = logprobs.exp_().mul_(factors.neg_())
            picks = (rows[members] - span.start) * logits_grad.shape[1] + targets[members]
            logits_grad.view(-1).index_add_(0, picks, picked_grad[members])
            if slopes is not None:
                logits_grad *= slopes

            if bias_grad is not None:
                bias_grad += logits_grad.sum(0)
            if weight is None:
                states_grad[span] = logits_grad
            else:
                logits_grad = logits_grad.to(scoring.dtype)
                states_grad[span] = logits_grad @ operands[0]
            if trains_weight:
                weight_grad = _add_product(weight_grad, logits_grad.T, states[span].to(scoring.dtype))
            del logprobs, logits_grad, factors, slopes  # Before the next chunk is allocated.
        return states_grad, None if accumulates else weight_grad, bias_grad, None, None, None, None


def _chunks(rows: Tensor, state_count: int, vocab_size: int, device: torch.device) -> list[tuple[slice, Tensor]]:
    """Divides the states into chunks. Returns each chunk's span, and the indices of the `rows` that lie in it."""
    size = max(1, CHUNK_LOGITS // vocab_size)
    spans = [slice(start, start + size) for start in range(0, state_count, size)]
    counts = torch.bincount(rows // size, minlength=len(spans))
    return list(zip(spans, on_device(rows.argsort(), device).split(counts.tolist()), strict=True))


def _logprobs(states: Tensor, operands: list[Tensor | None], scoring: Scoring) -> tuple[Tensor, Tensor]:
    """Returns a new fp32 tensor of all log-probs, [states, vocabulary], and what the softmax took off each row."""
    weight, bias = operands
    scores = states.to(torch.float32, copy=True) if weight is None else scoring.head.logits_with(states, weight, bias)
    first_column = scores[:, :1] / scoring.temperature
    for part in _slices(scores):
        part.copy_(token_logprobs(part, scoring.temperature))
    return scores, first_column - scores[:, :1]


def _slopes_of_cap(logprobs: Tensor, offsets: Tensor, scoring: Scoring) -> Tensor:
    """The derivative of the soft cap at each logit: 1 - tanh², where the capped logit is cap * tanh."""
    assert scoring.head.cap
    tanh = (logprobs + offsets).mul_(scoring.temperature / scoring.head.cap)
    return tanh.square_().neg_().add_(1)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Adds a matrix product to an fp32 `total` in place, or starts the total with it."""
    if total is None:
        return fp32_product(left, right)
    if left.dtype == torch.float32:
        return total.addmm_(left, right)
    for target, rows in zip(total.split(SLICE_VOCABULARY), left.split(SLICE_VOCABULARY), strict=True):
        target += fp32_product(rows, right)
    return total


def _slices(scores: Tensor) -> tuple[Tensor, ...]:
    size = GPU_SLICE_LOGITS if scores.is_cuda else SLICE_LOGITS
    return torch.split(scores, max(1, size // scores.shape[1]))
