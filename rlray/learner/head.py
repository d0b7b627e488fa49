"""From the last hidden states to the log-probs of the trained tokens, without holding all logits at once.

The backward pass is written by hand. Autograd would make several copies of each chunk's logits, and a full-size
gradient of the head's weight for every chunk.
"""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import linear

from rlray.models.forward import token_logprobs

# Logits in one chunk: 512 MiB in fp32. Two are alive at a time, or three if the entropy is trained.
CHUNK_LOGITS = 2**27
# Element-wise work takes this many logits at a time, so that its temporaries are small and stay in the cache.
SLICE_LOGITS = 2**21
Entropy = Literal["skip", "measure", "train"]


def score_tokens(
    states: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rows: Tensor,
    targets: Tensor,
    temperature: float,
    entropy: Entropy,
) -> Tensor:
    """Scores `targets[i]` after `states[rows[i]]`. Returns [2, targets]: the log-probs, and the entropies or zeros.

    `weight` and `bias` are the head's, in the dtype of `states`. Without a weight, the states are already logits.
    Call it outside autocast. Its gradient can be taken once, and only with `backward`.
    """
    logprobs, entropies = _Scores.apply(states, weight, bias, rows, targets, temperature, entropy)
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
        temperature: float,
        entropy: Entropy,
    ) -> tuple[Tensor, Tensor]:
        chunks = _chunks(rows, len(states), vocab_size=states.shape[1] if weight is None else len(weight))
        picked = states.new_empty(len(targets), dtype=torch.float32)
        entropies = states.new_zeros(len(states), dtype=torch.float32)
        # In reverse, so that the chunk which is kept is a full one.
        for span, members in reversed(chunks):
            logprobs = _logprobs(states[span], weight, bias, temperature)  # [chunk, vocabulary]
            picked[members] = logprobs[rows[members] - span.start, targets[members]]
            if entropy != "skip":
                entropies[span] = -torch.cat([part.exp().mul_(part).sum(1) for part in _slices(logprobs)])

        ctx.save_for_backward(states, weight, bias, rows, targets, entropies, logprobs)
        ctx.chunks = chunks
        ctx.temperature = temperature
        ctx.trains_entropy = entropy == "train"
        return picked, entropies

    @staticmethod
    def backward(ctx: Any, picked_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, rows, targets, entropies, logprobs = ctx.saved_tensors
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        picked_grad = picked_grad / ctx.temperature
        entropy_grad = entropy_grad / ctx.temperature
        row_grad = torch.zeros_like(entropies).index_put_((rows,), picked_grad, accumulate=True)

        states_grad = torch.empty_like(states)
        bias_grad = torch.zeros_like(bias) if trains_bias else None
        # Adding straight to the gradient of earlier passes saves a tensor of the weight's size, and a pass over it.
        accumulates = trains_weight and weight.is_leaf and weight.grad is not None
        weight_grad = weight.grad if accumulates else None

        for span, members in ctx.chunks:
            if span.start > 0:
                logprobs = _logprobs(states[span], weight, bias, ctx.temperature)
            # By the logits, a log-prob has the derivative onehot - p, and the entropy H has -p * (log p + H).
            factors = row_grad[span, None]
            if ctx.trains_entropy:
                factors = (logprobs + entropies[span, None]).mul_(entropy_grad[span, None]).add_(factors)
            logits_grad = logprobs.exp_().mul_(factors.neg_())
            picks = (rows[members] - span.start, targets[members])
            logits_grad = logits_grad.index_put_(picks, picked_grad[members], accumulate=True).to(states.dtype)

            states_grad[span] = logits_grad if weight is None else logits_grad @ weight
            if weight_grad is not None:
                weight_grad.addmm_(logits_grad.T, states[span])
            elif trains_weight:
                weight_grad = logits_grad.T @ states[span]
            if bias_grad is not None:
                bias_grad += logits_grad.sum(0)
            del logprobs, logits_grad, factors  # Before the next chunk is allocated.
        return states_grad, None if accumulates else weight_grad, bias_grad, None, None, None, None


def _chunks(rows: Tensor, state_count: int, vocab_size: int) -> list[tuple[slice, Tensor]]:
    """Divides the states into chunks. Returns each chunk's span, and the indices of the `rows` that lie in it."""
    size = max(1, CHUNK_LOGITS // vocab_size)
    spans = [slice(start, start + size) for start in range(0, state_count, size)]
    counts = torch.bincount(rows // size, minlength=len(spans))
    return list(zip(spans, rows.argsort().split(counts.tolist()), strict=True))


def _logprobs(states: Tensor, weight: Tensor | None, bias: Tensor | None, temperature: float) -> Tensor:
    """Returns a new fp32 tensor of the log-probs of all tokens, [states, vocabulary]."""
    scores = states.to(torch.float32, copy=True) if weight is None else linear(states, weight, bias).float()
    for part in _slices(scores):
        part.copy_(token_logprobs(part, temperature))
    return scores


def _slices(scores: Tensor) -> tuple[Tensor, ...]:
    return torch.split(scores, max(1, SLICE_LOGITS // scores.shape[1]))
