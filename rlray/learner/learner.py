"""One training step: from a batch and its advantages to new weights."""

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
from rlray.algorithms.loss import Loss, summarise
from rlray.config import Config, TrainConfig
from rlray.data.trajectory import Advantages, Group
from rlray.errors import RunError
from rlray.learner import sharding
from rlray.learner.checkpoint import TrainingState, restore, save, save_model
from rlray.learner.model import PolicyModel
from rlray.learner.packing import Sample, Tree, episode_samples, per_token
from rlray.learner.ranks import Ranks
from rlray.learner.reference import load_reference, with_bonuses
from rlray.learner.shares import LocalTokens, TokenSource, load_share
from rlray.models import adapter
from rlray.models.device import idle_cores
from rlray.models.spec import ModelSpec, layers, named_weights
from rlray.store.checkpoints import Checksums
from rlray.store.location import Location
from rlray.store.run_folder import locate
from rlray.weights.buckets import Weights

logger = logging.getLogger(__name__)
MAX_SKIPS_IN_A_ROW = 3
TOKEN_COUNTS = ("sampled_tokens", "trained_tokens", "computed_tokens", "busiest_rank_tokens")
LOCAL_TOKENS = LocalTokens()

Metrics = dict[str, float | None]


class Learner:
    """The policy and its optimizer, on one rank. All ranks call the same methods with the same arguments.

    Where a method takes `tokens`, the groups need no segments: each rank loads those of its own share from there.
    """

    def __init__(
        self, config: Config, spec: ModelSpec, checkpoint: Location | Path | None = None, ranks: Ranks | None = None
    ) -> None:
        self._config = config
        self.ranks = ranks or Ranks()
        self._loss = Loss(config.loss)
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
        optimizer = make_optimizer(parameters.values(), config.train)
        self._state = TrainingState(module, spec, config, parameters, optimizer)
        if checkpoint:
            restore(checkpoint, self._state)

    def _load_policy(self, spec: ModelSpec, checkpoint: Location | None) -> PolicyModel:
        settings = self._config.learner
        saved_model = checkpoint / "model" if checkpoint and not spec.lora.rank else None
        torch.manual_seed(self._config.seed)  # A new adapter is random.
        model = PolicyModel(
            spec, sharded=self.ranks.size > 1, recompute=settings.activation_checkpointing, saved_model=saved_model
        )
        if settings.compile:
            model.compile()
        cores = idle_cores(spec.device, settings.cpus)
        if cores:
            cores.follow(filter(None, [*layers(model.module), model.module.get_output_embeddings()]))
        return model

    @property
    def updates(self) -> int:
        """The number of optimizer steps so far."""
        return self._state.updates

    def step(
        self, groups: Sequence[Group], advantages: Sequence[Advantages], step: int, tokens: TokenSource = LOCAL_TOKENS
    ) -> Metrics:
        """Trains a batch as `train.updates_per_step` mini-batches, with an optimizer step after each."""
        mini_batches = self._config.train.updates_per_step
        rate = learning_rate(self._config.train, step)
        sums: Counter[str] = Counter()
        norms = []
        for index in range(mini_batches):
            mini_batch_sums = self._backward(groups[index::mini_batches], advantages[index::mini_batches], tokens)
            sums.update(mini_batch_sums)
            if mini_batch_sums["trained_tokens"]:
                norms.append(self._update(rate))
        return _metrics(sums, mini_batches) | {
            "lr": rate,
            "grad_norm": statistics.fmean(norms) if norms else None,
            "updates": self.updates,
            "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
        }

    def backward(
        self, groups: Sequence[Group], advantages: Sequence[Advantages], tokens: TokenSource = LOCAL_TOKENS
    ) -> Metrics:
        """Computes a batch's gradient as `step` does, but does not apply it. `take_gradients` returns it."""
        return _metrics(self._backward(groups, advantages, tokens), updates=1)

    def take_gradients(self) -> dict[str, Tensor]:
        """Returns each trained parameter's gradient as a full tensor, and clears it."""
        gradients = {}
        for name, parameter in self._state.parameters.items():
            if parameter.grad is not None:
                gradients[name] = sharding.full_tensor(parameter.grad)
        self._state.optimizer.zero_grad()
        return gradients

    def with_kl_in_rewards(
        self, groups: Sequence[Group], tokens: TokenSource = LOCAL_TOKENS
    ) -> tuple[Sequence[Group], Metrics]:
        """With `loss.kl_in: reward`, returns the groups with the KL penalty in their rewards, and the mean KL."""
        if self._reference is None or self._loss.needs_reference:
            return groups, {}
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

        bonuses = {turn: self._config.loss.kl * value for turn, value in log_ratios.items()}
        token_count = sum(episode.trajectory.sampled_tokens for episode in episodes)
        return with_bonuses(groups, bonuses), {"kl": -math.fsum(log_ratios.values()) / token_count}

    def score(self, token_ids: list[int]) -> list[float]:
        """The log-prob of each token after the first, at temperature 1."""
        return self.model.score(token_ids)

    def weights(self, gather: Callable[[str], Tensor] | None = None) -> Weights:
        """The current weight version, in the precision that the generators compute in.

        Reading it calls `gather`, by default `full_tensor`, with each tensor's name.
        """
        bucket_bytes = int(self._config.weights.bucket_mb * 2**20)
        return Weights(self._published, self.model.spec.dtype, bucket_bytes, gather or self.full_tensor)

    def full_tensor(self, name: str) -> Tensor:
        """Gathers one tensor of the weight version from the ranks' shards."""
        shard = self._published[name].detach()
        if shard.is_floating_point():
            shard = shard.to(self.model.spec.dtype)  # Casting first halves the traffic.
        return sharding.full_tensor(shard)

    def save(self, folder: Location) -> Checksums:
        """Adds the weights and the optimizer's state to a checkpoint."""
        return save(folder, self._state, self.ranks)

    def save_model(self, folder: Location) -> None:
        """Writes the policy as a Hugging Face folder."""
        save_model(folder, self._state, self.ranks)

    def _backward(self, groups: Sequence[Group], advantages: Sequence[Advantages], tokens: TokenSource) -> Counter[str]:
        """Adds a batch's gradient to the parameters. Returns the sums of its tokens' metrics over all ranks."""
        episodes, token_count = weigh_episodes(groups, advantages, self._config, self._loss.needs_flat_groups)
        samples = []
        for position, segments in load_share(episodes, tokens, self.ranks, self.model.shares_prefixes):
            samples += episode_samples(episodes[position], segments, position)
        if self._config.loss.ratio == "sequence":
            samples = self._with_episode_ratios(samples)

        own_sums: Counter[str] = Counter()
        for tree, is_padding in self._trees(samples):
            own_sums.update(self._backward_tree(tree, is_padding))

        rank_sums = self.ranks.all_gather(own_sums)
        busiest = max(of_rank["computed_tokens"] for of_rank in rank_sums)
        sums = Counter(sampled_tokens=token_count, busiest_rank_tokens=busiest)
        for of_rank in rank_sums:
            sums.update(of_rank)
        return sums

    def _backward_tree(self, tree: Tree, is_padding: bool) -> dict[str, float]:
        """The forward and backward pass of one micro-batch. Returns the sums of its tokens' metrics."""
        tokens = tree.trained.copy()
        if self._reference and self._loss.needs_reference:
            tokens["reference_logprobs"] = self._reference(tree)
        tokens["logprobs"], tokens["entropies"] = self.model.logprobs_and_entropies(
            tree, self._config.sampling.temperature, train_entropy=self._config.loss.entropy > 0
        )
        if is_padding:
            (0 * tokens["logprobs"].sum()).backward()
            return {}
        losses, metrics = self._loss(tokens)
        loss = (losses * tokens["weights"]).sum()
        loss.backward()
        sums = {name: values.sum().item() for name, values in metrics.items()}
        return sums | {"loss": loss.item(), "trained_tokens": len(losses), "computed_tokens": len(tree.token_ids)}

    def _trees(self, samples: Iterable[Sample]) -> Iterator[tuple[Tree, bool]]:
        """Yields this rank's micro-batches, and whether each is only padding.

        FSDP needs every rank in every pass, so a rank with fewer micro-batches than another gets padding.
        """
        batches = self.model.micro_batches(samples, self._config.learner.micro_batch_tokens)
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
            token_counts[int(sample.owner)] += int(sample.segment.loss_mask.sum())
        temperature = self._config.sampling.temperature
        sums = self._log_ratio_sums(split, lambda tree: self.model.logprobs(tree, temperature))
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

    def _update(self, rate: float) -> float:
        """Applies the gradient and returns its norm. If the norm is not finite, the weights stay as they are."""
        state = self._state
        gradients = [sharding.local(p.grad) for p in state.parameters.values() if p.grad is not None]
        own_norm = torch.nn.utils.get_total_norm(gradients).item()
        norm = math.hypot(*self.ranks.all_gather(own_norm))
        if math.isfinite(norm):
            limit = self._config.train.max_grad_norm
            if limit is not None and norm > limit:
                torch._foreach_mul_(gradients, limit / norm)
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


def make_optimizer(parameters: Iterable[Tensor], train: TrainConfig) -> torch.optim.Optimizer:
    if train.optimizer == "sgd":
        return torch.optim.SGD(parameters, lr=train.lr, weight_decay=train.weight_decay)
    return torch.optim.AdamW(parameters, lr=train.lr, betas=train.betas, weight_decay=train.weight_decay, fused=True)


def learning_rate(train: TrainConfig, step: int) -> float:
    """The rate depends on the step alone, so a checkpoint needs no state for it. It is never 0."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    progress = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    factors = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return train.lr * factors[train.schedule]


def _metrics(sums: Counter[str], updates: int) -> Metrics:
    return {"loss": sums["loss"] / updates} | summarise(sums) | {name: sums[name] for name in TOKEN_COUNTS}
