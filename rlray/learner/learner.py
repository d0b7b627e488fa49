"""One training step: from groups and their advantages to new weights."""

import dataclasses
import itertools
import logging
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlray.algorithms.aggregation import Episode, weigh_episodes
from rlray.algorithms.loss import OF_THE_SAMPLER, Loss, summarise
from rlray.config import Config
from rlray.data.trajectory import Advantages, Group
from rlray.errors import RunError
from rlray.learner import sharding
from rlray.learner.checkpoint import StagedFiles, TrainingState, restore, stage_checkpoint, stage_model
from rlray.learner.model import PolicyModel
from rlray.learner.optimizer import learning_rate, make_optimizer
from rlray.learner.packing import Sample, Tree, episode_samples, per_token
from rlray.learner.ranks import Ranks
from rlray.learner.reference import load_reference, with_bonuses
from rlray.learner.shares import LocalTokens, TokenSource, load_share
from rlray.models import adapter
from rlray.models.device import idle_cores
from rlray.models.spec import ModelSpec, layers, named_weights
from rlray.store.location import Location
from rlray.store.run_folder import locate
from rlray.weights.buckets import StagedWeights, Weights, buffer_names

logger = logging.getLogger(__name__)
MAX_SKIPS_IN_A_ROW = 3
TOKEN_COUNTS = ("sampled_tokens", "trained_tokens", "computed_tokens", "busiest_rank_tokens")
LOCAL_TOKENS = LocalTokens()

Metrics = dict[str, float | None]


@dataclasses.dataclass
class _Share:
    """This rank's samples of some groups, with the groups' totals over all ranks."""

    samples: list[Sample]
    denominator: int
    sampled_tokens: int
    proximal_logprobs: list[Tensor] | None = None
    """For each micro-batch, its log-probs before the step's first update."""


class Learner:
    """The policy and its optimizer, on one rank. All ranks call the same methods with the same arguments.

    A step streams: `accumulate` takes groups as they arrive, and `step` takes the last ones and updates the weights.
    Where a method takes `tokens`, the groups need no segments: each rank loads those of its own share from there.
    """

    def __init__(
        self, config: Config, spec: ModelSpec, checkpoint: Location | Path | None = None, ranks: Ranks | None = None
    ) -> None:
        self._config = config
        self.ranks = ranks or Ranks()
        self._loss = Loss(config.loss)
        self._temperature = 1.0 if config.imitates else config.sampling.temperature
        self._sums: Counter[str] = Counter()
        """The loss, its denominator and the tokens' metrics, summed over all ranks since the last update."""
        if isinstance(checkpoint, Path):
            checkpoint = locate(checkpoint)
        self.model = self._load_policy(spec, checkpoint)
        self._reference = None
        if config.loss.kl:
            self._reference = load_reference(config, spec, self.model, sharded=self.ranks.size > 1)

        module = self.model.module
        parameters = adapter.factors(module) if spec.lora.rank else dict(module.named_parameters())
        self._published: dict[str, Tensor] = dict(parameters) if spec.lora.rank else named_weights(module)
        """This rank's shards of the tensors that make a weight version."""
        self._unrounded = buffer_names(module)
        optimizer = make_optimizer(parameters.values(), config.train, offload=config.learner.offload == "optimizer")
        self._state = TrainingState(module, spec, config, parameters, optimizer)
        if checkpoint:
            restore(checkpoint, self._state)

    def _load_policy(self, spec: ModelSpec, checkpoint: Location | None) -> PolicyModel:
        settings = self._config.learner
        saved_model = checkpoint / "model" if checkpoint and not spec.lora.rank else None
        torch.manual_seed(self._config.seed)  # A new adapter is random.
        recompute_above = {True: 0, "long": settings.micro_batch_tokens, False: math.inf}
        model = PolicyModel(spec, self.ranks.size > 1, recompute_above[settings.activation_checkpointing], saved_model)
        if settings.compile:
            model.compile()
        cores = idle_cores(spec.device, settings.cpus)
        if cores:
            cores.follow(layers(model.module))
        return model

    @property
    def updates(self) -> int:
        """The number of optimizer steps so far."""
        return self._state.updates

    def accumulate(
        self, groups: Sequence[Group], advantages: Sequence[Advantages], step: int, tokens: TokenSource = LOCAL_TOKENS
    ) -> None:
        """Adds the gradient of some of a step's groups. It is a sum, which the next update will divide."""
        self._backward(self._load_share(groups, advantages, step - 1, tokens))

    def step(
        self, groups: Sequence[Group], advantages: Sequence[Advantages], step: int, tokens: TokenSource = LOCAL_TOKENS
    ) -> Metrics:
        """Ends a step: trains its remaining groups as `train.updates_per_step` mini-batches, each with an update.

        An update without a trained token is left out, weight decay included. Among the metrics, `loss` and `grad_norm`
        are means over the updates, `updates` counts from the run's start, and `busiest_rank_tokens` adds up the
        busiest rank of each part.
        """
        count = self._config.train.updates_per_step
        mini_batches = []
        for index in range(count):
            version = step - 1 if index == 0 else None
            mini_batches.append(self._load_share(groups[index::count], advantages[index::count], version, tokens))
        if self._loss.needs_proximal:
            for share in mini_batches[1:]:
                share.proximal_logprobs = self._current_logprobs(share.samples)

        rate = learning_rate(self._config.train, step)
        step_sums: Counter[str] = Counter()
        norms = []
        for share in mini_batches:
            self._backward(share)
            sums = self._take_sums()
            step_sums.update(sums)
            if sums["trained_tokens"]:
                norms.append(self._update(rate, sums["denominator"]))
        metrics = _metrics(step_sums, count)
        if self._config.imitates:
            metrics |= dict.fromkeys(OF_THE_SAMPLER)
        return metrics | {
            "lr": rate,
            "grad_norm": statistics.fmean(norms) if norms else None,
            "updates": self.updates,
            "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
        }

    def backward(
        self, groups: Sequence[Group], advantages: Sequence[Advantages], tokens: TokenSource = LOCAL_TOKENS
    ) -> Metrics:
        """Completes a gradient as `step` does, but does not apply it. `take_gradients` returns it."""
        self.accumulate(groups, advantages, 1, tokens)
        sums = self._take_sums()
        if sums["trained_tokens"]:
            torch._foreach_div_(self._own_gradients(), sums["denominator"])
        return _metrics(sums, updates=1)

    def take_gradients(self) -> dict[str, Tensor]:
        """Returns each trained parameter's gradient as a full tensor, and clears it."""
        gradients = {}
        for name, parameter in self._state.parameters.items():
            if parameter.grad is not None:
                gradients[name] = sharding.full_tensor(parameter.grad)
        self._state.optimizer.zero_grad()
        return gradients

    def with_kl_in_rewards(self, groups: Sequence[Group], tokens: TokenSource = LOCAL_TOKENS) -> Sequence[Group]:
        """With `loss.kl_in: reward`, returns the groups with the KL penalty in their rewards.

        The penalty is the plain log-ratio of the sampler and the reference, since k3 in a reward does not give the
        KL's gradient. Recorded rewards do not include it. In a group of equal rewards, a standardized advantage
        scales it up to unit size.
        """
        if self._reference is None or self._loss.needs_reference:
            return groups
        episodes = []
        for group in groups:
            scored = [index for index, trajectory in enumerate(group.trajectories) if trajectory.reward is not None]
            episodes += [Episode(group, index) for index in scored]
        first_turns = [0, *itertools.accumulate(len(episode.trajectory.turns) for episode in episodes)]

        samples = []
        for position, segments in load_share(episodes, tokens, self.ranks, self.model.shares_prefixes):
            numbers = range(first_turns[position], first_turns[position + 1])
            owners = per_token(segments, episodes[position].trajectory.turns, numbers, np.int32)
            samples += [Sample(segment, 0.0, owner=owner) for segment, owner in zip(segments, owners, strict=True)]
        log_ratios: dict[int, float] = {}
        for of_rank in self.ranks.all_gather(self._log_ratio_sums(samples, self._reference)):
            log_ratios |= of_rank

        token_count = sum(episode.trajectory.sampled_tokens for episode in episodes)
        self._sums.update({"reward_kl": -math.fsum(log_ratios.values()), "reward_kl_tokens": token_count})
        return with_bonuses(groups, {turn: self._config.loss.kl * value for turn, value in log_ratios.items()})

    def mean_loss(self, samples: list[Sample]) -> float | None:
        """The mean negative log-prob of the trained tokens in all ranks' demonstrations. None if there are none."""
        own_sum = math.fsum(self._log_ratio_sums(samples, lambda tree: self.model.logprobs(tree, 1.0)).values())
        token_count = sum(self.ranks.all_gather(sum(sample.segment.sampled_tokens for sample in samples)))
        logprob_sum = math.fsum(self.ranks.all_gather(own_sum))
        return -logprob_sum / token_count if token_count else None

    def score(self, token_ids: list[int]) -> list[float]:
        """The log-prob of each token after the first, at temperature 1."""
        return self.model.score(token_ids)

    def weights(self) -> Weights:
        """The current weight version, in the precision that the generators compute in. It is gathered as it is read."""
        bucket_bytes = int(self._config.weights.bucket_mb * 2**20)
        return Weights(self._published, self.model.spec.dtype, bucket_bytes, self._full_tensor, self._unrounded)

    def stage_weights(self) -> StagedWeights | None:
        """Copies the current weight version to the host memory of rank 0. The other ranks get None."""
        if self.ranks.rank == 0:
            return self.weights().stage()
        for name in self._published:
            self._full_tensor(name)
        return None

    def stage_checkpoint(self) -> StagedFiles:
        """Copies the weights and the optimizer's state, for a checkpoint."""
        return stage_checkpoint(self._state, self.ranks)

    def stage_model(self) -> StagedFiles:
        """Copies the policy, for a Hugging Face folder."""
        return stage_model(self._state, self.ranks)

    def _full_tensor(self, name: str) -> Tensor:
        """Gathers one tensor of the weight version from the ranks' shards."""
        shard = self._published[name].detach()
        if shard.is_floating_point() and name not in self._unrounded:
            shard = shard.to(self.model.spec.dtype)  # Casting first halves the traffic.
        return sharding.full_tensor(shard)

    def _load_share(
        self, groups: Sequence[Group], advantages: Sequence[Advantages], version: int | None, tokens: TokenSource
    ) -> _Share:
        weighed = weigh_episodes(groups, advantages, self._config, self._loss.needs_flat_groups)
        samples = []
        for position, segments in load_share(weighed.episodes, tokens, self.ranks, self.model.shares_prefixes):
            samples += episode_samples(weighed.episodes[position], segments, position, version)
        return _Share(samples, weighed.denominator, weighed.sampled_tokens)

    def _backward(self, share: _Share) -> None:
        """Adds the gradient of the tokens' weighted losses to the parameters, and their metrics to `_sums`."""
        samples = share.samples
        if self._config.loss.ratio == "sequence":
            samples = self._with_episode_ratios(samples)

        own_sums: defaultdict[str, Tensor | float] = defaultdict(int)
        for index, (tree, is_padding) in enumerate(self._trees(samples)):
            if share.proximal_logprobs:
                tree.trained["proximal_logprobs"] = share.proximal_logprobs[index]
            for name, value in self._backward_tree(tree, is_padding).items():
                own_sums[name] += value

        # Only now does the host wait for the device, so it could prepare each pass while the one before it ran.
        numbers = {name: value.item() if isinstance(value, Tensor) else value for name, value in own_sums.items()}
        rank_sums = self.ranks.all_gather(Counter(numbers))
        for of_rank in rank_sums:
            self._sums.update(of_rank)
        self._sums["busiest_rank_tokens"] += max(of_rank["computed_tokens"] for of_rank in rank_sums)
        self._sums["denominator"] += share.denominator
        self._sums["sampled_tokens"] += share.sampled_tokens

    def _backward_tree(self, tree: Tree, is_padding: bool) -> dict[str, Tensor | float]:
        """The forward and backward pass of one micro-batch. Returns the sums of its tokens' metrics."""
        tokens = tree.trained.copy()
        if self._reference and self._loss.needs_reference:
            tokens["reference_logprobs"] = self._reference(tree)
        tokens["logprobs"], tokens["entropies"] = self.model.logprobs_and_entropies(
            tree, self._temperature, train_entropy=self._config.loss.entropy > 0
        )
        if is_padding:
            (0 * tokens["logprobs"].sum()).backward()
            return {}
        losses, metrics = self._loss(tokens)
        loss = (losses * tokens["weights"]).sum()
        loss.backward()
        metrics["fresh_tokens"] = tokens["fresh"]
        metrics["fresh_logprob_gap"] = metrics["logprob_gap"] * tokens["fresh"]
        sums: dict[str, Tensor | float] = {name: values.sum().double() for name, values in metrics.items()}
        sums["loss"] = loss.detach().double()
        return sums | {"trained_tokens": len(losses), "computed_tokens": len(tree.token_ids)}

    def _take_sums(self) -> Counter[str]:
        """Returns the sums since the last update, with the loss as a mean, and starts new ones."""
        sums = self._sums
        self._sums = Counter()
        sums["loss"] /= sums["denominator"] or 1  # type: ignore[assignment]
        return sums

    @torch.no_grad()
    def _current_logprobs(self, samples: list[Sample]) -> list[Tensor]:
        return [self.model.logprobs(tree, self._temperature) for tree, _ in self._trees(samples)]

    def _trees(self, samples: Iterable[Sample]) -> Iterator[tuple[Tree, bool]]:
        """Yields this rank's micro-batches, and whether each is only padding.

        FSDP needs every rank in every pass, so a rank with fewer micro-batches than another gets padding.
        """
        settings = self._config.learner
        batches = self.model.micro_batches(samples, settings.micro_batch_tokens, settings.tree_headroom)
        passes = max(self.ranks.all_gather(len(batches)))
        for batch in batches:
            yield self.model.tree(batch), False
        for _ in range(passes - len(batches)):
            yield self.model.padding_tree(), True

    def _with_episode_ratios(self, samples: list[Sample]) -> list[Sample]:
        """Scores the episodes that have several segments beforehand, since those may be in different micro-batches."""
        segment_counts = Counter(int(sample.owner) for sample in samples)
        split = [sample for sample in samples if segment_counts[int(sample.owner)] > 1]
        token_counts: Counter[int] = Counter()
        for sample in split:
            token_counts[int(sample.owner)] += sample.segment.sampled_tokens
        sums = self._log_ratio_sums(split, lambda tree: self.model.logprobs(tree, self._temperature))
        means = {owner: value / token_counts[owner] for owner, value in sums.items()}
        return [
            dataclasses.replace(sample, episode_log_ratio=means.get(int(sample.owner), math.nan)) for sample in samples
        ]

    @torch.no_grad()
    def _log_ratio_sums(self, samples: list[Sample], score: Callable[[Tree], Tensor]) -> dict[int, float]:
        """For each owner among this rank's samples, the sum of `score`'s log-probs less the sampler's."""
        sums: defaultdict[int, float] = defaultdict(float)
        for tree, is_padding in self._trees(samples):
            logprobs = score(tree)
            if is_padding:
                continue
            log_ratios = (logprobs - tree.trained["sampler_logprobs"]).double()
            owners, indices = tree.trained["owners"].unique(return_inverse=True)
            tree_sums = log_ratios.new_zeros(len(owners)).index_add(0, indices, log_ratios)
            for owner, value in zip(owners.tolist(), tree_sums.tolist(), strict=True):
                sums[owner] += value
        return sums

    def _own_gradients(self) -> list[Tensor]:
        parameters = self._state.parameters.values()
        return [sharding.local(parameter.grad) for parameter in parameters if parameter.grad is not None]

    def _update(self, rate: float, denominator: int) -> float:
        """Divides the gradient, applies it and returns its norm. If that is not finite, the weights do not change."""
        state = self._state
        gradients = self._own_gradients()
        own_norm = torch.nn.utils.get_total_norm(gradients).item()
        norm = math.hypot(*self.ranks.all_gather(own_norm)) / denominator
        if math.isfinite(norm):
            limit = self._config.train.max_grad_norm
            clip_factor = limit / norm if limit is not None and norm > limit else 1
            torch._foreach_mul_(gradients, clip_factor / denominator)
            for group in state.optimizer.param_groups:
                group["lr"] = rate
            state.optimizer.step()
            state.updates += 1
            state.skipped_in_a_row = 0
        else:
            self._count_skipped_update()
        state.optimizer.zero_grad()
        return norm

    def _count_skipped_update(self) -> None:
        self._state.skipped_in_a_row += 1
        if self._state.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise RunError(f"The gradient was NaN or infinite {MAX_SKIPS_IN_A_ROW} times in a row. Lower train.lr.")
        if self.ranks.rank == 0:
            logger.warning("The gradient was NaN or infinite, so this update was skipped.")


def _metrics(sums: Counter[str], updates: int) -> Metrics:
    metrics = {"loss": sums["loss"] / updates} | summarise(sums) | {name: sums[name] for name in TOKEN_COUNTS}
    if sums["reward_kl_tokens"]:
        metrics["kl"] = sums["reward_kl"] / sums["reward_kl_tokens"]
    return metrics
