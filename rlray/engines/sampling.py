"""Draws tokens from logits, for the Transformers engine."""

import torch
from torch import Tensor

from rlray.config import SamplingConfig
from rlray.models.head import token_logprobs


def sample(logits: Tensor, sampling: SamplingConfig, uniform: float) -> tuple[int, float]:
    """A token and its log-prob. The request brings its own random number, so its batch cannot change the draw."""
    logprobs = token_logprobs(logits, sampling.temperature or 1.0)
    if logprobs[0].isnan():  # One NaN among the logits spreads to all.
        raise FloatingPointError("the model's logits are not finite")
    if sampling.temperature == 0:
        token = int(logprobs.argmax())
        return token, logprobs[token].item()
    if 0 < sampling.top_k < len(logprobs):
        logprobs = _renormalise(logprobs, logprobs.topk(sampling.top_k).values[-1])
    if sampling.top_p < 1:
        ranked = logprobs.sort(descending=True).values
        needed = int((ranked.exp().cumsum(0) < sampling.top_p).sum())
        logprobs = _renormalise(logprobs, ranked[min(needed, len(ranked) - 1)])
    cumulative = logprobs.exp().cumsum(0, dtype=torch.float64)
    token = int(torch.searchsorted(cumulative, uniform * cumulative[-1], right=True))
    return token, logprobs[token].item()


def _renormalise(logprobs: Tensor, lowest: Tensor) -> Tensor:
    return logprobs.masked_fill(logprobs < lowest, -torch.inf).log_softmax(0)
