"""The trained groups that may be trained again, and the places that they take from fresh ones."""

import math
from collections.abc import Iterable

from rlray.buffer.messages import Result
from rlray.config import TrainConfig
from rlray.data.task import derive_seed


class Replay:
    """What it chooses depends only on the seed, the step and the groups, so a resumed run chooses the same."""

    def __init__(self, train: TrainConfig, seed: int) -> None:
        self._train, self._seed = train, seed
        self._uses = min(train.max_uses, train.max_staleness + 1)
        self.first_staleness = train.max_staleness + 1 - self._uses
        """The most that a group may have at its first step, so that its other uses still fit within the bound."""
        self.kept: list[Result] = []
        self.chosen: list[Result] = []
        """Those of `kept` that are in the next batch."""

    def fresh_places(self, step: int) -> int:
        """The fewest in that step's batch. Over the run they come to one in `max_uses`."""
        size = self._train.groups_per_step
        return math.ceil(step * size / self._uses) - math.ceil((step - 1) * size / self._uses)

    def advance(self, step: int, trained: Iterable[Result]) -> None:
        """Takes in the groups that `step` trained, and chooses for the step after it."""
        latest = {result.group_id: result for result in [*self.kept, *trained]}
        self.kept = [
            result
            for result in latest.values()
            if len(result.steps) < self._uses
            and result.versions
            and step - result.versions[0] <= self._train.max_staleness
        ]
        if self._train.replay == "oldest":
            self.kept.sort(key=lambda result: (result.versions and result.versions[0], result.group_id))
        else:
            self.kept.sort(key=lambda result: derive_seed(self._seed, "replay", step, result.group_id))
        self.chosen = self.kept[: self._train.groups_per_step - self.fresh_places(step + 1)]
