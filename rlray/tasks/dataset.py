"""Holds a dataset's rows, and serves them as tasks in shuffled epochs."""

import functools
import hashlib
import heapq
from array import array
from collections.abc import Iterator
from pathlib import Path

from pydantic_core import from_json, to_json

from rlray.config import OneEnv
from rlray.data.task import Task, derive_seed
from rlray.errors import UserError
from rlray.rewards.function import RESERVED
from rlray.tasks.prompts import Prompts
from rlray.tasks.readers import Row, read_rows

_SHUFFLE_ROUNDS = 40


def shuffled(position: int, count: int, *seed: int | str) -> int:
    """The number at `position` in a shuffle of range(count). Checkpoints depend on it, so it may never change.

    This is the swap-or-not shuffle: each round pairs up all numbers, and a seeded bit decides whether a pair swaps.
    """
    key = derive_seed(*seed)
    for round_index, pivot in enumerate(_pivots(key)):
        partner = (pivot - position) % count
        if derive_seed(key, round_index, max(position, partner)) & 1:
            position = partner
    return position


@functools.lru_cache
def _pivots(key: int) -> list[int]:
    return [derive_seed(key, round_index) for round_index in range(_SHUFFLE_ROUNDS)]


class Dataset:
    """The checked rows of one source. A task's id is `prefix` and its row's index, from 0."""

    def __init__(self, config: OneEnv, source: str, seed: int, prefix: str = "") -> None:
        self._seed = seed
        self._prefix = prefix
        self._prompts = Prompts(config, config.system_prompt)
        self._rows: list[bytes] = []  # As JSON, which takes a fraction of the memory of dicts.
        self._files: list[Path] = []
        self._row_numbers = array("L")
        self._prompt_sizes = array("L")
        self.columns: dict[str, None] = {}
        """The keys of every payload. A row gets None for a column it lacks, so a reward's arguments never vary."""
        digest = hashlib.sha256()
        for row in read_rows(source, self._prompts.needed_column):
            self._rows.append(to_json(row.values))
            self._files.append(row.file)
            self._row_numbers.append(row.number)
            digest.update(self._rows[-1])
            self._check(row)
        self.digest = digest.hexdigest()

    def _check(self, row: Row) -> None:
        """Checks the row's prompt and column names, and records the prompt's size and any new columns."""
        try:
            prompt = self._prompts.take(row.values)
            self._prompt_sizes.append(len(to_json(prompt)))
        except ValueError as error:
            raise UserError(f"{row.where}: {error}") from None
        if not row.values.keys() <= self.columns.keys():
            clashes = RESERVED & row.values.keys()
            if clashes:
                raise UserError(f"{row.where}: rename the column {min(clashes)!r}; rewards get that argument")
            self.columns |= dict.fromkeys(row.values)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[tuple[str, Task]]:
        """Yields (location, task) pairs for all rows, in file order."""
        for index in range(len(self)):
            yield self._located(index)

    def longest(self, count: int) -> Iterator[tuple[str, Task]]:
        """Yields (location, task) pairs for the first row and the `count` rows with the most bytes of prompt."""
        longest = heapq.nlargest(count, range(len(self)), key=lambda index: self._prompt_sizes[index])
        for index in sorted({0, *longest}):
            yield self._located(index)

    def lowest_hashes(self, count: int) -> list[int]:
        """The indices of the rows whose values have the lowest hashes. Adding or moving rows reorders no others."""
        return heapq.nsmallest(count, range(len(self)), key=lambda index: hashlib.sha256(self._rows[index]).digest())

    def _located(self, index: int) -> tuple[str, Task]:
        row = Row(self._files[index], self._row_numbers[index], values={})
        return row.where, self.task(index)

    def task(self, index: int, epoch: int | str = "eval") -> Task:
        """The task of a row. Its seed differs between epochs."""
        values = from_json(self._rows[index])
        prompt = self._prompts.take(values)
        task_id = f"{self._prefix}{index}"
        seed = derive_seed(self._seed, epoch, task_id)
        return Task(task_id, seed, payload=self.columns | values, prompt=prompt)

    def first(self, count: int) -> list[Task]:
        return [self.task(index) for index in range(min(count, len(self)))]


class DatasetTasks:
    """A `TaskSource` of the rows of `env.path`: an endless stream of shuffled epochs, and the held-out tasks."""

    def __init__(self, config: OneEnv, seed: int) -> None:
        assert config.path, "without a path the tasks are seeds"
        self._seed = seed
        self._rows = Dataset(config, config.path, seed)
        self._evaluation: Dataset | None = None
        if config.eval_path:
            self._evaluation = Dataset(config, config.eval_path, seed, prefix="eval-")
            columns = self._rows.columns | self._evaluation.columns
            self._rows.columns = columns
            self._evaluation.columns = columns

        # The holdout does not depend on the run's seed, so that runs can be compared. Checkpoints depend on it.
        count = len(self._rows)
        holdout_count = max(1, round(config.holdout * count)) if config.holdout else 0
        self._held = self._rows.lowest_hashes(holdout_count)
        held = set(self._held)
        self._training = array("L", (index for index in range(count) if index not in held))
        if not self._training:
            raise UserError(f"env.holdout leaves none of the {count} rows of {config.path} for training")
        self.fingerprint = f"rows:{seed}:{len(self._held)}:{self._rows.digest}"

    def __str__(self) -> str:
        return f"{len(self._training)} rows"

    def preflight_tasks(self, longest: int | None) -> Iterator[tuple[str, Task]]:
        """Yields (location, task) pairs of `env.path`, then of `env.eval_path`: all, or the first and the longest."""
        for rows in (self._rows, self._evaluation):
            if rows is None:
                continue
            if longest is None:
                yield from rows
            else:
                yield from rows.longest(longest)

    def task_at(self, index: int) -> Task:
        count = len(self._training)
        epoch, position = divmod(index, count)
        row_index = self._training[shuffled(position, count, self._seed, epoch)]
        return self._rows.task(row_index, epoch)

    def held_out(self, count: int) -> list[Task]:
        if self._evaluation:
            return self._evaluation.first(count)
        return [self._rows.task(index) for index in self._held[:count]]
