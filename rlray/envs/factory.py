"""Turns the config's env section into its two halves: tasks for the buffer, and envs for generators."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from rlray.config import HELD_OUT, Config, EnvConfig, MixConfig, OneEnv
from rlray.data.task import PreflightTask, Task, TaskSource, derive_seed
from rlray.envs.base import EnvProvider
from rlray.envs.openenv.env import OpenEnvProvider
from rlray.envs.openenv.tasks import openenv_tasks
from rlray.envs.own.python import GymProvider, PythonProvider
from rlray.envs.single_turn import DatasetProvider
from rlray.envs.with_tools import with_tools
from rlray.tasks.dataset import Dataset, DatasetTasks
from rlray.tasks.mix import MixedTasks, naming_the_env
from rlray.tasks.seeds import SeededTasks


def _rows_or_seeds(env: OneEnv, seed: int) -> TaskSource:
    return DatasetTasks(env, seed) if env.path else SeededTasks(seed)


def _mixed(env: MixConfig, seed: int) -> TaskSource:
    sources = {}
    for name, member in env.mix.items():
        with naming_the_env(name):
            sources[name] = make_tasks(member, derive_seed(seed, name))
    return MixedTasks(sources, env.weights)


# By `env.type`. Each takes that type's section.
_TASKS: dict[str, Callable[[Any, int], TaskSource]] = {"openenv": openenv_tasks, "mix": _mixed}
_PROVIDERS: dict[str, Callable[[Any], EnvProvider]] = {
    "dataset": DatasetProvider,
    "openenv": OpenEnvProvider,
    "python": PythonProvider,
    "gym": GymProvider,
}


def make_tasks(env: EnvConfig, seed: int) -> TaskSource:
    return _TASKS.get(env.type, _rows_or_seeds)(env, seed)


def make_provider(env: OneEnv) -> EnvProvider:
    return with_tools(_PROVIDERS[env.type](env), env)


class RunTasks:
    """All tasks of a run: the training stream, and those of each evaluation set."""

    def __init__(self, config: Config) -> None:
        self.training = make_tasks(config.env, config.seed)
        self.evaluation: dict[str, list[Task]] = {}
        self._own_rows: dict[str, Dataset] = {}
        for name, each in config.eval_sets.items():
            if each.own_rows and each.tasks:
                assert not isinstance(each.env, MixConfig) and each.env.path
                rows = self._own_rows[name] = Dataset(each.env, each.env.path, config.seed, f"{name}-")
                self.evaluation[name] = rows.first(each.tasks)
            else:
                self.evaluation[name] = self.training.held_out(each.tasks)

    def preflight_tasks(self, longest: int | None) -> Iterator[PreflightTask]:
        """Tasks to check before training: all, or the first and the `longest` of each source."""
        for where, task in self.training.preflight_tasks(longest):
            yield PreflightTask(HELD_OUT, where, task)
        for name, tasks in self.evaluation.items():
            if name in self._own_rows:
                yield from (PreflightTask(name, *pair) for pair in itertools.islice(self._own_rows[name], len(tasks)))
            elif name != HELD_OUT:
                firsts = (next(of_one) for _, of_one in itertools.groupby(tasks, lambda task: task.env))
                yield from (PreflightTask(name, f"task {task.id}", task) for task in firsts)
