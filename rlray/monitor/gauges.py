"""The gauges that a run exports to Prometheus, and their values from its metrics rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

from rlray.config import Config

# Each of these gauges is the latest value of the metric of that name in metrics.jsonl.
TRAINING = {
    "reward": "Mean reward of the latest step",
    "logprob_gap": "Mean absolute gap between the sampler's and the learner's log-probs",
    "fresh_logprob_gap": "That gap on episodes which the learner's own weights sampled, so without drift",
    "entropy": "Mean entropy of the policy at the trained tokens",
    "completion_tokens": "Mean sampled tokens of an episode",
    "sampled_tokens": "Sampled tokens in the latest step",
    "flat_share": "Share of groups whose rewards are all equal",
    "truncated_share": "Share of episodes that were cut short",
    "staleness_mean": "Mean age of a group, in weight versions",
    "staleness_max": "Age of the oldest group, in weight versions",
}
DESCRIPTIONS = TRAINING | {
    "eval_reward": "Mean reward of the latest evaluation",
    "step": "The last step done",
    "step_seconds": "Where the latest step's time went",
    "seconds_since_progress": "Time since the latest step or evaluation, or else since the start",
    "restarts": "Restarts since the driver started",
    "buffer_groups": "Finished groups that wait for their step",
    "episodes_in_flight": "Episodes that a generator has leased and not yet submitted",
    "weight_version": "The version that a generator serves",
    "update_seconds": "How long a generator took to fetch, apply and verify its version",
}


class Reading(NamedTuple):
    """The value of one gauge, under one set of labels."""

    name: str
    value: float | None
    labels: dict[str, str]


def run_label(config: Config) -> str:
    """The value of the label `run`: the run's folder or URI, percent-encoded because Ray's labels are ASCII."""
    return quote(str(config.output), safe="/: ", errors="replace")


class LatestRows:
    """Keeps the latest value of each metric, however long the run is."""

    def __init__(self, now: float) -> None:
        self._last_progress = now
        self._values: dict[str, float] = {}
        self._phases: dict[str, float] = {}

    def take(self, row: dict[str, Any], now: float) -> None:
        self._last_progress = now
        if row["kind"] == "eval":
            if "reward" in row:
                self._values["eval_reward"] = row["reward"]
            return
        # A step of only flat groups measures no gap, and a hole in the series would reset its alert.
        self._values |= {name: row[name] for name in TRAINING if row.get(name) is not None}
        self._phases = _phase_seconds(row)

    def readings(self, now: float) -> Iterator[Reading]:
        yield Reading("seconds_since_progress", now - self._last_progress, {})
        for name, value in self._values.items():
            yield Reading(name, value, {})
        for phase, seconds in self._phases.items():
            yield Reading("step_seconds", seconds, {"phase": phase})


def _phase_seconds(row: dict[str, Any]) -> dict[str, float]:
    """Divides a step's time into phases that add up to it, so `wait` is only the waiting that no cause explains."""
    causes = {key.removeprefix("wait_seconds/"): row[key] for key in row if key.startswith("wait_seconds/")}
    unexplained = max(0.0, row["wait_seconds"] - sum(causes.values()))
    busy = {phase: row[f"{phase}_seconds"] for phase in ("train", "publish", "save")}
    return causes | {"wait": unexplained} | busy
