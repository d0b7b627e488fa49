"""The tasks of several environments as one stream."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction

from rlray.config import UNMIXED
from rlray.data.task import Task, TaskSource
from rlray.errors import UserError

HALF = Fraction(1, 2)


@contextlib.contextmanager
def naming_the_env(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise error if name == UNMIXED else UserError(f"env.mix.{name}: {error}") from None


class MixedTasks:
    """Environments take turns in proportion to their weights, so every batch has nearly the exact shares.

    Each keeps its own order and epochs: its task n is due at the time (n + 1/2) / share, and the stream is all tasks
    by that time, then by name. Checkpoints depend on this order, so it may never change.
    """

    def __init__(self, sources: Mapping[str, TaskSource], weights: Mapping[str, float]) -> None:
        self.sources = sources
        exact = {name: Fraction(str(weights.get(name, 1))) for name in sorted(sources)}
        self._shares = {name: weight / sum(exact.values()) for name, weight in exact.items() if weight}
        parts = [f"{name}={share}:{sources[name].fingerprint}" for name, share in self._shares.items()]
        self.fingerprint = f"mix:{','.join(parts)}"

    def __str__(self) -> str:
        parts = [f"{name} at {float(self._shares.get(name, 0)):.0%} ({tasks})" for name, tasks in self.sources.items()]
        return ", ".join(parts)

    def task_at(self, index: int) -> Task:
        # At this time each count is within 1/2 of its share, so together they are a few short of `index`.
        time = max(0, index - len(self._shares))
        dealt = {name: math.ceil(time * share - HALF) for name, share in self._shares.items()}
        for _ in range(index + 1 - sum(dealt.values())):
            due = min(dealt, key=lambda name: (dealt[name] + HALF) / self._shares[name])
            dealt[due] += 1
        return _of(due, self.sources[due].task_at(dealt[due] - 1))

    def held_out(self, count: int) -> list[Task]:
        """Up to `count` of each environment."""
        return [_of(name, task) for name, source in self.sources.items() for task in source.held_out(count)]

    def preflight_tasks(self, longest: int | None) -> Iterator[tuple[str, Task]]:
        for name, source in self.sources.items():
            yield from ((f"{name}: {where}", _of(name, task)) for where, task in source.preflight_tasks(longest))


def _of(name: str, task: Task) -> Task:
    return dataclasses.replace(task, id=f"{name}/{task.id}", env=name)
