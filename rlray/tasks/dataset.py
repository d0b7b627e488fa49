"""Holds a dataset's rows, and serves them as tasks in shuffled epochs."""

import dataclasses
import functools
import hashlib
import heapq
import itertools
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from pydantic_core import from_json, to_json

from rlray.config import DatasetConfig, OneEnv
from rlray.data.task import Task, derive_seed
from rlray.errors import UserError
from rlray.rewards.function import RESERVED
from rlray.tasks.demonstrations import DEMONSTRATION, split_row, unseen_reasoning
from rlray.tasks.holdout import Keys, hold_out, key_of
from rlray.tasks.model_columns import ModelColumns
from rlray.tasks.prompts import Prompts, find_column
from rlray.tasks.readers import Row, read_rows

_SHUFFLE_ROUNDS = 40
# The most rows of a source that get a warning of their own.
_MAX_WARNINGS = 3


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
        self.config = config
        self.source = source
        self._seed = seed
        self._prefix = prefix
        self._prompts = Prompts(config, config.system_prompt)
        self._model_columns = ModelColumns(config)
        self._rows: list[bytes] = []  # As JSON, which takes a fraction of the memory of dicts.
        self._files: list[Path] = []
        self._row_numbers = array("L")
        self._prompt_sizes = array("L")
        self._prompt_keys = array("Q")
        self._warnings: dict[str, str] = {}
        """The first few warnings, each with the first row that it concerns."""
        self.columns: dict[str, None] = {}
        """The keys of every payload. A row gets None for a column it lacks, so a reward's arguments never vary."""
        digest = hashlib.sha256()
        for row in self._read():
            self._rows.append(to_json(row.values))
            self._files.append(row.file)
            self._row_numbers.append(row.number)
            digest.update(self._rows[-1])
            self._check(row)
        self.digest = digest.hexdigest()

    def _read(self) -> Iterator[Row]:
        config = self.config
        if config.type != "demonstrations":
            yield from read_rows(self.source, self._prompts.needed_column, config.row_rules)
            return
        for row in read_rows(self.source, config.messages_column or config.completion_column):
            try:
                values = split_row(row.values, config)
            except ValueError as error:
                raise UserError(f"{row.where}: {error}") from None
            if values is not None:
                yield row._replace(values=values, warning=row.warning or unseen_reasoning(values))
        if not self._rows:
            raise UserError(f"No complete row of {self.source} has a reward of {config.min_reward} (env.min_reward)")

    def _check(self, row: Row) -> None:
        """Checks the row's prompt and columns, and records the prompt's size and key, and any new columns."""
        try:
            prompt = self._prompts.take(row.values)
            column_warning = self._model_columns.check(row.values)
        except ValueError as error:
            raise UserError(f"{row.where}: {error}") from None
        demonstration = row.values.pop(DEMONSTRATION, None)
        self._prompt_sizes.append(len(to_json([prompt, demonstration] if demonstration else prompt)))
        question = self._prompts.question(prompt, row.values) if prompt else ""
        self._prompt_keys.append(key_of(question.encode()))

        warning = row.warning or column_warning
        if warning and warning not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings[warning] = row.where
        if not row.values.keys() <= self.columns.keys():
            clashes = RESERVED & row.values.keys()
            if clashes:
                raise UserError(f"{row.where}: rename the column {min(clashes)!r}; rewards get that argument")
            self.columns |= dict.fromkeys(row.values)

    @property
    def warnings(self) -> list[str]:
        """What may have been misread, with file and row."""
        warnings = [f"{where}: {warning}" for warning, where in self._warnings.items()]
        if self.config.type == "dataset" and self.prompt_count == 1 and any(row != self._rows[0] for row in self._rows):
            warnings.append(
                f"All {len(self)} rows of {self.source} have the same prompt. The model sees no other column, unless "
                "env.prompt_template names it."
            )
        return warnings

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[tuple[str, Task]]:
        """Yields (location, task) pairs for all rows, in file order."""
        return self.located(range(len(self)))

    def longest(self, count: int) -> Iterator[tuple[str, Task]]:
        """Yields (location, task) pairs for the first row and the `count` rows with the most bytes of prompt."""
        longest = heapq.nlargest(count, range(len(self)), key=lambda index: self._prompt_sizes[index])
        return self.located(sorted({0, *longest}))

    def located(self, indices: Iterable[int]) -> Iterator[tuple[str, Task]]:
        """Yields (location, task) pairs for these rows."""
        for index in indices:
            yield self.where(index), self.task(index)

    def where(self, index: int) -> str:
        return f"{self._files[index]}, row {self._row_numbers[index]}"

    @property
    def prompt_keys(self) -> Keys:
        """Rows that ask the same have the same key, in any source and any form of prompt."""
        return np.frombuffer(self._prompt_keys, np.uint64)

    @functools.cached_property
    def prompt_count(self) -> int:
        return len(np.unique(self.prompt_keys))

    def column_keys(self, names: list[str] | None = None) -> Keys:
        """A key for each row by its values in these columns, or in all."""
        keys = array("Q")
        for index, data in enumerate(self._rows):
            if names is not None:
                values = from_json(data)
                try:
                    data = to_json([values[find_column(values, name, "env.holdout_by")] for name in names])
                except ValueError as error:
                    raise UserError(f"{self.where(index)}: {error}") from None
            keys.append(key_of(data))
        return np.frombuffer(keys, np.uint64)

    @functools.cached_property
    def task_keys(self) -> Keys:
        """Rows that are one task have the same key.

        A dataset's task is its prompt. Any other environment may make its task of any column, so all count there.
        """
        config = self.config
        if config.row_rules == 1 or (isinstance(config, DatasetConfig) and self.prompt_count == 1):
            return np.arange(len(self), dtype=np.uint64)
        return self.prompt_keys if isinstance(config, DatasetConfig) else self.column_keys()

    def held_out_rows(self) -> list[int]:
        """The indices of all rows that `env.holdout` keeps out of training, in the order of their evaluation."""
        config = self.config
        if not config.holdout:
            return []
        keys = self.column_keys(config.holdout_by) if config.holdout_by else self.task_keys
        return hold_out(keys, config.holdout, self._rows.__getitem__)

    def distinct(self, count: int, among: Iterable[int] | None = None) -> list[int]:
        """The indices of the first `count` rows that are different tasks, of these rows or of all."""

        def first_copies() -> Iterator[int]:
            seen = set()
            for index in range(len(self)) if among is None else among:
                if self.task_keys[index] not in seen:
                    seen.add(self.task_keys[index])
                    yield index

        return list(itertools.islice(first_copies(), count))

    def task(self, index: int, epoch: int | str = "eval") -> Task:
        """The task of a row. Its seed differs between epochs."""
        values = from_json(self._rows[index])
        prompt = self._prompts.take(values)
        task_id = f"{self._prefix}{index}"
        seed = derive_seed(self._seed, epoch, task_id)
        tools = self._model_columns.tools(values)
        chat_arguments = self._model_columns.chat_arguments(values)
        demonstration = values.pop(DEMONSTRATION, [])
        return Task(
            task_id,
            seed,
            self.columns | values,
            prompt,
            tools=tools,
            chat_arguments=chat_arguments,
            demonstration=demonstration,
        )

    def first(self, count: int) -> list[Task]:
        """The first `count` distinct tasks."""
        return [self.task(index) for index in self.distinct(count)]


class DatasetTasks:
    """A `TaskSource` of the rows of `env.path`: an endless stream of shuffled epochs, and the held-out tasks."""

    def __init__(self, config: OneEnv, seed: int) -> None:
        assert config.path, "without a path the tasks are seeds"
        self._seed = seed
        self.rows = Dataset(config, config.path, seed)
        self.eval_rows: Dataset | None = None
        if config.eval_path:
            self.eval_rows = Dataset(config, config.eval_path, seed, prefix="eval-")
            columns = self.rows.columns | self.eval_rows.columns
            self.rows.columns = columns
            self.eval_rows.columns = columns

        count = len(self.rows)
        self.held = self.rows.held_out_rows()
        """The indices of the held-out rows, and below those of the others."""
        held = set(self.held)
        self.trained = array("L", (index for index in range(count) if index not in held))
        if not self.trained:
            raise UserError(f"env.holdout leaves none of the {count} rows of {config.path} for training")
        self.fingerprint = f"rows:{seed}:{len(self.held)}:{self.rows.digest}"
        # While each row is a task of its own, the rows and the number held out determine the split.
        if self.held and (config.holdout_by or len(np.unique(self.rows.task_keys)) < count):
            self.fingerprint += f":{key_of(to_json(sorted(held)))}"

    def __str__(self) -> str:
        return f"{len(self.trained)} rows"

    def preflight_tasks(self, longest: int | None) -> Iterator[tuple[str, Task]]:
        """Yields (location, task) pairs of `env.path`, then of `env.eval_path`: all, or the first and the longest."""
        for rows in (self.rows, self.eval_rows):
            if rows is None:
                continue
            if longest is None:
                yield from rows
            else:
                yield from rows.longest(longest)

    def task_at(self, index: int) -> Task:
        count = len(self.trained)
        epoch, position = divmod(index, count)
        row_index = self.trained[shuffled(position, count, self._seed, epoch)]
        return dataclasses.replace(self.rows.task(row_index, epoch), epoch=index / count)

    def held_out(self, count: int) -> list[Task]:
        if self.eval_rows:
            return self.eval_rows.first(count)
        return [self.rows.task(index) for index in self.rows.distinct(count, self.held)]
