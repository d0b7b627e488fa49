"""Holds a dataset's rows, and deals them as tasks."""

import functools
import hashlib
import heapq
import itertools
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

ROUNDS = 40


def shuffled(place: int, count: int, *seed: int | str) -> int:
    """The number at `place` in a shuffle of range(count). Checkpoints depend on it, so it may never change.

    This is the swap-or-not shuffle: each round pairs up all numbers, and each pair tosses a coin to trade places.
    """
    key = derive_seed(*seed)
    for turn, pivot in enumerate(_pivots(key)):
        partner = (pivot - place) % count
        if derive_seed(key, turn, max(place, partner)) & 1:
            place = partner
    return place


@functools.lru_cache
def _pivots(key: int) -> list[int]:
    return [derive_seed(key, turn) for turn in range(ROUNDS)]


class Dataset:
    """The checked rows of one source. A task's id is `prefix` and its row's index, from 0."""

    def __init__(self, config: OneEnv, source: str, seed: int, prefix: str = "") -> None:
        self._seed, self._prefix, self._prompts = seed, prefix, Prompts(config, config.system_prompt)
        self._rows: list[bytes] = []  # As JSON, which takes a fraction of the memory of dicts.
        self._files: list[Path] = []
        self._numbers, self._sizes = array("L"), array("L")
        self.columns: dict[str, None] = {}
        """What every payload has. A column that only other rows have is None, so a reward's arguments never vary."""
        digest = hashlib.sha256()
        for row in read_rows(source, self._prompts.needed_column):
            self._rows.append(to_json(row.values))
            self._files.append(row.file)
            self._numbers.append(row.number)
            digest.update(self._rows[-1])
            self._check(row)
        self.digest = digest.hexdigest()

    def _check(self, row: Row) -> None:
        try:
            prompt = self._prompts.take(row.values)
            self._sizes.append(len(to_json(prompt)))
        except ValueError as error:
            raise UserError(f"{row.where}: {error}") from None
        if not row.values.keys() <= self.columns.keys():
            if clashes := RESERVED & row.values.keys():
                raise UserError(f"{row.where}: rename the column {min(clashes)!r}; rewards get that argument")
            self.columns |= dict.fromkeys(row.values)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[tuple[str, Task]]:
        """Every task in file order, after where it came from."""
        return map(self._located, range(len(self)))

    def longest(self, count: int) -> Iterator[tuple[str, Task]]:
        """The first task, and the `count` with the most bytes of prompt."""
        return map(self._located, sorted({0, *heapq.nlargest(count, range(len(self)), self._sizes.__getitem__)}))

    def lowest(self, count: int) -> list[int]:
        """The rows with the lowest hashes of their values. Adding or moving rows leaves the rest's ranks in order."""
        return heapq.nsmallest(count, range(len(self)), lambda index: hashlib.sha256(self._rows[index]).digest())

    def _located(self, index: int) -> tuple[str, Task]:
        return Row(self._files[index], self._numbers[index], {}).where, self.task(index)

    def task(self, index: int, epoch: int | str = "eval") -> Task:
        row, id = from_json(self._rows[index]), f"{self._prefix}{index}"
        prompt = self._prompts.take(row)
        return Task(id, derive_seed(self._seed, epoch, id), self.columns | row, prompt)

    def first(self, count: int) -> list[Task]:
        return [self.task(index) for index in range(min(count, len(self)))]


class DatasetTasks:
    """The rows of `env.path` as one endless stream of shuffled epochs, and those held out of it."""

    def __init__(self, config: OneEnv, seed: int) -> None:
        assert config.path, "without a path the tasks are seeds"
        self._seed = seed
        self._rows = Dataset(config, config.path, seed)
        self._evaluation = Dataset(config, config.eval_path, seed, "eval-") if config.eval_path else None
        if self._evaluation:
            self._rows.columns = self._evaluation.columns = self._rows.columns | self._evaluation.columns
        count = len(self._rows)
        # They do not depend on the run's seed, so that runs can be compared. Checkpoints depend on this choice.
        self._held = self._rows.lowest(max(1, round(config.holdout * count))) if config.holdout else []
        self._training = array("L", itertools.filterfalse(set(self._held).__contains__, range(count)))
        if not self._training:
            raise UserError(f"env.holdout leaves none of the {count} rows of {config.path} for training")
        self.fingerprint = f"rows:{seed}:{len(self._held)}:{self._rows.digest}"

    def __str__(self) -> str:
        return f"{len(self._training)} rows"

    def preflight_tasks(self, longest: int | None) -> Iterator[tuple[str, Task]]:
        """Those of `env.path` and then of `env.eval_path`, in file order."""
        for rows in filter(None, (self._rows, self._evaluation)):
            yield from rows if longest is None else rows.longest(longest)

    def task_at(self, index: int) -> Task:
        count = len(self._training)
        epoch, place = divmod(index, count)
        return self._rows.task(self._training[shuffled(place, count, self._seed, epoch)], epoch)

    def held_out(self, count: int) -> list[Task]:
        if self._evaluation:
            return self._evaluation.first(count)
        return [self._rows.task(index) for index in self._held[:count]]
