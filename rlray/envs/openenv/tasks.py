"""An OpenEnv server's tasks: reset seeds, a dataset's rows, or the server's own list."""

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
    """With `split`, the server must be up."""
    if config.split:
        return ServerTasks(config, seed)
    if not config.path:
        return SeededTasks(seed)
    tasks = DatasetTasks(config, seed)
    columns = list(tasks.task_at(0).payload)
    if missing := [name for name in config.reset_columns or () if name not in columns]:
        raise UserError(f"env.reset_columns: {config.path} has no column {missing[0]!r}, only {columns}")
    return tasks


def reset_arguments(config: OpenEnvConfig, task: Task) -> dict[str, Any]:
    """A task's own values win, its seed among them."""
    names = task.payload if config.reset_columns is None else config.reset_columns
    own = {name: task.payload[name] for name in names if task.payload.get(name) is not None}
    return config.reset | {"seed": task.seed % (2 * FIRST_EVAL_SEED)} | own


class ServerTasks:
    """The entries of the server's task list, in shuffled epochs. Each entry is a set of reset arguments."""

    def __init__(self, config: OpenEnvConfig, seed: int) -> None:
        self._seed, self._split = seed, config.split
        self._training, self._evaluation = (
            from_any_replica(config, partial(_listed_by_server, config, split)) if split else []
            for split in (config.split, config.eval_split)
        )
        self._columns = dict.fromkeys(name for entry in self._training + self._evaluation for name in entry)
        self.fingerprint = f"listed:{seed}:{hashlib.sha256(json.dumps(self._training).encode()).hexdigest()}"

    def task_at(self, index: int) -> Task:
        epoch, place = divmod(index, len(self._training))
        number = shuffled(place, len(self._training), self._seed, epoch)
        seed = derive_seed(self._seed, epoch, number) % FIRST_EVAL_SEED
        return Task(str(number), seed, self._columns | self._training[number])

    def held_out(self, count: int) -> list[Task]:
        entries = enumerate(self._evaluation[:count])
        return [Task(f"eval-{number}", FIRST_EVAL_SEED + number, self._columns | entry) for number, entry in entries]

    def preflight_tasks(self, longest: int | None) -> Iterator[tuple[str, Task]]:
        yield f"task {self.task_at(0).id} of the split {self._split}", self.task_at(0)

    def __str__(self) -> str:
        return f"{len(self._training)} in the server's split {self._split}"


def _listed_by_server(config: OpenEnvConfig, split: str, url: str, headers: Mapping[str, str]) -> list[dict[str, Any]]:
    """A task is chosen by `split` and `index`. Some servers want a field of their listing instead, so both go."""
    ask = partial(fetch, url, headers=headers, timeout=config.step_timeout)
    try:
        route = "/" + quote(ask("/list_environments")[0], safe="")
        names = [each["name"] for each in ask(f"{route}/splits")]
        if split not in names:
            raise UserError(f"env.split: the server has no split {split!r}, only {names}")
        tasks, count = [], 0
        with contextlib.suppress(RefusedError):
            tasks = ask(f"{route}/tasks", body={"split": split})["tasks"]
        with contextlib.suppress(RefusedError):  # The list of a large split may be only its start.
            count = int(ask(f"{route}/num_tasks", body={"split": split})["num_tasks"])
    except (RefusedError, LookupError, TypeError):
        raise UserError(f"env.split: the server at {url} has no task list") from None
    if not (tasks or count):
        raise UserError(f"env.split: the server lists no tasks in {split!r}")
    own = [{k: v for k, v in task.items() if k not in RESERVED} if isinstance(task, dict) else {} for task in tasks]
    own += [{}] * (count - len(own))
    return [{"split": split, "index": index} | task for index, task in enumerate(own)]
