"""The account of one evaluation."""

import logging
import statistics
from typing import Any

from rlray.buffer.messages import Result
from rlray.config import HELD_OUT
from rlray.data.trajectory import mean_by_name
from rlray.errors import RunError
from rlray.weights.update import WeightUpdate

logger = logging.getLogger(__name__)
PROBLEMS_SHOWN = 3


class Evaluation:
    """Every held-out task, played once on one version. It keeps that snapshot for any generator that joins in."""

    def __init__(self, snapshot: WeightUpdate, sets: list[str]) -> None:
        """`sets` names the evaluation set of each task."""
        self.snapshot = snapshot
        self.pending = set(range(len(sets)))
        self._sets = sets
        self._results: list[Result] = []

    @property
    def outstanding(self) -> int:
        return len(self._sets) - len(self._results)

    def lease(self) -> int:
        draw = min(self.pending)
        self.pending.remove(draw)
        return draw

    def finish(self, result: Result) -> None:
        version = self.snapshot.version.number
        if result.versions not in (None, (version, version)):
            raise RunError(f"The evaluation of version {version} got tokens of versions {result.versions}")
        self._results.append(result)
        name = self._sets[result.group_id]
        if result.problem is not None:
            failed = [self._sets[other.group_id] for other in self._results if other.problem is not None]
            if 2 * failed.count(name) > self._sets.count(name):
                raise RunError(f"Most evaluation tasks fail. The last one: {result.problem}")
            if len(failed) <= PROBLEMS_SHOWN:
                logger.warning("Left out of the evaluation: %s", result.problem)

    def metrics(self) -> dict[str, Any]:
        """The first set's figures have plain names. Those of a named set also stand under `eval/NAME/`."""
        sets: dict[str, list[Result]] = {}
        for result in sorted(self._results, key=lambda result: result.group_id):
            sets.setdefault(self._sets[result.group_id], []).append(result)
        figures = {name: set_figures(results) for name, results in sets.items()}
        named = {f"eval/{name}/{k}": v for name in figures if name != HELD_OUT for k, v in figures[name].items()}
        return {"kind": "eval", "step": self.snapshot.version.number} | next(iter(figures.values())) | named


def set_figures(results: list[Result]) -> dict[str, Any]:
    rewards = [result.reward for result in results if result.reward is not None]
    return {
        "reward": statistics.fmean(rewards),
        "reward_stderr": statistics.stdev(rewards) / len(rewards) ** 0.5 if rewards[1:] else None,
        "tasks": len(rewards),
        "failed": len(results) - len(rewards),
        **mean_by_name(result.passes for result in results),
        **{f"reward/{name}": mean for name, mean in mean_by_name(result.parts for result in results).items()},
    }
