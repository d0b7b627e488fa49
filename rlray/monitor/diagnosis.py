"""Reads a run's metrics for what limits its speed, and for known signs of trouble.

`rlray status`, the report and the last lines of a run all show this diagnosis.
"""

import dataclasses
import itertools
import logging
import math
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
CAUSES = ("generation", "environment", "reward", "learner", "weight transfer", "checkpoints")

# A symptom has to show in this many steps, or in their median.
WINDOW = 5
# A symptom is warned of again only after it has been gone for more than this many steps.
REPEAT_WARNING_AFTER = 10 * WINDOW
# The entropy has collapsed when it is below both this share of its level at the start, and this many nats.
ENTROPY_SHARE = 0.1
ENTROPY_FLOOR = 0.05
# The fresh log-prob gap has grown when it is above both this multiple of its level at the start, and this many nats.
GAP_FACTOR = 3
GAP_CEILING = 0.05
# The policy has drifted far from the sampler when staleness adds this many nats to the log-prob gap.
DRIFT_CEILING = 0.5
# For each limit that can cut an episode short, its metric and the setting that raises it.
LIMITS = {
    "truncated_share/max_tokens": "sampling.max_tokens",
    "truncated_share/max_turns": "env.max_turns or env.max_tool_turns",
    "truncated_share/max_episode_tokens": "env.max_episode_tokens",
    "truncated_share/context": "generators.max_context, as far as the model allows",
}
WATCHED_METRICS = ("flat_share", "truncated_share", "entropy", "logprob_gap", "fresh_logprob_gap", *LIMITS)


@dataclass(frozen=True)
class Bottleneck:
    """The part of a run that limits its speed, and the settings that would help."""

    name: str
    remedy: str
    seconds: dict[str, float]
    """The time of a mean step, divided among the CAUSES."""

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
        """Diagnoses a run from its saved config and its metrics. It reads only the first and the last steps."""
        symptoms = Symptoms(metrics).present()
        return cls(find_bottleneck(metrics, settings["train"]["max_staleness"]), list(symptoms.values()))

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def lines(self) -> list[str]:
        lines = [str(self.bottleneck)] if self.bottleneck else []
        return lines + [f"Warning: {text}" for text in self.warnings]


def find_bottleneck(metrics: Sequence[dict[str, Any]], max_staleness: int) -> Bottleneck | None:
    """Finds the bottleneck from where the learner's time went in its latest steps. None if there are too few.

    An evaluation's episodes are not timed, so the wait that they cause is put down to the training groups' causes.
    """
    rows = [row for row in metrics if row["kind"] == "train"][-MAX_STEPS - 1 :]
    steps = []
    for previous, row in itertools.pairwise(rows):
        if "wait_seconds/generation" in row:  # The first step after a start does not have it.
            steps.append(_step_seconds(previous, row))
    if len(steps) < MIN_STEPS:
        return None

    waiting = _mean_by_name([step.waiting for step in steps])
    busy = _mean_by_name([step.busy for step in steps])
    seconds = {name: waiting.get(name, 0.0) + busy.get(name, 0.0) for name in CAUSES}
    total = sum(seconds.values())
    starved = sum(waiting.values()) > STARVED_SHARE * total

    # With overlap the learner and the generators work at once, so the slower side sets the pace.
    overlapping = waiting if starved else busy
    name = _largest(overlapping if max_staleness > 0 else seconds)
    # More staleness helps only a run that has used all it may, and whose learner has work to overlap.
    at_the_bound = max(row["staleness_max"] for row in rows) >= max_staleness
    more_staleness = at_the_bound and starved and (max_staleness > 0 or seconds["learner"] > STARVED_SHARE * total)
    return Bottleneck(name, _remedy(name, rows[-1], more_staleness), seconds)


def _remedy(cause: str, row: dict[str, Any], more_staleness: bool) -> str:
    """Advice that fits the run's hardware. On a CPU the actors already use all cores, so more of them add nothing."""
    on_gpu = row.get("device") == "cuda"
    remedies = {
        "generation": "Raise generators.batching.max_size, or lower sampling.max_tokens.",
        "environment": "Run more episodes at once: raise generators.max_episodes or env.replicas.",
        "reward": "Raise env.reward_concurrency for an async function, or env.reward_workers if cores are idle.",
        "learner": "Try learner.compile=true or lora.rank, or a machine with more cores or a GPU.",
        "weight transfer": "Try lora.rank, or raise train.groups_per_step.",
        "checkpoints": "Raise checkpoint.every and eval.every, or put output on faster storage.",
    }
    if on_gpu:
        remedies["generation"] = "Raise generators.batching.max_size, or give generators.count more GPUs."
        remedies["learner"] = "Raise learner.micro_batch_tokens, or give learner.workers more GPUs."
        if row["weight_transport"] != "broadcast":
            remedies["weight transfer"] = "Try lora.rank, or whole GPUs and a weights.transport that broadcasts."
    if "teacher_kl" in row:
        remedies["reward"] += " The teacher's time counts here too, so try a higher teacher.count."
    if row.get("weight_bytes") == 0:  # Demonstrations are only read.
        remedies["environment"] = "Raise generators.count, which is the number of readers."
    # Overlap hides a wait only if what is awaited does not need the learner's own cores.
    if more_staleness and (on_gpu or cause in ("environment", "reward")):
        return f"{remedies[cause]} A higher train.max_staleness would let the learner wait less."
    return remedies[cause]


class _StepSeconds(NamedTuple):
    """The learner's time in one step, under the CAUSES."""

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
    busy["checkpoints"] = row.get("save_seconds", max(0.0, unexplained))  # The first release did not measure it.
    return _StepSeconds(waiting, busy)


def _mean_by_name(steps: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.fmean(step[name] for step in steps) for name in steps[0]}


def _largest(seconds: dict[str, float]) -> str:
    return max(seconds, key=lambda name: seconds[name])


class Symptoms:
    """Watches a run's metrics rows for known signs of trouble, also through a rollback."""

    def __init__(self, metrics: Iterable[dict[str, Any]]) -> None:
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
        start = _medians(self._steps[:WINDOW])
        found = {}
        if all(step.get("flat_share") == 1 for step in latest):
            found["flat"] = (
                f"For {WINDOW} steps, all episodes of each group have had the same reward, which teaches nothing. "
                "Check the reward, use easier or harder tasks, or raise train.group_size or sampling.temperature."
            )
        # It has to hold in every step, since a young policy often learns to stop within a few.
        if all(step.get("truncated_share", 0) > 0.5 for step in latest):
            found["truncated"] = (
                f"{now['truncated_share']:.0%} of episodes are cut short. {_truncation_remedy(now)}, "
                "unless that is meant."
            )
        if "entropy" in now and now["entropy"] < min(ENTROPY_FLOOR, ENTROPY_SHARE * start.get("entropy", 0)):
            found["entropy"] = (
                f"The entropy has fallen from {start['entropy']:.2g} to {now['entropy']:.2g}, so the model hardly "
                "explores. Lower train.lr, or raise loss.entropy."
            )
        found |= _gap_symptoms(start, now)
        return found

    def _add(self, row: dict[str, Any]) -> None:
        while self._steps and self._steps[-1]["step"] >= row["step"]:  # The run was rolled back.
            self._steps.pop()
        self._steps.append({key: row[key] for key in ("step", *WATCHED_METRICS) if row.get(key) is not None})


def _truncation_remedy(now: dict[str, float]) -> str:
    measured = {metric: now[metric] for metric in LIMITS if metric in now}
    if not measured:  # The first release did not record which limit was hit.
        return "Raise sampling.max_tokens or env.max_turns"
    return f"Raise {LIMITS[_largest(measured)]}"


def _gap_symptoms(start: dict[str, float], now: dict[str, float]) -> dict[str, str]:
    """Tells a mismatch between the engine and the learner from drift, as far as fresh episodes allow."""
    gap = now.get("logprob_gap", 0)
    fresh_gap = now.get("fresh_logprob_gap")
    found = {}
    if fresh_gap and fresh_gap > max(GAP_CEILING, GAP_FACTOR * start.get("fresh_logprob_gap", math.inf)):
        found["gap"] = (
            f"On the same weights, the engine's and the learner's log-probs now differ by {fresh_gap:.2g}, up from "
            f"{start['fresh_logprob_gap']:.2g}. Staleness is not the cause: look at the settings under precision."
        )
    if gap - (fresh_gap or 0) > DRIFT_CEILING:
        if fresh_gap is None:
            cause = "No episode is fresh enough to tell drift from a mismatch between the engine and the learner."
        else:
            cause = "That is the policy's drift since sampling, and no fault of the weight updates."
        found["drift"] = (
            f"Log-probs differ from the sampler's by {gap:.2g}. {cause} Lower train.lr or train.max_staleness."
        )
    return found


def _medians(steps: list[dict[str, float]]) -> dict[str, float]:
    """The median of each watched metric, over the steps that measured it."""
    medians = {}
    for key in WATCHED_METRICS:
        values = [step[key] for step in steps if key in step]
        if values:
            medians[key] = statistics.median(values)
    return medians
