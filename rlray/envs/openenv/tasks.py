"""The tasks for an OpenEnv server: reset seeds, a dataset's rows, or the server's own list."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

from rlray.config import OpenEnvConfig
from rlray.data.task import Task, TaskSource, derive_seed
from rlray.envs.openenv.web import RefusedError, fetch, from_any_replica
from rlray.errors import UserError
from rlray.rewards.function import RESERVED
from rlray.tasks.dataset import DatasetTasks, shuffled
from rlray.tasks.seeds import FIRST_EVAL_SEED, SeededTasks


def openenv_tasks(config: OpenEnvConfig, seed: int) -> TaskSource:
    """Returns the task source of an `openenv` section. With `env.split`, the server must be up."""
    if config.split:
        return ServerTasks(config, seed)
    if not config.path:
        return SeededTasks(seed)
    tasks = DatasetTasks(config, seed)
    columns = list(tasks.task_at(0).payload)
    for name in config.reset_columns or ():
        if name not in columns:
            raise UserError(f"env.reset_columns: {config.path} has no column {name!r}, only {columns}")
    return tasks


def reset_arguments(config: OpenEnvConfig, task: Task) -> dict[str, Any]:
    """Returns the arguments of a task's reset: `env.reset`, a seed, and the task's columns, which override both.

    A column is sent as it was read, and CSV values are text. So numeric arguments belong in JSONL or Parquet.
    """
    names = task.payload if config.reset_columns is None else config.reset_columns
    columns = {name: task.payload[name] for name in names if task.payload.get(name) is not None}
    return config.reset | {"seed": task.seed % (2 * FIRST_EVAL_SEED)} | columns


class ServerTasks:
    """The entries of the server's task list, in shuffled epochs. Each entry is a set of reset arguments."""

    def __init__(self, config: OpenEnvConfig, seed: int) -> None:
        self._seed = seed
        self._split = config.split
        self._training = _split_entries(config, config.split)
        self._evaluation = _split_entries(config, config.eval_split)
        self._empty_columns: dict[str, Any] = {}
        """Every column of any entry, as None, so that all tasks have the same columns."""
        for entry in self._training + self._evaluation:
            self._empty_columns.update(dict.fromkeys(entry))
        digest = hashlib.sha256(json.dumps(self._training).encode()).hexdigest()
        self.fingerprint = f"listed:{seed}:{digest}"

    def task_at(self, index: int) -> Task:
        epoch, position = divmod(index, len(self._training))
        number = shuffled(position, len(self._training), self._seed, epoch)
        seed = derive_seed(self._seed, epoch, number) % FIRST_EVAL_SEED
        return Task(str(number), seed, self._empty_columns | self._training[number])

    def held_out(self, count: int) -> list[Task]:
        return [
            Task(f"eval-{number}", FIRST_EVAL_SEED + number, self._empty_columns | entry)
            for number, entry in enumerate(self._evaluation[:count])
        ]

    def preflight_tasks(self, longest: int | None) -> Iterator[tuple[str, Task]]:
        task = self.task_at(0)
        yield f"task {task.id} of the split {self._split}", task

    def __str__(self) -> str:
        return f"{len(self._training)} in the server's split {self._split}"


def _split_entries(config: OpenEnvConfig, split: str | None) -> list[dict[str, Any]]:
    """Returns the reset arguments of each task in one of the server's splits.

    A reset selects a task by `split` and `index`. Some servers want a field of their listing instead, so both are sent.
    """
    if not split:
        return []
    listed, count = from_any_replica(config, partial(_fetch_task_list, config, split))
    if not listed and not count:
        raise UserError(f"env.split: the server lists no tasks in {split!r}")
    entries = []
    for index in range(max(count, len(listed))):
        entry: dict[str, Any] = {"split": split, "index": index}
        if index < len(listed) and isinstance(listed[index], dict):
            entry |= {name: value for name, value in listed[index].items() if name not in RESERVED}
        entries.append(entry)
    return entries


def _fetch_task_list(config: OpenEnvConfig, split: str, url: str, headers: Mapping[str, str]) -> tuple[list[Any], int]:
    """Returns the tasks that the server lists in a split, and how many it says there are. Either may be missing."""
    ask = partial(fetch, url, headers=headers, timeout=config.step_timeout)
    listed = []
    count = 0
    try:
        route = "/" + quote(ask("/list_environments")[0], safe="")
        names = [each["name"] for each in ask(f"{route}/splits")]
        if split not in names:
            raise UserError(f"env.split: the server has no split {split!r}, only {names}")
        with contextlib.suppress(RefusedError):
            listed = list(ask(f"{route}/tasks", body={"split": split})["tasks"])
        with contextlib.suppress(RefusedError):  # The list of a large split may be only its start.
            count = int(ask(f"{route}/num_tasks", body={"split": split})["num_tasks"])
    except (RefusedError, LookupError, TypeError):
        raise UserError(f"env.split: the server at {url} has no task list") from None
    return listed, count
