"""The loss, token by token, and the metrics that describe it."""

from collections.abc import Mapping

import torch
from tensordict import TensorDict
from torch import Tensor

from rlray.algorithms.functions import users_function
from rlray.config import BUILT_IN, LossConfig
from rlray.errors import UserError

# Far beyond any clip range. It keeps an overflow from turning a clipped token's zero gradient into NaN.
MAX_LOG_RATIO = 20
# The metrics that are means over the trained tokens.
MEANS = ("logprob_gap", "clip_share", "masked_share", "entropy", "sampler_kl", "kl")
# The metrics that compare with the sampler, which a demonstration does not have.
OF_THE_SAMPLER = ("logprob_gap", "fresh_logprob_gap", "sampler_kl", "ess")


class Loss:
    """The policy objective, plus the entropy and KL terms that the config asks for."""

    def __init__(self, config: LossConfig) -> None:
        self._config = config
        self._users_objective = None
        if config.objective not in BUILT_IN["objective"]:
            self._users_objective = users_function("loss.objective", config.objective)
        self.needs_reference = config.kl > 0 and config.kl_in == "loss"
        has_other_terms = bool(self.needs_reference or config.sampler_kl or config.entropy or config.teacher_kl)
        self.needs_flat_groups = has_other_terms or self._users_objective is not None
        """Whether a token can have a gradient without an advantage."""
        self.needs_proximal = config.objective == "decoupled"
        """Whether a step's later updates need the log-probs under the weights that the step began with, which costs
        each of them one more forward pass."""

    def __call__(self, tokens: TensorDict) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns each token's loss, and each token's metrics, which carry no gradient.

        `tokens` is a tree's `trained`, with `logprobs`, `entropies` and, if they are needed, `reference_logprobs`,
        `proximal_logprobs` and `teacher_logprobs`. A masked token has a loss of 0, and stays in the denominator.
        """
        config = self._config
        log_ratios = tokens["logprobs"] - tokens["sampler_logprobs"]
        ratios = _exp(log_ratios)
        tokens["ratios"] = ratios if config.ratio == "token" else _sequence_ratios(log_ratios, tokens)
        metrics = {}
        if config.teacher_kl:
            # The policy gradient of this advantage is that of the reverse KL at each token, so the objective's
            # correction for stale weights holds for it too.
            metrics["teacher_kl"] = tokens["logprobs"].detach() - tokens["teacher_logprobs"]
            tokens["advantages"] = tokens["advantages"] - config.teacher_kl * metrics["teacher_kl"]
        losses, clipped = self._objective(tokens)
        moved_too_far = self._moved_too_far(tokens)
        losses = losses.masked_fill(moved_too_far, 0)

        kl_weights = ratios if config.kl_weighted else 1
        terms = {"entropy": tokens["entropies"], "sampler_kl": kl_weights * _k3(-log_ratios)}
        if self.needs_reference:
            terms["kl"] = kl_weights * _k3(tokens["reference_logprobs"] - tokens["logprobs"])
        coefficients = {"entropy": -config.entropy, "sampler_kl": config.sampler_kl, "kl": config.kl}
        for name, term in terms.items():
            if coefficients[name]:
                losses = losses + coefficients[name] * term

        low, high = config.mask_ratio or (0, torch.inf)
        masked = (ratios < low) | (ratios > high)
        metrics |= terms
        metrics |= {
            "logprob_gap": log_ratios.abs(),
            "clip_share": clipped,
            "masked_share": masked | moved_too_far,
            "ratio": ratios,
            "ratio_squared": ratios.square(),
        }
        return losses.masked_fill(masked, 0), {name: values.detach() for name, values in metrics.items()}

    def _objective(self, tokens: TensorDict) -> tuple[Tensor, Tensor]:
        """Returns each token's loss under the policy objective, and whether the token was clipped."""
        config = self._config
        logprobs = tokens["logprobs"]
        ratios = tokens["ratios"]
        advantages = tokens["advantages"]
        never_clipped = torch.zeros_like(ratios, dtype=torch.bool)
        if self._users_objective:
            losses = self._users_objective(tokens)
            if not isinstance(losses, Tensor) or losses.shape != logprobs.shape or not losses.requires_grad:
                raise UserError(
                    f"loss.objective: {config.objective} should return a tensor that has a gradient and one loss for "
                    f"each of {len(logprobs)} tokens. It returned {losses!r:.200}"
                )
            return losses, never_clipped
        if config.objective == "likelihood":
            return -advantages * logprobs, never_clipped
        high = 1 + (config.clip_high or config.clip)
        if config.objective == "cispo":
            return -ratios.detach().clamp(max=high) * advantages * logprobs, ratios > high
        if config.objective == "clipped":
            return _clipped_loss(ratios, advantages, 1 - config.clip, high)
        # Decoupled: a weight corrects for the sampler, and the clip holds only the movement within this step.
        proximal = tokens.get("proximal_logprobs", logprobs.detach())
        weights = _exp(proximal - tokens["sampler_logprobs"])
        cap = config.weight_cap or torch.inf
        losses, clipped = _clipped_loss(_exp(logprobs - proximal), advantages, 1 - config.clip, high)
        return weights.clamp(max=cap) * losses, clipped | (weights > cap)

    def _moved_too_far(self, tokens: TensorDict) -> Tensor:
        """DPPO's mask: whether a token's probability has moved too far in the direction that its advantage pushes.

        Unlike a bound on the ratio, it leaves rare tokens free to move.
        """
        movement = tokens["logprobs"].detach().exp() - tokens["sampler_logprobs"].exp()
        return movement * tokens["advantages"].sign() > (self._config.mask_probability or torch.inf)


def _clipped_loss(ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """PPO's loss for each token, and whether the clip has taken its gradient."""
    unclipped = ratios * advantages
    clipped = ratios.clamp(low, high) * advantages
    return -torch.minimum(unclipped, clipped), clipped < unclipped


def summarise(sums: Mapping[str, float]) -> dict[str, float | None]:
    """Turns the sums of the tokens' metrics into means over `trained_tokens`. A metric without a sum is None.

    Of n tokens with the ratios r, `ess` is sum(r)² / (n sum(r²)). `fresh_logprob_gap` is None if all were stale.
    """
    count = sums.get("trained_tokens", 0)
    means = {name: sums[name] / count if name in sums else None for name in MEANS}
    if "teacher_kl" in sums:
        means["teacher_kl"] = sums["teacher_kl"] / count
    squares = sums.get("ratio_squared")
    effective_sample_size = sums["ratio"] ** 2 / (count * squares) if squares else None
    fresh_tokens = sums.get("fresh_tokens")
    fresh_gap = sums["fresh_logprob_gap"] / fresh_tokens if fresh_tokens else None
    return means | {"ess": effective_sample_size, "fresh_logprob_gap": fresh_gap}


def _exp(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(max=MAX_LOG_RATIO).exp()


def _k3(log_ratios: Tensor) -> Tensor:
    """The k3 estimator of a KL divergence: r - 1 - log r."""
    log_ratios = log_ratios.clamp(max=MAX_LOG_RATIO)
    return log_ratios.expm1() - log_ratios


def _sequence_ratios(log_ratios: Tensor, tokens: TensorDict) -> Tensor:
    """Gives each token its episode's mean ratio as the value, and its own log-ratio's gradient.

    The episode's other tokens may therefore be in other micro-batches.
    """
    # An episode is numbered by its first place among the sorted owners. `unique` would wait for the device.
    episodes = torch.searchsorted(tokens["owners"].sort().values, tokens["owners"])
    zeros = torch.zeros_like(log_ratios)
    means = zeros.index_add(0, episodes, log_ratios.detach()) / zeros.index_add(0, episodes, zeros + 1)
    precomputed = tokens["episode_log_ratios"]
    episode_means = torch.where(precomputed.isnan(), means[episodes], precomputed)
    return _exp(episode_means + (log_ratios - log_ratios.detach()))
