"""The `eval` section."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field, ValidationError, field_validator

from rlray.config.env import DatasetConfig, EnvConfig, EnvSection, MixConfig, OneEnv, members, with_members
from rlray.config.rewards import RewardFunction, RewardSettings
from rlray.config.section import Count, Name, Section
from rlray.config.training import SamplingConfig

# The name of the run's own held-out tasks among the evaluation sets.
HELD_OUT = ""


class EvalSetConfig(Section):
    """One entry of `eval.sets`. A key that is left out is as in `eval` or in `env`."""

    path: str | None = Field(None, min_length=1)
    """Its rows, in any form that `env.path` takes. Without it, the run's own held-out tasks are played."""
    tasks: Count | None = None
    """The most tasks to play."""
    samples: Count | None = None
    """Plays of each task."""
    sampling: SamplingConfig = SamplingConfig()
    """Any keys of `sampling`."""
    reward: str | list[RewardFunction] | None = None
    """As `env.reward`."""
    prompt_column: str | None = None
    """As `env.prompt_column`."""
    prompt_template: str | None = None
    """As `env.prompt_template`."""
    system_prompt: str | None = None
    """As `env.system_prompt`."""

    @field_validator("reward", mode="before")
    @classmethod
    def _as_in_env(cls, value: Any) -> object:
        return RewardSettings(reward=value).reward

    def env(self, training: EnvConfig) -> EnvConfig:
        changes = self.model_dump(exclude_unset=True, exclude={"tasks", "samples", "sampling"})
        if self.path is None:
            if reading := changes.keys() & {"prompt_column", "prompt_template"}:
                raise ValueError(f"{min(reading)} needs a path")
            changes.pop("path", None)
            return with_members(training, {name: _changed(one, changes) for name, one in members(training).items()})
        if isinstance(training, MixConfig):
            return DatasetConfig.model_validate(changes)
        if not training.path:  # An environment that takes no rows has no use for these.
            return DatasetConfig.model_validate(training.model_dump(include=set(EnvSection.model_fields)) | changes)
        return _changed(training, changes | {"eval_path": None, "holdout": 0})


def _changed(env: OneEnv, changes: dict[str, Any]) -> OneEnv:
    return type(env).model_validate(env.model_dump() | changes)


class EvalConfig(Section):
    """Evaluation on held-out tasks: at the start, at intervals and at the end."""

    every: Count = 20
    """Steps between evaluations."""
    tasks: int = Field(64, ge=0)
    """The most tasks of each set in one evaluation; for a mix, of each environment. 0 turns evaluation off."""
    samples: Count = 1
    """Plays of each task."""
    sampling: SamplingConfig = SamplingConfig()
    """Any keys of `sampling`. Those left out are as in training."""
    sets: dict[Name, EvalSetConfig] = {}
    """Further evaluation sets, by name."""


@dataclass(frozen=True)
class EvalSet:
    """An evaluation set with all that it inherits filled in."""

    env: EnvConfig
    own_rows: bool
    tasks: int
    samples: int
    sampling: SamplingConfig


def eval_sets(config: EvalConfig, env: EnvConfig, sampling: SamplingConfig) -> dict[str, EvalSet]:
    """The run's own held-out tasks first."""
    sampling = sampling.model_copy(update=config.sampling.model_dump(exclude_unset=True))
    sets = {HELD_OUT: EvalSet(env, False, config.tasks, config.samples, sampling)}
    for name, each in config.sets.items():
        try:
            own = each.env(env)
        except ValueError as error:
            cause = (
                error.errors()[0]["msg"].removeprefix("Value error, ") if isinstance(error, ValidationError) else error
            )
            raise ValueError(f"eval.sets.{name}: {cause}") from None
        if not each.path and not any(one.has_held_out for one in members(env).values()):
            raise ValueError(f"eval.sets.{name} has no path, and the run has no env.eval_path or env.holdout")
        tasks, samples = config.tasks and (each.tasks or config.tasks), each.samples or config.samples
        own_sampling = sampling.model_copy(update=each.sampling.model_dump(exclude_unset=True))
        sets[name] = EvalSet(own, bool(each.path), tasks, samples, own_sampling)
    return sets
