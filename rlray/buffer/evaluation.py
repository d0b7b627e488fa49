"""Evaluations: which held-out tasks are still to run on a weight version, and the metrics of their results."""

import logging
import math
import statistics
from dataclasses import replace
from typing import Any

from rlray.buffer.messages import Result, SetMetrics
from rlray.config import DEFAULT_SET
from rlray.data.arrow import EVALUATION_SCHEMA, group_rows, to_parquet, to_table
from rlray.data.packed import pack_group
from rlray.data.trajectory import Group, Trajectory, mean_by_name
from rlray.errors import RunError
from rlray.weights.update import WeightUpdate

logger = logging.getLogger(__name__)
PROBLEMS_SHOWN = 3


class Evaluation:
    """Runs every held-out task once on one weight version. It keeps those weights for any generator that joins."""

    def __init__(self, weights: WeightUpdate, set_names: list[str], losses: SetMetrics | None = None) -> None:
        """`set_names` has the name of each task's evaluation set. `losses` are what the learner has measured."""
        self.weights = weights
        self._losses = losses or {}
        self.pending = set(range(len(set_names)))
        """The group ids that no generator holds."""
        self._set_names = set_names
        self._results: list[Result] = []

    @property
    def version(self) -> int:
        return self.weights.version.number

    @property
    def outstanding(self) -> int:
        """The number of tasks without a result."""
        return len(self._set_names) - len(self._results)

    @property
    def has_episodes(self) -> bool:
        return bool(self._set_names)

    def lease(self) -> int:
        group_id = min(self.pending)
        self.pending.remove(group_id)
        return group_id

    def finish(self, result: Result) -> None:
        version = self.version
        if result.versions not in (None, (version, version)):
            raise RunError(f"The evaluation of version {version} got tokens of versions {result.versions}")
        self._results.append(result)
        if result.problem is None:
            return
        name = self._set_names[result.group_id]
        failed = [self._set_names[other.group_id] for other in self._results if other.problem is not None]
        if 2 * failed.count(name) > self._set_names.count(name):
            raise RunError(f"Most evaluation tasks fail. The last one: {result.problem}")
        if len(failed) <= PROBLEMS_SHOWN:
            logger.warning("Left out of the evaluation: %s", result.problem)

    def conversations(self) -> bytes:
        """The episodes as a Parquet file. It is like a step's, but has no tokens, and has the column `eval_set`.

        That column is empty for the run's own held-out tasks. The status is `evaluated` or `set_aside`.
        """
        rows = []
        for result in sorted(self._results, key=lambda result: result.group_id):
            for row in group_rows(result.packed):
                status = "evaluated" if row["error"] is None else "set_aside"
                rows.append(row | {"status": status, "eval_set": self._set_names[result.group_id]})
        return to_parquet([to_table(rows, EVALUATION_SCHEMA)], EVALUATION_SCHEMA)

    def metrics(self) -> dict[str, Any]:
        """The row for metrics.jsonl. The first set's metrics have plain names, and a named set's `eval/NAME/`."""
        by_set: dict[str, list[Result]] = {}
        for result in sorted(self._results, key=lambda result: result.group_id):
            by_set.setdefault(self._set_names[result.group_id], []).append(result)
        row: dict[str, Any] = {"kind": "eval", "step": self.version}
        names = list(by_set | self._losses)
        names.sort(key=lambda name: name != DEFAULT_SET)  # The run's own held-out tasks come first.
        for index, name in enumerate(names):
            metrics = dict(self._losses.get(name, {}))
            if name in by_set:
                metrics |= set_metrics(by_set[name])
            if index == 0:
                row |= metrics
            if name != DEFAULT_SET:
                row |= {f"eval/{name}/{key}": value for key, value in metrics.items()}
        return row


def set_metrics(results: list[Result]) -> dict[str, Any]:
    """The metrics of one evaluation set."""
    rewards = [result.reward for result in results if result.reward is not None]
    parts = mean_by_name(result.parts for result in results)
    return {
        "reward": statistics.fmean(rewards),
        "reward_stderr": statistics.stdev(rewards) / len(rewards) ** 0.5 if len(rewards) > 1 else None,
        "tasks": len(rewards),
        "failed": len(results) - len(rewards),
        **mean_by_name(result.passes for result in results),
        **{f"reward/{name}": mean for name, mean in parts.items()},
    }


def evaluation_result(group: Group) -> Result:
    """Reduces an evaluated group to its metrics and its conversations. Its tokens never leave the generator."""
    without_tokens = [replace(trajectory, segments=[]) for trajectory in group.trajectories]
    packed = pack_group(replace(group, trajectories=without_tokens))
    if not group.rewards:
        cause = group.error or "it was not scored"
        return Result(group.id, f"task {group.task_id}: {cause}", None, group=packed)
    parts = group.metrics | mean_by_name(trajectory.parts for trajectory in group.trajectories)
    reward = statistics.fmean(group.rewards)
    return Result(group.id, None, group.version_range(), reward, packed, parts, _pass_at_k(group))


def _pass_at_k(group: Group) -> dict[str, float]:
    """The chance that at least one of k scored episodes passes, for each power of 2 and for the group's size."""
    size = len(group.trajectories)
    scored = len(group.rewards)
    failed = scored - sum(_passes(trajectory) for trajectory in group.trajectories)
    powers = {2**exponent for exponent in range(size.bit_length())}
    ks = sorted(k for k in powers | {size} if k <= scored)
    return {f"pass@{k}": 1 - math.comb(failed, k) / math.comb(scored, k) for k in ks}


def _passes(trajectory: Trajectory) -> bool:
    """Whether an episode counts as solved. Parts named `correct` decide, since bonuses blur the total reward."""
    if trajectory.reward is None:
        return False
    verdicts = [part for name, part in trajectory.parts.items() if name.endswith("/correct") and part is not None]
    return min(verdicts, default=trajectory.reward) >= 1
