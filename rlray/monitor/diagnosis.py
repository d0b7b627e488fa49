"""Reads a run's metrics for what limits its speed, and for known signs of trouble.

`rlray status`, the report and the last lines of a run all show this diagnosis.
"""

import dataclasses
import itertools
import logging
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

logger = logging.getLogger(__name__)

# The bottleneck is found from this many of the latest steps.
MIN_STEPS = 3
MAX_STEPS = 50
# Where rollouts overlap training, a learner that waits for more than this share of its time is not the limit.
STARVED_SHARE = 0.15
REMEDIES = {
    "generation": "Raise generators.count or generators.batching.max_size, or lower sampling.max_tokens.",
    "environment": "Run more episodes at once: raise train.max_staleness, generators.max_episodes or env.replicas.",
    "reward": "Raise env.reward_workers, or env.reward_concurrency for an async function.",
    "learner": "Raise learner.workers or learner.micro_batch_tokens.",
    "weight transfer": "Try weights.transport=collective or lora.rank, or raise train.groups_per_step.",
    "checkpoints": "Raise checkpoint.every and eval.every, or put output on faster storage.",
}
OVERLAP_REMEDY = " The learner and the generators take turns: train.max_staleness=1 overlaps them."

# A symptom has to show in this many steps, or in their median.
WINDOW = 5
# A symptom is warned of again only after it has been gone for more than this many steps.
REPEAT_WARNING_AFTER = 10 * WINDOW
# The entropy has collapsed when it is below both this share of its level at the start, and this many nats.
ENTROPY_SHARE = 0.1
ENTROPY_FLOOR = 0.05
# The log-prob gap has grown when it is above both this multiple of its level at the start, and this many nats.
GAP_FACTOR = 3
GAP_CEILING = 0.05
WATCHED_METRICS = ("flat_share", "truncated_share", "entropy", "logprob_gap")


@dataclass(frozen=True)
class Bottleneck:
    """The part of a run that limits its speed, and the settings that would help."""

    name: str
    remedy: str
    seconds: dict[str, float]
    """The time of a mean step, divided among the keys of REMEDIES."""

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        ranked = sorted(self.seconds.items(), key=lambda pair: -pair[1])
        shares = ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in ranked if seconds >= total / 100)
        return f"Bottleneck: {self.name}. A step takes {total:.3g} s ({shares}). {self.remedy}"


@dataclass(frozen=True)
class Diagnosis:
    bottleneck: Bottleneck | None
    warnings: list[str]

    @classmethod
    def of(cls, metrics: Sequence[dict[str, Any]], settings: dict[str, Any]) -> Self:
        """Diagnoses a run from the rows of its `metrics.jsonl` and its saved config."""
        max_staleness = settings["train"]["max_staleness"]
        symptoms = Symptoms(metrics, max_staleness).present()
        return cls(find_bottleneck(metrics, max_staleness), list(symptoms.values()))

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def lines(self) -> list[str]:
        lines = [str(self.bottleneck)] if self.bottleneck else []
        return lines + [f"Warning: {text}" for text in self.warnings]


def find_bottleneck(metrics: Sequence[dict[str, Any]], max_staleness: int) -> Bottleneck | None:
    """Finds the bottleneck from where the learner's time went in its latest steps. None if there are too few."""
    rows = [row for row in metrics if row["kind"] == "train"][-MAX_STEPS - 1 :]
    steps = []
    for previous, row in itertools.pairwise(rows):
        if "wait_seconds/generation" in row:  # The first step after a start does not have it.
            steps.append(_step_seconds(previous, row))
    if len(steps) < MIN_STEPS:
        return None

    waiting = _mean_by_name([step.waiting for step in steps])
    busy = _mean_by_name([step.busy for step in steps])
    seconds = {name: waiting.get(name, 0.0) + busy.get(name, 0.0) for name in REMEDIES}
    total = sum(seconds.values())
    starved = sum(waiting.values()) > STARVED_SHARE * total

    if max_staleness > 0:
        # The learner and the generators work at once, so the slower side sets the pace, whatever the other takes.
        name = _largest(waiting if starved else busy)
        return Bottleneck(name, REMEDIES[name], seconds)
    name = _largest(seconds)
    remedy = REMEDIES[name]
    if starved and seconds["learner"] > STARVED_SHARE * total and name != "environment":
        remedy += OVERLAP_REMEDY
    return Bottleneck(name, remedy, seconds)


class _StepSeconds(NamedTuple):
    """The learner's time in one step, under the keys of REMEDIES."""

    waiting: dict[str, float]
    busy: dict[str, float]


def _step_seconds(previous: dict[str, Any], row: dict[str, Any]) -> _StepSeconds:
    waiting = {
        "generation": row["wait_seconds/generation"],
        "environment": row["wait_seconds/environment"],
        "reward": row["wait_seconds/reward"],
        "weight transfer": row["wait_seconds/weights"],
    }
    busy = {"learner": row["train_seconds"], "weight transfer": row["publish_seconds"]}
    unexplained = row["elapsed"] - previous["elapsed"] - sum(waiting.values()) - sum(busy.values())
    busy["checkpoints"] = max(0.0, unexplained)
    return _StepSeconds(waiting, busy)


def _mean_by_name(steps: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.fmean(step[name] for step in steps) for name in steps[0]}


def _largest(seconds: dict[str, float]) -> str:
    return max(seconds, key=lambda name: seconds[name])


class Symptoms:
    """Watches a run's metrics rows for known signs of trouble, also through a rollback."""

    def __init__(self, metrics: Iterable[dict[str, Any]], max_staleness: int) -> None:
        self._max_staleness = max_staleness
        self._steps: list[dict[str, float]] = []
        """For each training step, its `step` and those of WATCHED_METRICS that it measured."""
        self._last_seen: dict[str, int] = {}
        """The step at which each symptom last showed."""
        for row in metrics:
            if row["kind"] == "train":
                self._add(row)

    def show(self, row: dict[str, Any]) -> None:
        """Takes a new row, and logs a warning for each symptom that appears with it."""
        if row["kind"] != "train":
            return
        self._add(row)
        for name, text in self.present().items():
            if name not in self._last_seen or row["step"] > self._last_seen[name] + REPEAT_WARNING_AFTER:
                logger.warning("%s", text)
            self._last_seen[name] = row["step"]

    def present(self) -> dict[str, str]:
        """The warning for each symptom that the latest steps show, by the symptom's name."""
        if len(self._steps) < WINDOW:
            return {}
        latest = self._steps[-WINDOW:]
        now = _medians(latest)
        # The gap also holds the policy's movement since sampling, which takes max_staleness steps to build up.
        start = _medians(self._steps[self._max_staleness : self._max_staleness + WINDOW])
        found = {}
        if all(step.get("flat_share") == 1 for step in latest):
            found["flat"] = (
                f"For {WINDOW} steps, all episodes of each group have had the same reward, which teaches nothing. "
                "Check the reward, use easier or harder tasks, or raise train.group_size or sampling.temperature."
            )
        # It has to hold in every step, since a young policy often learns to stop within a few.
        if all(step.get("truncated_share", 0) > 0.5 for step in latest):
            found["truncated"] = (
                f"{now['truncated_share']:.0%} of episodes are cut short. Raise sampling.max_tokens or env.max_turns, "
                "unless that is meant."
            )
        if "entropy" in now and now["entropy"] < min(ENTROPY_FLOOR, ENTROPY_SHARE * start.get("entropy", 0)):
            found["entropy"] = (
                f"The entropy has fallen from {start['entropy']:.2g} to {now['entropy']:.2g}, so the model hardly "
                "explores. Lower train.lr, or raise loss.clip_high or loss.entropy."
            )
        if "logprob_gap" in start and now.get("logprob_gap", 0) > max(GAP_CEILING, GAP_FACTOR * start["logprob_gap"]):
            found["gap"] = (
                f"The log-prob gap has grown from {start['logprob_gap']:.2g} to {now['logprob_gap']:.2g}, so the "
                "learner trains on episodes that it would not sample. Lower train.lr or train.max_staleness."
            )
        return found

    def _add(self, row: dict[str, Any]) -> None:
        while self._steps and self._steps[-1]["step"] >= row["step"]:  # The run was rolled back.
            self._steps.pop()
        self._steps.append({key: row[key] for key in ("step", *WATCHED_METRICS) if row.get(key) is not None})


def _medians(steps: list[dict[str, float]]) -> dict[str, float]:
    """The median of each watched metric, over the steps that measured it."""
    medians = {}
    for key in WATCHED_METRICS:
        values = [step[key] for step in steps if key in step]
        if values:
            medians[key] = statistics.median(values)
    return medians
