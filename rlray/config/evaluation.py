"""The `eval` section, and the evaluation sets that follow from it."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator

from rlray.config.env import DatasetConfig, DemonstrationsConfig, EnvSection
from rlray.config.mix import EnvConfig, MixConfig, OneEnv, is_demonstrations, lacks_reward, members, with_members
from rlray.config.rewards import RewardFunction, RewardSettings
from rlray.config.section import Count, Name, PathKind, Section
from rlray.config.training import SamplingConfig

DEFAULT_SET = ""
"""The evaluation set that every run has: its own environment, as it is trained, with the held-out tasks."""


class EvalSetConfig(Section):
    """One entry of `eval.sets`. A key that is left out is as in `eval` or in `env`."""

    path: Annotated[str | None, PathKind.DATA] = Field(None, min_length=1)
    """Its rows, in any form that `env.path` takes. Without it, the run's own held-out tasks are used."""
    tasks: Count | None = None
    """The most tasks to evaluate on."""
    samples: Count | None = None
    """Episodes for each task."""
    sampling: SamplingConfig = SamplingConfig()
    """Any keys of `sampling`."""
    reward: Annotated[str | list[RewardFunction] | None, PathKind.CODE] = None
    """As `env.reward`."""
    prompt_column: str | None = None
    """As `env.prompt_column`."""
    prompt_template: str | None = None
    """As `env.prompt_template`."""
    system_prompt: str | None = None
    """As `env.system_prompt`."""
    special_tokens: bool | None = None
    """As `env.special_tokens`."""
    reward_only_columns: list[str] | None = None
    """As `env.reward_only_columns`."""

    @field_validator("reward", mode="before")
    @classmethod
    def _as_in_env(cls, value: Any) -> object:
        return RewardSettings(reward=value).reward

    def env(self, training: EnvConfig) -> EnvConfig:
        """The `env` section that this set runs in: that of training, with the set's own keys in place."""
        changes = self.model_dump(exclude_unset=True, exclude={"tasks", "samples", "sampling"})
        if self.path is None:
            row_keys = changes.keys() & {"prompt_column", "prompt_template", "special_tokens", "reward_only_columns"}
            if row_keys:
                raise ValueError(f"{min(row_keys)} needs a path")
            changes.pop("path", None)
            changed = {name: _changed(env, changes) for name, env in members(training).items()}
            return with_members(training, changed)
        if isinstance(training, MixConfig):
            has_only_a_loss = is_demonstrations(training) and not self.reward
            return (DemonstrationsConfig if has_only_a_loss else DatasetConfig).model_validate(changes)
        if training.type == "demonstrations" and changes.get("reward", training.reward):
            # Rows for a reward need no reply to imitate.
            training = DatasetConfig.model_validate(
                training.model_dump(include=set(DatasetConfig.model_fields) - {"type"})
            )
        if not training.path:
            # An environment that takes no rows cannot run these. They become a dataset with its tools and rewards.
            shared = training.model_dump(include=set(EnvSection.model_fields))
            return DatasetConfig.model_validate(shared | changes)
        return _changed(training, changes | {"eval_path": None, "holdout": 0, "holdout_by": None})


def _changed(env: OneEnv, changes: dict[str, Any]) -> OneEnv:
    return type(env).model_validate(env.model_dump() | changes)


class EvalConfig(Section):
    """Evaluation on held-out tasks: at the start, at intervals and at the end."""

    every: Count = 20
    """Steps between evaluations."""
    tasks: int = Field(64, ge=0)
    """The most tasks of each set in one evaluation; for a mix, of each environment. 0 turns evaluation off."""
    samples: Count = 1
    """Episodes for each task."""
    sampling: SamplingConfig = SamplingConfig()
    """Any keys of `sampling`. Those left out are as in training."""
    sets: dict[Name, EvalSetConfig] = {}
    """Further evaluation sets, by name."""


@dataclass(frozen=True)
class EvalSet:
    """An evaluation set with all that it inherits filled in."""

    env: EnvConfig
    own_rows: bool
    """Whether the set has a `path` of its own. Otherwise it uses the run's held-out tasks."""
    tasks: int
    samples: int
    sampling: SamplingConfig

    @property
    def is_sampled(self) -> bool:
        """Whether generators run its tasks for a reward."""
        has_tasks = self.own_rows or any(member.has_held_out for member in members(self.env).values())
        return self.tasks > 0 and has_tasks and not lacks_reward(self.env)

    @property
    def has_loss(self) -> bool:
        """Whether the learner measures the loss on its tasks."""
        return is_demonstrations(self.env)


def eval_sets(config: EvalConfig, env: EnvConfig, sampling: SamplingConfig) -> dict[str, EvalSet]:
    """Every evaluation set by name, starting with the run's own held-out tasks."""
    sampling = _with_keys_of(sampling, config.sampling)
    sets = {
        DEFAULT_SET: EvalSet(env=env, own_rows=False, tasks=config.tasks, samples=config.samples, sampling=sampling)
    }
    has_held_out = any(member.has_held_out for member in members(env).values())
    for name, entry in config.sets.items():
        try:
            set_env = entry.env(env)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ValueError(f"eval.sets.{name}: {cause}") from None
        except ValueError as error:
            raise ValueError(f"eval.sets.{name}: {error}") from None
        if not entry.path and not has_held_out:
            raise ValueError(f"eval.sets.{name} has no path, and the run has no env.eval_path or env.holdout")
        if lacks_reward(set_env) and not is_demonstrations(set_env):
            raise ValueError(f"eval.sets.{name}: a dataset needs a reward")
        tasks = entry.tasks or config.tasks
        if config.tasks == 0:  # This turns off every set.
            tasks = 0
        sets[name] = EvalSet(
            env=set_env,
            own_rows=bool(entry.path),
            tasks=tasks,
            samples=entry.samples or config.samples,
            sampling=_with_keys_of(sampling, entry.sampling),
        )
    return sets


def _with_keys_of(base: SamplingConfig, overrides: SamplingConfig) -> SamplingConfig:
    """Returns `base` with the keys that the user has set in `overrides`."""
    return base.model_copy(update=overrides.model_dump(exclude_unset=True))
