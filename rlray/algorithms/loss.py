"""The loss, token by token, and the figures that describe it."""

from collections.abc import Mapping

import torch
from tensordict import TensorDict
from torch import Tensor

from rlray.algorithms.functions import users_function
from rlray.config import BUILT_IN, LossConfig
from rlray.errors import UserError

# Far beyond any clip range. It keeps an overflow from turning a clipped token's zero gradient into NaN.
MAX_LOG_RATIO = 20
MEANS = ("logprob_gap", "clip_share", "masked_share", "entropy", "sampler_kl", "kl")


class Loss:
    def __init__(self, config: LossConfig) -> None:
        self._config = config
        built_in = config.objective in BUILT_IN["objective"]
        self._own = None if built_in else users_function("loss.objective", config.objective)
        self.needs_reference = config.kl > 0 and config.kl_in == "loss"
        self.needs_flat_groups = bool(self.needs_reference or config.sampler_kl or config.entropy or self._own)
        """Whether a token can have a gradient without an advantage."""

    def __call__(self, tokens: TensorDict) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's loss, and its figures for the log, which carry no gradient.

        `tokens` is a tree's `trained`, with `logprobs`, `entropies` and, if they are needed, `reference_logprobs`.
        """
        config, logprobs = self._config, tokens["logprobs"]
        log_ratios = logprobs - tokens["sampler_logprobs"]
        ratios = _exp(log_ratios)
        tokens["ratios"] = ratios if config.ratio == "token" else _sequence_ratios(log_ratios, tokens)
        losses, clipped = self._objective(tokens)

        weights = ratios if config.kl_weighted else 1
        terms = {
            "entropy": (-config.entropy, tokens["entropies"]),
            "sampler_kl": (config.sampler_kl, weights * _k3(-log_ratios)),
        }
        if self.needs_reference:
            terms["kl"] = (config.kl, weights * _k3(tokens["reference_logprobs"] - logprobs))
        losses = sum((weight * term for weight, term in terms.values() if weight), losses)

        low, high = config.mask_ratio or (0, torch.inf)
        masked = (ratios < low) | (ratios > high)
        figures = {name: term for name, (_, term) in terms.items()}
        figures |= {"logprob_gap": log_ratios.abs(), "clip_share": clipped, "masked_share": masked}
        figures |= {"ratio": ratios, "ratio_squared": ratios.square()}
        return losses.masked_fill(masked, 0), {name: values.detach() for name, values in figures.items()}

    def _objective(self, tokens: TensorDict) -> tuple[Tensor, Tensor]:
        """The losses, and where the clip took hold."""
        config, logprobs, ratios, advantages = self._config, tokens["logprobs"], tokens["ratios"], tokens["advantages"]
        high, nowhere = 1 + (config.clip_high or config.clip), torch.zeros_like(ratios, dtype=torch.bool)
        if self._own:
            losses = self._own(tokens)
            if not isinstance(losses, Tensor) or losses.shape != logprobs.shape or not losses.requires_grad:
                raise UserError(
                    f"loss.objective: {config.objective} should return a tensor that has a gradient and one loss for "
                    f"each of {len(logprobs)} tokens. It returned {losses!r:.200}"
                )
            return losses, nowhere
        if config.objective == "likelihood":
            return -advantages * logprobs, nowhere
        if config.objective == "cispo":
            return -ratios.detach().clamp(max=high) * advantages * logprobs, ratios > high
        plain, clipped = ratios * advantages, ratios.clamp(1 - config.clip, high) * advantages
        return -torch.minimum(plain, clipped), clipped < plain


def summarise(sums: Mapping[str, float]) -> dict[str, float | None]:
    """From the figures' sums over `trained_tokens` to their means. What was not measured is None."""
    count = sums.get("trained_tokens", 0)
    means = {name: sums[name] / count if name in sums else None for name in MEANS}
    squares = sums.get("ratio_squared")
    return means | {"ess": sums["ratio"] ** 2 / (count * squares) if squares else None}


def _exp(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(max=MAX_LOG_RATIO).exp()


def _k3(log_ratios: Tensor) -> Tensor:
    log_ratios = log_ratios.clamp(max=MAX_LOG_RATIO)
    return log_ratios.expm1() - log_ratios


def _sequence_ratios(log_ratios: Tensor, tokens: TensorDict) -> Tensor:
    """Each token has its episode's value, and only its own share of the gradient, so the rest may be elsewhere."""
    _, episodes, counts = tokens["owners"].unique(return_inverse=True, return_counts=True)
    means = log_ratios.new_zeros(len(counts)).index_add(0, episodes, log_ratios.detach()) / counts
    known = tokens["episode_log_ratios"]
    return _exp(torch.where(known.isnan(), means[episodes], known) + (log_ratios - log_ratios.detach()))
