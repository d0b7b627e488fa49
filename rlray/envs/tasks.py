"""Builds a run's tasks from its config: the training stream, the evaluation sets, and the rows as they were read."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlray.config import DEFAULT_SET, UNMIXED, Config, EnvConfig, MixConfig, members
from rlray.config.paths import resolve
from rlray.data.task import PreflightTask, Task, TaskSource, derive_seed
from rlray.envs.openenv.tasks import openenv_tasks
from rlray.errors import UserError
from rlray.tasks.dataset import Dataset, DatasetTasks
from rlray.tasks.mix import MixedTasks, naming_the_env
from rlray.tasks.overlap import overlap_warning
from rlray.tasks.seeds import SeededTasks


def make_tasks(env: EnvConfig, seed: int, schedule: Mapping[int, Mapping[str, float]] | None = None) -> TaskSource:
    """Returns the task source of an `env` section. Without rows or a server's list, a task is only a seed.

    `schedule` has the weights of a mix from some positions in the stream on.
    """
    if env.type == "mix":
        sources = {}
        for name, member in env.mix.items():
            with naming_the_env(name):
                sources[name] = make_tasks(member, derive_seed(seed, name))
        return MixedTasks(sources, env.weights, schedule)
    if env.type == "openenv":
        return openenv_tasks(env, seed)
    if env.path:
        return DatasetTasks(env, seed)
    return SeededTasks(seed)


class RunTasks:
    """All tasks of a run: the training stream, and the tasks of each evaluation set."""

    def __init__(self, config: Config) -> None:
        train = config.train
        schedule = {
            math.ceil(step * train.fresh_groups): weights for step, weights in config.curriculum.weights.items()
        }
        self.training = make_tasks(config.env, config.seed, schedule)
        self.sources = self.training.sources if isinstance(self.training, MixedTasks) else {UNMIXED: self.training}
        """The tasks of each environment, by its name."""
        self._weights = config.env.weights if isinstance(config.env, MixConfig) else {}
        self.evaluation: dict[str, list[Task]] = {}
        self._eval_datasets: dict[str, Dataset] = {}
        """The rows of each evaluation set that has a `path` of its own."""
        self._eval_sets = config.eval_sets
        for name, eval_set in self._eval_sets.items():
            if eval_set.own_rows and eval_set.tasks:
                assert not isinstance(eval_set.env, MixConfig) and eval_set.env.path
                dataset = Dataset(eval_set.env, eval_set.env.path, config.seed, f"{name}-")
                self._eval_datasets[name] = dataset
                self.evaluation[name] = dataset.first(eval_set.tasks)
            else:
                self.evaluation[name] = self.training.held_out(eval_set.tasks)

    @property
    def sampled_evaluation(self) -> dict[str, list[Task]]:
        """The evaluation tasks that generators run."""
        return {name: tasks for name, tasks in self.evaluation.items() if self._eval_sets[name].is_sampled}

    @property
    def held_out_demonstrations(self) -> dict[str, list[Task]]:
        """The evaluation tasks on which the learner measures its loss."""
        return {name: tasks for name, tasks in self.evaluation.items() if tasks and self._eval_sets[name].has_loss}

    def warnings(self) -> list[str]:
        """Says which rows may have been misread, and which evaluation tasks are also trained."""
        datasets = {name: source for name, source in self.sources.items() if isinstance(source, DatasetTasks)}
        evaluated: list[tuple[Dataset, Sequence[int]]] = []
        for source in datasets.values():
            evaluated.append((source.rows, source.held))
            if source.eval_rows:
                evaluated.append((source.eval_rows, range(len(source.eval_rows))))
        evaluated += [(rows, range(len(rows))) for rows in self._eval_datasets.values()]

        warnings = []
        for rows, indices in evaluated:
            warnings += rows.warnings
            for name, source in datasets.items():
                warning = overlap_warning(rows, indices, source) if self._weights.get(name, 1) else None
                if warning:
                    warnings.append(warning)
        return list(dict.fromkeys(warnings))

    def preflight_tasks(self, longest: int | None) -> Iterator[PreflightTask]:
        """Yields the tasks to check before training: all, or the first and the N `longest` of each source."""
        for location, task in self.training.preflight_tasks(longest):
            yield PreflightTask(DEFAULT_SET, location, task)
        for name, tasks in self.evaluation.items():
            if name in self._eval_datasets:
                dataset = self._eval_datasets[name]
                for location, task in dataset.located(dataset.distinct(len(tasks))):
                    yield PreflightTask(name, location, task)
            elif name != DEFAULT_SET:
                # This set reuses the held-out tasks, so one task of each environment is enough to try its settings.
                for _, tasks_of_env in itertools.groupby(tasks, lambda task: task.env):
                    first = next(tasks_of_env)
                    yield PreflightTask(name, f"task {first.id}", first)


def parsed_rows(config: Config) -> Iterator[dict[str, Any]]:
    """Yields each row of `env.path` for `rlray check --tasks`: its prompt, and the columns that a reward gets.

    A prompt that a template has built is under the key `prompt`.
    """
    envs = members(resolve(config).env)
    if not any(env.path for env in envs.values()):
        raise UserError("--tasks prints a dataset's rows, and this config's env is no dataset")
    for name, env in envs.items():
        if not env.path:
            continue
        column = "prompt" if env.prompt_template else env.prompt_column
        with naming_the_env(name):
            dataset = Dataset(env, env.path, config.seed)
        for _, task in dataset:
            if task.prompt is None:
                yield task.payload
            elif task.demonstration:
                yield {column: task.prompt} | task.payload | {"completion": task.demonstration}
            else:
                yield {column: task.prompt} | task.payload
