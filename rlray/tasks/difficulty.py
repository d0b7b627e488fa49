"""The sampler of `curriculum.type: difficulty`, which prefers the tasks whose groups are not flat."""

import random
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any

from rlray.data.task import derive_seed
from rlray.tasks.dataset import shuffled

KINDS = ("learning", "solved", "hard")


class DifficultySampler:
    """Each task that has been tried waits in one of three queues, and a draw takes from the front of one.

    A task is `learning` while its groups have different rewards. After a flat group it is `solved` or `hard`, though
    one that was learning gets a second chance. A task that is being run is in no queue.
    """

    def __init__(self, task_count: int, seed: int, explore: float = 0.25, revisit: float = 0.1) -> None:
        """`explore` is the share of draws for untried tasks, and `revisit` that for solved and hard ones."""
        if not (explore > 0 and revisit >= 0 and explore + revisit <= 1):
            raise ValueError("explore should be above 0, revisit at least 0, and their sum at most 1")
        self._task_count = task_count
        self._seed = seed
        self._explore = explore
        self._revisit = revisit
        self._draws = 0
        self._tried = 0
        self._queues: dict[str, deque[int]] = {kind: deque() for kind in KINDS}
        self._running: dict[int, str] = {}
        """The kind that each task had when it was drawn, or `new`."""
        self._on_notice: set[int] = set()
        """The learning tasks whose last group was flat."""
        self._reward_range: list[float] = []
        self._moves = dict.fromkeys(KINDS, 0)
        """How often a task has become of each kind, after it was of another."""

    def draw(self) -> int:
        rng = random.Random(derive_seed(self._seed, "curriculum", self._draws))
        self._draws += 1
        chance = rng.random()
        flat = ["solved", "hard"]
        if rng.random() * sum(len(self._queues[kind]) for kind in flat) >= len(self._queues["solved"]):
            flat.reverse()
        if chance < self._revisit:
            preferred = [*flat, "new", "learning"]
        elif chance < self._revisit + self._explore:
            preferred = ["new", "learning", *flat]
        else:
            preferred = ["learning", "new", *flat]
        for kind in preferred:
            index = self._take(kind)
            if index is not None:
                self._running[index] = kind
                return index
        return rng.randrange(self._task_count)  # All tasks are being run.

    def _take(self, kind: str) -> int | None:
        if kind != "new":
            return self._queues[kind].popleft() if self._queues[kind] else None
        if self._tried == self._task_count:
            return None
        self._tried += 1
        return shuffled(self._tried - 1, self._task_count, self._seed, "curriculum")

    def observe(self, index: int, rewards: Sequence[float]) -> None:
        """Takes the rewards of a group. A group that failed has none."""
        if rewards:
            seen = [*self._reward_range, *rewards]
            self._reward_range = [min(seen), max(seen)]
        before = self._running.pop(index, None)
        if before is None:  # It was run twice at once.
            return
        is_flat = len(set(rewards)) < 2
        is_forgiven = is_flat and before == "learning" and index not in self._on_notice
        self._on_notice.discard(index)
        if is_forgiven:
            self._on_notice.add(index)
        if not is_flat or is_forgiven:
            kind = "learning"
        else:
            kind = "solved" if rewards and self._is_high(rewards[0]) else "hard"
        self._queues[kind].append(index)
        if before not in (kind, "new"):
            self._moves[kind] += 1

    def _is_high(self, reward: float) -> bool:
        """Whether a reward is in the upper half of all so far. While all have been equal, whether it is positive."""
        low, high = self._reward_range
        return reward > statistics.fmean([low, high]) if low < high else reward > 0

    def metrics(self) -> dict[str, float]:
        running = list(self._running.values())
        counts = {kind: len(queue) + running.count(kind) for kind, queue in self._queues.items()}
        untried = self._task_count - sum(counts.values())
        return counts | {"untried": untried} | {f"became_{kind}": count for kind, count in self._moves.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "draws": self._draws,
            "tried": self._tried,
            "queues": {kind: list(queue) for kind, queue in self._queues.items()},
            "running": list(self._running.items()),
            "on_notice": sorted(self._on_notice),
            "reward_range": list(self._reward_range),
            "moves": dict(self._moves),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._draws = state["draws"]
        self._tried = state["tried"]
        self._queues = {kind: deque(queue) for kind, queue in state["queues"].items()}
        self._running = dict(state["running"])
        self._on_notice = set(state["on_notice"])
        self._reward_range = list(state["reward_range"])
        self._moves = dict(state["moves"])
