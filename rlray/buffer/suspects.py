"""Finds a task that kills its generator, as one does that crashes the process or takes all of its memory.

A generator runs many tasks at once, so its death says little about each. A task that was running at two deaths is run
alone. If that generator dies too, the task is set aside until the next rollback or resume, which forgets all this.
"""

from collections import Counter
from collections.abc import Collection

from rlray.buffer.messages import Lease
from rlray.data.task import Task

DEATHS_BEFORE_RUNNING_ALONE = 2
# A task's evaluation set, which is None in training, and its id.
_Key = tuple[str | None, str]


class Suspects:
    def __init__(self) -> None:
        self._deaths: Counter[_Key] = Counter()
        self._verdicts: dict[_Key, str] = {}
        self.cleared = 0
        """How many tasks have finished after they had to run alone."""
        self.found_in_a_row = 0
        """How many killers have been found since a generator last finished a task."""

    @property
    def killers(self) -> int:
        """How many tasks have been found to kill their generator."""
        return len(self._verdicts)

    def generator_died(self, leases: Collection[Lease], cause: str) -> Lease | None:
        """Counts a death against the tasks that were running. Returns the lease that is to blame, if that is clear."""
        running = {_key(lease.task, lease.eval_set): lease for lease in leases if lease.error is None}
        self._deaths.update(running.keys())
        if len(running) != 1:
            return None
        ((key, lease),) = running.items()
        deaths = self._deaths[key]
        if deaths <= DEATHS_BEFORE_RUNNING_ALONE:
            return None
        self._verdicts[key] = f"{deaths} generators died while running it, the last with no other task: {cause}"
        self.found_in_a_row += 1
        del self._deaths[key]
        return lease

    def task_finished(self, lease: Lease) -> None:
        if lease.error is not None:
            return
        self.found_in_a_row = 0
        if self.runs_alone(lease.task, lease.eval_set):
            self.cleared += 1
        self._deaths.pop(_key(lease.task, lease.eval_set), None)

    def runs_alone(self, task: Task, eval_set: str | None) -> bool:
        return self._deaths[_key(task, eval_set)] >= DEATHS_BEFORE_RUNNING_ALONE

    def verdict(self, task: Task, eval_set: str | None) -> str | None:
        """Why the task must not be run again, or None if it may."""
        return self._verdicts.get(_key(task, eval_set))


def _key(task: Task, eval_set: str | None) -> _Key:
    return eval_set, task.id
