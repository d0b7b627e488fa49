"""Lets a sampler choose each group's row, in place of shuffled epochs."""

import contextlib
import dataclasses
import json
import operator
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from rlray.config import UNMIXED, Config, CurriculumConfig
from rlray.data.task import Task, TaskSource, derive_seed
from rlray.errors import RunError, UserError
from rlray.tasks.dataset import DatasetTasks
from rlray.tasks.difficulty import DifficultySampler
from rlray.tasks.mix import MixedTasks, in_env
from rlray.user_code import find_callable


class Sampler(Protocol):
    """It is made as `Sampler(task_count, seed, **options)`, once for each environment that has rows.

    It may also have `metrics()`, which returns numbers by name for each step's row.
    """

    def draw(self) -> int:
        """The number of the next task, from 0 to below `task_count`."""

    def observe(self, index: int, rewards: Sequence[float]) -> None:
        """Takes the rewards of one draw's group, at the end of its step. A group that failed has none."""

    def state_dict(self) -> Any:
        """JSON for the checkpoint."""

    def load_state_dict(self, state: Any) -> None: ...


class Curriculum:
    """A group id keeps its draw until its step ends, so a lost lease or a rollback runs the same task again."""

    def __init__(self, config: Config, tasks: TaskSource) -> None:
        """In a mix, `tasks` still decides each group's environment."""
        sources = tasks.sources if isinstance(tasks, MixedTasks) else {UNMIXED: tasks}
        self._sources: dict[str, DatasetTasks] = {}
        if config.curriculum.type != "uniform":
            self._sources = {name: source for name, source in sources.items() if isinstance(source, DatasetTasks)}
            if not self._sources:
                raise UserError("curriculum.type: a curriculum chooses among rows, and no environment has a path")
        self._type = config.curriculum.type
        self._samplers = {
            name: _make_sampler(config.curriculum, len(source.trained), derive_seed(config.seed, name))
            for name, source in self._sources.items()
        }
        self._draws: dict[int, tuple[str, int]] = {}
        """By open group id, its environment and the number that was drawn."""

    def task_for(self, group_id: int, uniform: Task) -> Task:
        """Returns the task of a group, which without a curriculum would be `uniform`."""
        if group_id not in self._draws and uniform.env not in self._samplers:
            return uniform
        if group_id not in self._draws:
            with _as_the_samplers_fault():
                index = operator.index(self._samplers[uniform.env].draw())
                if not 0 <= index < len(self._sources[uniform.env].trained):
                    raise ValueError(f"draw returned {index}, which is no task's number")
            self._draws[group_id] = (uniform.env, index)
        name, index = self._draws[group_id]
        source = self._sources[name]
        task = dataclasses.replace(source.rows.task(source.trained[index], f"group {group_id}"), epoch=uniform.epoch)
        return task if name == UNMIXED else in_env(name, task)

    def observe(self, rewards: Mapping[int, Sequence[float]]) -> dict[str, float]:
        """Takes the rewards of a step's groups by their ids. Returns the samplers' metrics, if they have any."""
        metrics: dict[str, float] = {}
        with _as_the_samplers_fault():
            for group_id in sorted(rewards.keys() & self._draws.keys()):
                name, index = self._draws.pop(group_id)
                self._samplers[name].observe(index, rewards[group_id])
            for name, sampler in self._samplers.items():
                prefix = f"curriculum/{name}/" if name else "curriculum/"
                metrics |= {prefix + key: float(value) for key, value in getattr(sampler, "metrics", dict)().items()}
        return metrics

    def state(self) -> str | None:
        """JSON text, so that later draws do not change it while it is being saved."""
        if not self._samplers:
            return None
        with _as_the_samplers_fault():
            samplers = {name: sampler.state_dict() for name, sampler in self._samplers.items()}
            return json.dumps({"type": _name(self._type), "samplers": samplers, "draws": list(self._draws.items())})

    def restore(self, text: str | None) -> None:
        """A branch with another curriculum than its source's starts afresh."""
        state = json.loads(text) if text else None
        if state is None or state["type"] != _name(self._type):
            return
        self._draws = {group_id: (name, index) for group_id, (name, index) in state["draws"]}
        with _as_the_samplers_fault():
            for name, sampler_state in state["samplers"].items():
                self._samplers[name].load_state_dict(sampler_state)


def _name(sampler: str) -> str:
    return sampler.rpartition(":")[2]


def _make_sampler(config: CurriculumConfig, task_count: int, seed: int) -> Sampler:
    make = DifficultySampler if config.type == "difficulty" else find_callable("curriculum.type", config.type)
    try:
        sampler: Sampler = make(task_count, seed, **config.options)  # type: ignore[arg-type]
    except Exception as error:  # noqa: BLE001 - The user's class may raise anything.
        raise UserError(f"curriculum: making {_name(config.type)} failed: {type(error).__name__}: {error}") from None
    for method in ("draw", "observe", "state_dict", "load_state_dict"):
        if not callable(getattr(sampler, method, None)):
            raise UserError(f"curriculum.type: {_name(config.type)} has no method {method}")
    return sampler


@contextlib.contextmanager
def _as_the_samplers_fault() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - The user's class may raise anything.
        raise RunError(
            f"The curriculum's sampler failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
        ) from None
