"""One training step, and the state that the next one needs."""

import dataclasses
import json
import logging
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from rlray.algorithms.loss import Loss, summarise
from rlray.config import Config
from rlray.data.trajectory import Advantages, Group
from rlray.errors import RunError
from rlray.learner import checkpoint as state
from rlray.learner import sharding
from rlray.learner.model import PolicyModel
from rlray.learner.optimizer import learning_rate, make_optimizer
from rlray.learner.packing import Sample, Tree, balance
from rlray.learner.ranks import Ranks, on_every_rank
from rlray.learner.reference import load_reference, turn_samples, with_bonuses
from rlray.learner.samples import weighted_samples
from rlray.models import adapter
from rlray.models.device import idle_cores
from rlray.models.spec import ModelSpec, layers, named_weights
from rlray.store.checkpoints import Checksums, add_files
from rlray.store.location import Location
from rlray.weights.buckets import Weights

logger = logging.getLogger(__name__)
MAX_SKIPS_IN_A_ROW = 3

Figures = dict[str, float | None]
TOKEN_COUNTS = ("sampled_tokens", "trained_tokens", "computed_tokens", "busiest_rank_tokens")


class Learner:
    """Used on rank 0 as if it were alone. On the other ranks, `build.follow` makes and drives it."""

    def __init__(
        self, config: Config, spec: ModelSpec, checkpoint: Path | None = None, team: Ranks | None = None
    ) -> None:
        self._config, self._original, self.team = config, spec, team or Ranks()
        if self.team.rank == 0:
            self.team.share(("__init__", (), {}))
        self._loss = Loss(config.loss)
        source = dataclasses.replace(spec, folder=checkpoint / "model") if checkpoint and not spec.lora.rank else spec
        torch.manual_seed(config.seed)  # A new adapter is random.
        self.model = PolicyModel(source, self.team.size > 1, config.learner.activation_checkpointing)
        if config.learner.compile:
            self.model.compile()
        if cores := idle_cores(spec.device, config.learner.cpus):
            cores.follow(filter(None, [*layers(self.model.module), self.model.module.get_output_embeddings()]))
        self._reference = load_reference(config, spec, self.model, self.team.size > 1) if config.loss.kl else None
        self._parameters = dict(self.model.module.named_parameters())
        self._tensors = named_weights(self.model.module)
        if spec.lora.rank:
            state.read_adapter(checkpoint and checkpoint / "adapter", self.model.module, self.team)
            self._parameters = adapter.factors(self.model.module)
            self._tensors = dict(self._parameters)
        self._optimizer = make_optimizer(self._parameters.values(), config.train)
        self._hands: list[list[Sample]] | None = None
        """Each rank's samples. They are dealt, not sent to all as arguments are."""
        self.updates = self._skipped_in_a_row = 0
        self._load_state(checkpoint)

    def with_kl_in_rewards(self, groups: Sequence[Group]) -> tuple[Sequence[Group], Figures]:
        """The groups to take advantages from, and the mean KL if it was taken from their rewards."""
        if self._reference is None or self._loss.needs_reference:
            return groups, {}
        samples = turn_samples(groups)
        sums = self._log_ratio_sums(samples, of_reference=True)
        tokens = sum(int(sample.segment.loss_mask.sum()) for sample in samples)
        bonuses = {turn: self._config.loss.kl * value for turn, value in sums.items()}
        return with_bonuses(groups, bonuses), {"kl": -math.fsum(sums.values()) / tokens}

    def step(self, groups: Sequence[Group], advantages: Sequence[Advantages], step: int) -> Figures:
        parts, rate = self._config.train.updates_per_step, learning_rate(self._config.train, step)
        sums: Counter[str] = Counter()
        norms = []
        for part in range(parts):
            sums.update(own := self._gradient(groups[part::parts], advantages[part::parts]))
            if own["trained_tokens"]:
                norms.append(self._update(rate))
                self._count_update(math.isfinite(norms[-1]))
        return _figures(sums, parts) | {
            "lr": rate,
            "grad_norm": statistics.fmean(norms) if norms else None,
            "updates": self.updates,
            "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
        }

    def _count_update(self, finite: bool) -> None:
        self.updates += finite
        self._skipped_in_a_row = 0 if finite else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise RunError(f"The gradient was NaN or infinite {MAX_SKIPS_IN_A_ROW} times in a row. Lower train.lr.")
        if not finite:
            logger.warning("The gradient was NaN or infinite, so this update was skipped.")

    def _gradient(self, groups: Sequence[Group], advantages: Sequence[Advantages]) -> Counter[str]:
        samples, tokens = weighted_samples(groups, advantages, self._config, self._loss.needs_flat_groups)
        if self._config.loss.ratio == "sequence":
            samples = self._with_episode_ratios(samples)
        self._hands = balance(samples, self.team.size, self.model.shares_prefixes)
        ranks = self._backward()
        sums = Counter(sampled_tokens=tokens, busiest_rank_tokens=max(rank["computed_tokens"] for rank in ranks))
        for rank in ranks:
            sums.update(rank)
        return sums

    def _with_episode_ratios(self, samples: list[Sample]) -> list[Sample]:
        """An episode's segments may land in different passes, so those that have several are scored beforehand."""
        segments = Counter(int(sample.owner) for sample in samples)
        split = [sample for sample in samples if segments[int(sample.owner)] > 1]
        tokens: Counter[int] = Counter()
        for sample in split:
            tokens[int(sample.owner)] += int(sample.segment.loss_mask.sum())
        means = {owner: value / tokens[owner] for owner, value in self._log_ratio_sums(split, False).items()}
        return [dataclasses.replace(s, episode_log_ratio=means.get(int(s.owner), math.nan)) for s in samples]

    def _log_ratio_sums(self, samples: list[Sample], of_reference: bool) -> dict[int, float]:
        """For each owner, the sum of the policy's or the reference's log-probs less the sampler's."""
        self._hands = balance(samples, self.team.size, self.model.shares_prefixes)
        sums: defaultdict[int, float] = defaultdict(float)
        for rank in self._measure(of_reference):
            for owner, value in rank:
                sums[owner] += value
        return sums

    def _trees(self) -> Iterator[tuple[Tree, bool]]:
        """This rank's micro-batches, and whether each is real. All ranks get equally many."""
        trees = list(self.model.pack(self.team.deal(self._hands), self._config.learner.micro_batch_tokens))
        for index in range(max(self.team.collect(len(trees)))):
            yield (trees[index], True) if index < len(trees) else (self.model.idle_tree(), False)

    @on_every_rank
    def _measure(self, of_reference: bool) -> list[list[tuple[int, float]]]:
        found: list[tuple[int, float]] = []
        for tree, real in self._trees():
            with torch.no_grad():
                if of_reference and self._reference:
                    logprobs = self._reference(tree)
                else:
                    logprobs = self.model.logprobs(tree, self._config.sampling.temperature)
            if real:
                owners, places = tree.trained["owners"].unique(return_inverse=True)
                log_ratios = (logprobs - tree.trained["sampler_logprobs"]).double()
                sums = log_ratios.new_zeros(len(owners)).index_add(0, places, log_ratios)
                found += zip(owners.tolist(), sums.tolist(), strict=True)
        return self.team.collect(found)

    @on_every_rank
    def _backward(self) -> list[Counter[str]]:
        sums: Counter[str] = Counter()
        for tree, real in self._trees():
            tokens = tree.trained.copy()
            if self._loss.needs_reference and self._reference:
                tokens["reference_logprobs"] = self._reference(tree)
            tokens["logprobs"], tokens["entropies"] = self.model.logprobs_and_entropies(
                tree, self._config.sampling.temperature, train_entropy=self._config.loss.entropy > 0
            )
            if not real:
                (0 * tokens["logprobs"].sum()).backward()
                continue
            losses, figures = self._loss(tokens)
            losses = losses * tokens["weights"]
            losses.sum().backward()
            sums.update({name: values.sum().item() for name, values in (figures | {"loss": losses.detach()}).items()})
            sums.update(trained_tokens=len(losses), computed_tokens=len(tree.token_ids))
        return self.team.collect(sums)

    @on_every_rank
    def _update(self, rate: float) -> float:
        """Gives the gradient's norm. If that is not finite, the weights stay as they are."""
        gradients = [sharding.local(p.grad) for p in self._parameters.values() if p.grad is not None]
        norm = math.hypot(*self.team.collect(torch.nn.utils.get_total_norm(gradients).item()))
        if math.isfinite(norm):
            if (limit := self._config.train.max_grad_norm) is not None and norm > limit:
                torch._foreach_mul_(gradients, limit / norm)
            for group in self._optimizer.param_groups:
                group["lr"] = rate
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    @on_every_rank
    def score(self, token_ids: list[int]) -> list[float]:
        return self.model.score(token_ids)

    def weights(self) -> Weights:
        """In the precision that the generators compute in."""
        return Weights(self._tensors, self.model.spec.dtype, int(self._config.weights.bucket_mb * 2**20), self._whole)

    @on_every_rank
    def _whole(self, name: str) -> torch.Tensor:
        tensor = self._tensors[name].detach()
        # Cast before it is gathered, which halves the traffic.
        return sharding.whole(tensor.to(self.model.spec.dtype) if tensor.is_floating_point() else tensor)

    @on_every_rank
    def save_model(self, folder: Location) -> None:
        """Writes a Hugging Face folder. With LoRA it is merged, and the adapter is in a folder of its own."""
        with folder.receiving() as local:
            if self._original.lora.rank:
                state.write_adapter(local / "adapter", self.model.module, self._original, self._config.model, self.team)
                if self.team.rank == 0:
                    adapter.write_merged(local, local / "adapter", self._original)
            else:
                state.write_model(local, self.model.module, self._original, self.team)
        self.team.collect(None)

    @on_every_rank
    def save(self, folder: Location) -> Checksums:
        def fill(local: Path) -> None:
            if self._original.lora.rank:
                state.write_adapter(local / "adapter", self.model.module, self._original, self._config.model, self.team)
            else:
                state.write_model(local / "model", self.model.module, self._original, self.team)
            moments = {
                f"{name}:{key}": value
                for name, parameter in self._parameters.items()
                for key, value in self._optimizer.state.get(parameter, {}).items()
            }
            state.write_moments(local, moments, self.team)
            if self.team.rank == 0:
                random_states = {"cpu": torch.get_rng_state()}
                if self.model.spec.device == "cuda":
                    random_states["cuda"] = torch.cuda.get_rng_state()
                save_file(random_states, local / "random.safetensors")
                counts = {"updates": self.updates, "skipped_in_a_row": self._skipped_in_a_row}
                (local / "learner.json").write_text(json.dumps(counts))

        return {name: entry for part in self.team.collect(add_files(folder, fill)) for name, entry in part.items()}

    def _load_state(self, folder: Path | None) -> None:
        # Only the moments are restored. The rate and the decay are the config's, which a branch may change.
        indices = {name: index for index, name in enumerate(self._parameters)}
        moments: defaultdict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        stateful = self._config.train.optimizer != "sgd"
        for name, moment, tensor in state.read_moments(folder if stateful else None, self._parameters, self.team):
            moments[indices[name]][moment] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": dict(moments)})
        if folder is None:
            return
        random_states = load_file(folder / "random.safetensors")
        torch.set_rng_state(random_states["cpu"])
        if self.model.spec.device == "cuda" and "cuda" in random_states:
            torch.cuda.set_rng_state(random_states["cuda"])
        counts = json.loads((folder / "learner.json").read_text())
        self.updates, self._skipped_in_a_row = counts["updates"], counts["skipped_in_a_row"]


def _figures(sums: Counter[str], updates: int) -> Figures:
    return {"loss": sums["loss"] / updates} | summarise(sums) | {name: sums[name] for name in TOKEN_COUNTS}
