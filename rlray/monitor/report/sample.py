"""Chooses the steps that the report reads and the groups that it shows, so that its time and its size are bounded."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rlray.monitor.report.conversations import describe_group
from rlray.monitor.report.encoding import encode
from rlray.store.checkpoints import by_step
from rlray.store.location import Location

# As many steps are read as make READ_BYTES at the size of the newest file, within these bounds.
MIN_STEPS = 6
MAX_STEPS = 150
READ_BYTES = 2**28
# What the groups on the page may take: all together, each by itself, and in number.
PAGE_BYTES = 10_000_000
GROUP_BYTES = 1_000_000
MAX_GROUPS = 2000
# Characters of one text. The first limit under which a group fits is used.
TEXT_LIMITS = (20_000, 4000, 800, 160)
# The largest columns, which the page does not show.
_UNREAD_COLUMNS = ("segments.list.element.token_ids", "segments.list.element.logprobs")
# What is needed to choose among a step's groups, and for the timeline.
_INDEX_COLUMNS = ("group_id", "status", "generator", "started", "finished")


class Rollout(NamedTuple):
    """Which generator ran a group, and when, in Unix time."""

    group_id: int
    generator: str
    started: float
    finished: float


class Sample:
    """The part of a run's trajectories that the report shows. The same files always give the same sample."""

    def __init__(self, trajectories: Location) -> None:
        self.groups: list[dict[str, Any]] = []
        self.rollouts: dict[int, list[Rollout]] = {}
        """For each step that was read, all of its groups."""
        self._files = by_step(trajectories)
        self._groups_left_out = 0
        self._damaged_steps: list[int] = []
        self._budget = 0.0
        """Bytes of the page that the steps read so far may still fill."""
        if self._files:
            self._read_steps(list(self._files))

    def notes(self) -> list[str]:
        """Sentences that tell the reader what the page lacks."""
        notes = []
        steps_read = len(self.rollouts) + len(self._damaged_steps)
        if self._groups_left_out or steps_read < len(self._files):
            steps_shown = len({group["step"] for group in self.groups})
            notes.append(
                f"This is a sample: {len(self.groups):,} groups from {steps_shown:,} of {len(self._files):,} steps. "
                "The filters search only these. All episodes are in trajectories/."
            )
        if self._damaged_steps:
            steps = ", ".join(map(str, sorted(self._damaged_steps)))
            notes.append(f"The trajectories of these steps cannot be read: {steps}.")
        return notes

    def _read_steps(self, steps: list[int]) -> None:
        newest = self._files[steps[-1]].read()
        affordable = READ_BYTES // (len(newest) if newest else 1)
        chosen = _choose_steps(steps, max(MIN_STEPS, min(MAX_STEPS, affordable)))
        for step in chosen:
            self._budget += PAGE_BYTES / len(chosen)
            data = newest if step == steps[-1] else self._files[step].read()
            if data is None:  # A live run has rolled the file back since it was listed.
                continue
            try:
                self._add_step(step, _read_table(data), always_shown=step in (steps[0], steps[-1]))
            except (pa.ArrowException, OSError, ValueError):
                self._damaged_steps.append(step)
        self.groups.sort(key=lambda group: (group["step"], group["id"]))

    def _add_step(self, step: int, table: pa.Table, always_shown: bool) -> None:
        """Adds groups while the budget lasts. With `always_shown`, one group of each status is added in any case."""
        row_numbers = defaultdict(list)
        statuses = {}
        rollouts = {}
        index = table.select([name for name in table.column_names if name in _INDEX_COLUMNS])
        for number, row in enumerate(index.to_pylist()):
            group_id = row["group_id"]
            row_numbers[group_id].append(number)
            statuses[group_id] = row.get("status")
            if row.get("started") and row.get("finished"):
                generator = row.get("generator") or "generator"
                rollouts[group_id] = Rollout(group_id, generator, row["started"], row["finished"])
        self.rollouts[step] = list(rollouts.values())

        shuffled = random.Random(step).sample(list(row_numbers), len(row_numbers))
        # One group of each status goes first, so that a rare failure is not sampled away.
        one_by_status = {statuses[group_id]: group_id for group_id in shuffled}
        first = list(one_by_status.values())
        rest = [group_id for group_id in shuffled if group_id not in first]
        for group_id in first + rest:
            if self._budget > 0 or (always_shown and group_id in first):
                self._add_group(step, table.take(row_numbers[group_id]))
            else:
                self._groups_left_out += 1

    def _add_group(self, step: int, rows: pa.Table) -> None:
        """Adds a group unless it is too large. It may overdraw the budget, which the next steps make up for."""
        for limit in TEXT_LIMITS:
            group = describe_group(step, rows, limit)
            size = len(encode(group))
            if size <= GROUP_BYTES:
                self.groups.append(group)
                self._budget -= max(size, PAGE_BYTES / MAX_GROUPS)
                return
        self._groups_left_out += 1
        self._budget -= GROUP_BYTES / 10  # The attempt took time, which the budget bounds too.


def _choose_steps(steps: Sequence[int], count: int) -> list[int]:
    """Picks `count` steps. A third are the newest, since the timeline needs no gaps. The rest are spread evenly."""
    if len(steps) <= count:
        return list(steps)
    newest_count = count // 3
    older = steps[:-newest_count]
    older_count = count - newest_count
    spread = [older[index * len(older) // older_count] for index in range(older_count)]
    return [*spread, *steps[-newest_count:]]


def _read_table(data: bytes) -> pa.Table:
    file = pq.ParquetFile(pa.BufferReader(data))
    columns = [column.path for column in file.schema if column.path not in _UNREAD_COLUMNS]
    return file.read(columns, use_threads=False)
