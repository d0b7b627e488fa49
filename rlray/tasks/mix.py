"""The tasks of several environments as one stream."""

import contextlib
import copy
import dataclasses
import math
import re
from collections import Counter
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


@dataclasses.dataclass(frozen=True)
class _Phase:
    """A stretch of the stream with one set of weights. It begins at the index `start`."""

    start: int
    shares: dict[str, Fraction]
    """Of the environments whose weight is not 0, in the order of their names."""

    def last_of(self, count: int) -> tuple[str, dict[str, int]]:
        """The environment of the last of the phase's first `count` tasks, and how many of them each one has."""
        # Jump to a time shortly before that task is due. Each environment's count is then within 1/2 of its
        # share, so the counts add up to a few less than `count`. The remaining tasks are stepped through.
        time = max(0, count - 1 - len(self.shares))
        counts = {name: math.ceil(time * share - HALF) for name, share in self.shares.items()}
        for _ in range(count - sum(counts.values())):
            due = min(counts, key=lambda name: (counts[name] + HALF) / self.shares[name])
            counts[due] += 1
        return due, counts


class MixedTasks:
    """A `TaskSource` in which environments take turns by their weights, so every batch has nearly the exact shares.

    Each keeps its own order and epochs: its task n is due at the time (n + 1/2) / share, and the stream is all tasks
    by that time, then by name. Checkpoints depend on this order, so it may never change. When a run resumes with other
    weights, a new phase begins, in which each environment goes on with its next task.
    """

    def __init__(
        self,
        sources: Mapping[str, TaskSource],
        weights: Mapping[str, float],
        schedule: Mapping[int, Mapping[str, float]] | None = None,
    ) -> None:
        """`schedule` has the weights that hold from some later indices on."""
        self.sources = sources
        self._phases = []
        for start, of_phase in sorted({0: weights, **(schedule or {})}.items()):
            exact = {name: Fraction(str(of_phase.get(name, 1))) for name in sorted(sources)}
            total = sum(exact.values())
            self._phases.append(_Phase(start, {name: weight / total for name, weight in exact.items() if weight}))
        self._shares = self._phases[0].shares

    @property
    def fingerprint(self) -> str:
        """`mix:NAME=SHARE:FINGERPRINT,...` for the first phase, and `;START:NAME=...` for each further one."""
        texts = []
        for phase in self._phases:
            parts = [f"{name}={share}:{self.sources[name].fingerprint}" for name, share in phase.shares.items()]
            texts.append(f"{phase.start or 'mix'}:{','.join(parts)}")
        return ";".join(texts)

    def continued(self, fingerprint: str, cursor: int) -> "MixedTasks | None":
        """The stream that is a checkpoint's up to `cursor`, and has these weights from there. None if tasks differ."""
        if not fingerprint.startswith("mix:"):
            return None
        phases = []
        for text in fingerprint.split(";"):
            start, _, parts = text.partition(":")
            shares = {}
            for part in parts.split(","):
                name, share, source_fingerprint = re.split("[=:]", part, maxsplit=2)
                if name not in self.sources or self.sources[name].fingerprint != source_fingerprint:
                    return None
                shares[name] = Fraction(share)
            phases.append(_Phase(0 if start == "mix" else int(start), shares))
        phases = [phase for phase in phases if phase.start < cursor]
        current = [phase for phase in self._phases if phase.start <= cursor][-1]
        if not phases or phases[-1].shares != current.shares:
            phases.append(_Phase(cursor, current.shares))
        phases += [phase for phase in self._phases if phase.start > cursor]
        tasks = copy.copy(self)
        tasks._phases = phases
        return tasks

    def __str__(self) -> str:
        parts = [f"{name} at {float(self._shares.get(name, 0)):.0%} ({tasks})" for name, tasks in self.sources.items()]
        return ", ".join(parts)

    def task_at(self, index: int) -> Task:
        begun = [phase for phase in self._phases if phase.start <= index]
        ends = [*(phase.start for phase in begun[1:]), index + 1]
        totals: Counter[str] = Counter()
        for phase, end in zip(begun, ends, strict=True):
            due, counts = phase.last_of(end - phase.start)
            totals.update(counts)
        return in_env(due, self.sources[due].task_at(totals[due] - 1))

    def held_out(self, count: int) -> list[Task]:
        """Up to `count` held-out tasks of each environment."""
        tasks = []
        for name, source in self.sources.items():
            tasks += [in_env(name, task) for task in source.held_out(count)]
        return tasks

    def preflight_tasks(self, longest: int | None) -> Iterator[tuple[str, Task]]:
        for name, source in self.sources.items():
            for where, task in source.preflight_tasks(longest):
                yield f"{name}: {where}", in_env(name, task)


def continued_tasks(tasks: TaskSource, fingerprint: str | None, cursor: int) -> TaskSource | None:
    """The stream with which to go on from a checkpoint's fingerprint and cursor, or None if its tasks were others."""
    if fingerprint in (None, tasks.fingerprint):
        return tasks
    if fingerprint and isinstance(tasks, MixedTasks):
        return tasks.continued(fingerprint, cursor)
    return None


def in_env(name: str, task: Task) -> Task:
    """The task with its environment's name, which also makes its id unique in the mix."""
    return dataclasses.replace(task, id=f"{name}/{task.id}", env=name)
