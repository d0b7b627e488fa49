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
    """Puts `env.mix.NAME` before the message of a UserError, if the environment is part of a mix."""
    try:
        yield
    except UserError as error:
        if name == UNMIXED:
            raise
        raise UserError(f"env.mix.{name}: {error}") from None


class MixedTasks:
    """A `TaskSource` in which environments take turns by their weights, so every batch has nearly the exact shares.

    Each keeps its own order and epochs: its task n is due at the time (n + 1/2) / share, and the stream is all tasks
    by that time, then by name. Checkpoints depend on this order, so it may never change.
    """

    def __init__(self, sources: Mapping[str, TaskSource], weights: Mapping[str, float]) -> None:
        self.sources = sources
        exact = {name: Fraction(str(weights.get(name, 1))) for name in sorted(sources)}
        total = sum(exact.values())
        self._shares = {name: weight / total for name, weight in exact.items() if weight}
        parts = [f"{name}={share}:{sources[name].fingerprint}" for name, share in self._shares.items()]
        self.fingerprint = f"mix:{','.join(parts)}"

    def __str__(self) -> str:
        parts = [f"{name} at {float(self._shares.get(name, 0)):.0%} ({tasks})" for name, tasks in self.sources.items()]
        return ", ".join(parts)

    def task_at(self, index: int) -> Task:
        # Jump to a time shortly before task `index` is due. Each environment's count is then within 1/2 of its
        # share, so the counts add up to a few less than `index`. The remaining tasks are stepped through.
        time = max(0, index - len(self._shares))
        counts = {name: math.ceil(time * share - HALF) for name, share in self._shares.items()}
        for _ in range(index + 1 - sum(counts.values())):
            due = min(counts, key=lambda name: (counts[name] + HALF) / self._shares[name])
            counts[due] += 1
        return _in_env(due, self.sources[due].task_at(counts[due] - 1))

    def held_out(self, count: int) -> list[Task]:
        """Up to `count` held-out tasks of each environment."""
        tasks = []
        for name, source in self.sources.items():
            tasks += [_in_env(name, task) for task in source.held_out(count)]
        return tasks

    def preflight_tasks(self, longest: int | None) -> Iterator[tuple[str, Task]]:
        for name, source in self.sources.items():
            for where, task in source.preflight_tasks(longest):
                yield f"{name}: {where}", _in_env(name, task)


def _in_env(name: str, task: Task) -> Task:
    """The task with its environment's name, which also makes its id unique in the mix."""
    return dataclasses.replace(task, id=f"{name}/{task.id}", env=name)
