"""The config of a run, and the checks that span its sections.

docs/configuration.md is generated from the section classes.
"""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from rlray.config.env import AgentSection
from rlray.config.evaluation import EvalConfig, EvalSet, eval_sets
from rlray.config.mix import EnvConfig, is_demonstrations, lacks_reward, members
from rlray.config.python_values import with_plain_values
from rlray.config.runtime import (
    PLANNED_KEYS,
    CheckpointConfig,
    ClusterConfig,
    GeneratorsConfig,
    LearnerConfig,
    MonitorConfig,
    PrecisionConfig,
    RecoveryConfig,
    WeightsConfig,
)
from rlray.config.section import OnResume, PathKind, Section, variables_in
from rlray.config.teacher import TeacherConfig
from rlray.config.training import ChatConfig, CurriculumConfig, LoraConfig, LossConfig, SamplingConfig, TrainConfig
from rlray.errors import UserError
from rlray.extras import require

AnySection = TypeVar("AnySection", bound=Section)


def run_location(run: Path | str) -> Path | str:
    """Returns a run's folder as a Path, or its URI as text. Raises a ValueError for an unsupported URI."""
    if isinstance(run, Path) or "://" not in run:
        return Path(run)
    if not re.fullmatch(r"(s3|gs)://[\w.-]+(/[^?#]*)?", run):
        raise ValueError("a URI should be s3://bucket/folder or gs://bucket/folder, without credentials or options")
    return run.rstrip("/")


class Config(Section):
    """The settings of a run."""

    model: Annotated[str, PathKind.MODEL, OnResume.MAY_MOVE_WITH_RUN] = Field(min_length=1)
    """A model or a [LoRA adapter](algorithms.md#starting-from-an-adapter): a folder, or a hub `NAME[@REVISION]`."""
    output: Annotated[Path | str, PathKind.RUN, OnResume.MAY_CHANGE]
    """The run's folder, or an `s3://` or `gs://` URI."""
    env: EnvConfig
    seed: int = Field(0, ge=0)
    """The source of the task order and of every sampling seed."""
    init_from: Annotated[str | None, PathKind.RUN_AT_STEP, OnResume.MAY_MOVE_WITH_RUN] = Field(
        None, pattern=r"^.+@[0-9]+$"
    )
    """`RUN@STEP`: branch from another run's checkpoint. Steps count on from STEP."""
    base_model: Annotated[str | None, PathKind.MODEL, OnResume.MAY_BE_UNSET] = Field(None, min_length=1)
    """If `model` is an adapter, its base, in place of the one that it names."""
    commits: dict[str, Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]] = {}
    """For a model's hub name, the [commit](runs.md#a-models-revision) to read. A run fills it in as it begins."""
    trust_remote_code: Annotated[bool, OnResume.MAY_CHANGE] = False
    """Run the Python code that comes with the model."""
    chat: ChatConfig = ChatConfig()
    sampling: SamplingConfig = SamplingConfig()
    train: TrainConfig = Field(TrainConfig(), validate_default=True)
    loss: LossConfig = Field(LossConfig(), validate_default=True)
    teacher: TeacherConfig = TeacherConfig()
    curriculum: CurriculumConfig = CurriculumConfig()
    lora: LoraConfig = LoraConfig()
    eval: Annotated[EvalConfig, OnResume.MAY_CHANGE] = EvalConfig()
    checkpoint: Annotated[CheckpointConfig, OnResume.MAY_CHANGE] = CheckpointConfig()
    generators: Annotated[GeneratorsConfig, OnResume.MAY_CHANGE] = GeneratorsConfig()
    learner: Annotated[LearnerConfig, OnResume.MAY_CHANGE] = LearnerConfig()
    precision: Annotated[PrecisionConfig, OnResume.MAY_CHANGE] = PrecisionConfig()
    weights: Annotated[WeightsConfig, OnResume.MAY_CHANGE] = WeightsConfig()
    cluster: Annotated[ClusterConfig, OnResume.MAY_CHANGE] = ClusterConfig()
    recovery: Annotated[RecoveryConfig, OnResume.MAY_CHANGE] = RecoveryConfig()
    monitor: Annotated[MonitorConfig, OnResume.MAY_CHANGE] = MonitorConfig()

    @field_validator("output", mode="before")
    @classmethod
    def _folder_or_uri(cls, value: object) -> Path | str:
        if not isinstance(value, str | Path) or not value:
            raise ValueError("should be a folder or a URI")
        return run_location(value)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            from rlray.config.errors import with_users_keys  # It knows all sections, and so imports this module.

            raise with_users_keys(error) from None

    # Otherwise Pydantic would also call `__init__` from `model_validate`, whose errors `load_config` explains itself.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _objects_as_references(cls, data: object) -> object:
        return with_plain_values(data) if isinstance(data, dict) else data

    @field_validator("init_from")
    @classmethod
    def _of_a_folder_or_uri(cls, value: str | None) -> str | None:
        if value is None:
            return None
        run, _, step = value.rpartition("@")
        run_location(run)
        return f"{run}@{int(step)}"  # Without leading zeros, since a resume compares this text.

    @field_validator("train")
    @classmethod
    def _one_episode_for_a_demonstration(cls, train: TrainConfig, info: ValidationInfo) -> TrainConfig:
        if "env" not in info.data or not is_demonstrations(info.data["env"]):
            return train
        if "group_size" in train.model_fields_set and train.group_size != 1:
            raise ValueError("a demonstration is one episode, so group_size is 1. groups_per_step counts a step's rows")
        return train.model_copy(update={"group_size": 1})

    @field_validator("loss")
    @classmethod
    def _imitation_for_demonstrations(cls, loss: LossConfig, info: ValidationInfo) -> LossConfig:
        if "env" not in info.data:
            return loss
        if not is_demonstrations(info.data["env"]):
            if loss.type == "imitation":
                raise ValueError("`imitation` is the loss of env.type=demonstrations")
            return loss
        allowed = [LossConfig(type=name, aggregation=loss.aggregation) for name in ("imitation", "sft", "auto")]
        if loss not in allowed:
            raise ValueError("demonstrations are trained by their likelihood, so only aggregation can be set")
        return allowed[0]

    @property
    def branch(self) -> tuple[Path | str, int]:
        """The run and the step of `init_from`."""
        run, _, step = str(self.init_from).rpartition("@")
        return run_location(run), int(step)

    @model_validator(mode="after")
    def _has_something_to_learn_from(self) -> Self:
        if self.loss.teacher_kl and not self.teacher.is_set:
            raise ValueError("distillation needs teacher.model or teacher.url")
        if self.teacher.is_set and not self.loss.teacher_kl:
            raise ValueError("teacher has no effect unless loss.type is distill, or loss.teacher_kl is above 0")
        if self.loss.compares_rewards and self.train.group_size < 2:
            raise ValueError("train.group_size should be at least 2, since rewards are compared within a group")
        for name, env in members(self.env).items():
            if env.type == "dataset" and not env.reward and self.loss.advantage != "none":
                key = f"env.mix.{name}" if name else "env"
                raise ValueError(
                    f"{key}: a dataset needs a reward, since the model learns from "
                    "its own replies, not the rows'. To learn the rows' replies, set its type to demonstrations"
                )
        if self.curriculum.type == "difficulty" and not self.has_reward:
            raise ValueError("curriculum.type=difficulty needs rewards, and this run trains without")
        return self

    @model_validator(mode="after")
    def _sets_suit_the_env(self) -> Self:
        eval_sets(self.eval, self.env, self.sampling)  # Raises for a set that does not suit it.
        return self

    @model_validator(mode="after")
    def _loss_suits_the_env(self) -> Self:
        for env in members(self.env).values():
            if isinstance(env, AgentSection) and self.loss.discount is not None:
                raise ValueError("loss.discount needs turns in order, and an agent's calls share one advantage")
            if env.think_again_below is not None and self.loss.advantage == "best":
                raise ValueError("with env.think_again_below, the `best` episode may hold a wrong first try to imitate")
        return self

    @model_validator(mode="after")
    def _schedule_suits_the_mix(self) -> Self:
        for step, weights in self.curriculum.weights.items():
            if self.env.type != "mix":
                raise ValueError("curriculum.weights is a schedule for env.mix, and this env is no mix")
            unknown = weights.keys() - self.env.mix.keys()
            if unknown:
                raise ValueError(f"curriculum.weights.{step} names {min(unknown)}, which is not in env.mix")
            if not any(weights.get(name, 1) for name in self.env.mix):
                raise ValueError(f"curriculum.weights.{step}: every weight is 0, so there is nothing to train on")
        return self

    @property
    def eval_sets(self) -> dict[str, EvalSet]:
        return eval_sets(self.eval, self.env, self.sampling)

    @property
    def imitates(self) -> bool:
        """Whether the run trains on demonstrations, in place of the model's own episodes."""
        return is_demonstrations(self.env)

    @property
    def has_reward(self) -> bool:
        """Whether training episodes are scored."""
        return not self.imitates and not lacks_reward(self.env)

    @property
    def needs_engine(self) -> bool:
        """Whether anything is sampled. If not, readers without an engine or a GPU take the generators' place."""
        return not self.imitates or any(eval_set.is_sampled for eval_set in self.eval_sets.values())

    @property
    def secrets(self) -> list[str]:
        """The environment variables that the run needs on every node, and whose values it records nowhere."""
        names = [*self.cluster.secrets, *variables_in([self.teacher.api_key or ""])]
        for section in [self.env, *(eval_set.env for eval_set in self.eval_sets.values())]:
            for env in members(section).values():
                names += env.secrets
        return list(dict.fromkeys(names))

    def to_dict(self) -> dict[str, Any]:
        """The settings as plain data, without what evaluation inherits or the plan chooses: those follow a change."""
        data = self.model_dump(mode="json")
        for key in left_to_the_plan(self):
            *sections, name = key.split(".")
            del functools.reduce(dict.__getitem__, sections, data)[name]
        data["eval"]["sampling"] = self.eval.sampling.model_dump(exclude_unset=True)
        data["eval"]["sets"] = {
            name: entry.model_dump(mode="json", exclude_unset=True) for name, entry in self.eval.sets.items()
        }
        return data


def value_of(config: Config, key: str) -> Any:
    """Returns the setting or the section with that dotted key."""
    return functools.reduce(getattr, key.split("."), config)


def with_settings(section: AnySection, settings: Mapping[str, Any]) -> AnySection:
    """Returns a copy with these values, by dotted key. They are not validated."""
    for key, value in settings.items():
        name, _, rest = key.partition(".")
        changed = with_settings(getattr(section, name), {rest: value}) if rest else value
        section = section.model_copy(update={name: changed})
    return section


def left_to_the_plan(config: Config) -> list[str]:
    """The PLANNED_KEYS that the user has not set."""
    keys = []
    for key in PLANNED_KEYS:
        section, _, name = key.rpartition(".")
        if name not in value_of(config, section).model_fields_set or value_of(config, key) is None:
            keys.append(key)
    return keys


def check_trainable(config: Config) -> None:
    """Refuses sampling settings that only evaluation can use."""
    if config.imitates:
        return
    sampling = config.sampling
    if sampling.temperature == 0:
        raise UserError("sampling.temperature is 0, so a group's replies would all be the same. Raise it to train.")
    if sampling.top_p < 1 or sampling.top_k:
        raise UserError(
            "sampling.top_p and sampling.top_k cannot be used for training: the learner scores the whole vocabulary, "
            "so its ratios would be biased. Set them under eval.sampling instead."
        )


def check_extras(config: Config) -> None:
    """Refuses a config that needs an extra which is not installed, before time is spent on loading a model."""
    if config.generators.engine == "vllm" or config.teacher.uses_vllm:
        require("vllm")
    if config.lora.quantize:
        require("nf4")
    if config.lora.rank:
        require("lora")
