"""The `env` section: where tasks come from."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from rlray.config.episode import EnvSection
from rlray.config.openenv import OpenEnvConfig
from rlray.config.own import AgentConfig, GymConfig, PythonConfig
from rlray.config.rows import RowSettings
from rlray.config.section import Name, Section

# The name of a run's only environment, among those of a mix.
UNMIXED = ""
# The keys that give away a section's type.
_TELLING = {"mix": "mix", "url": "openenv", "server": "openenv", "code": "unsaid"}


class DatasetConfig(RowSettings, EnvSection):
    """Prompts from files or the Hugging Face hub, scored by your function."""

    needs_prompt = True

    type: Literal["dataset"] = "dataset"
    """May be left out when `path` is given."""
    skip_unplayable: bool = False
    """Set aside prompts that are too long or that the chat template refuses, in place of refusing the dataset."""

    @model_validator(mode="after")
    def _rows_and_reward(self) -> Self:
        if not self.path:
            raise ValueError("a dataset needs a path")
        if not self.reward:
            raise ValueError("a dataset needs a reward")
        return self


def env_type(env: Any) -> str | None:
    """The kind of an env section, parsed or not."""
    keys = vars(env) if isinstance(env, Section) else env
    if not isinstance(keys, dict):
        return None
    return str(keys.get("type") or next((kind for key, kind in _TELLING.items() if key in keys), "dataset"))


def _by_type(choices: str) -> Discriminator:
    return Discriminator(env_type, custom_error_type="env", custom_error_message=f"Its type should be {choices}")


OneEnv = (
    Annotated[DatasetConfig, Tag("dataset")]
    | Annotated[OpenEnvConfig, Tag("openenv")]
    | Annotated[PythonConfig, Tag("python")]
    | Annotated[GymConfig, Tag("gym")]
    | Annotated[AgentConfig, Tag("agent")]
)


class MixConfig(Section):
    """[Several environments](environments.md#mixes) in one run."""

    type: Literal["mix"] = "mix"
    """May be left out when `mix` is given."""
    mix: dict[Name, Annotated[OneEnv, _by_type("dataset, openenv, python, gym or agent")]] = Field(min_length=1)
    """The environments by name. Each is written like an `env` section."""
    weights: dict[str, Annotated[float, Field(ge=0)]] = {}
    """Each one's weight among the tasks, by name. The default is 1, and at 0 it is only evaluated."""

    @model_validator(mode="after")
    def _weights_fit(self) -> Self:
        if unknown := self.weights.keys() - self.mix.keys():
            raise ValueError(f"weights names {min(unknown)}, and the mix has only {', '.join(self.mix)}")
        if not any(self.weights.get(name, 1) for name in self.mix):
            raise ValueError("every weight is 0, so there is nothing to train on")
        if unused := [name for name, env in self.mix.items() if not (self.weights.get(name, 1) or env.has_held_out)]:
            raise ValueError(f"{unused[0]} has the weight 0 and no held-out tasks. To evaluate its rows, use eval.sets")
        return self


EnvConfig = Annotated[
    OneEnv | Annotated[MixConfig, Tag("mix")], _by_type("dataset, openenv, python, gym, agent or mix")
]
ENV_SECTIONS: dict[str, type[Section]] = {
    "dataset": DatasetConfig,
    "openenv": OpenEnvConfig,
    "python": PythonConfig,
    "gym": GymConfig,
    "agent": AgentConfig,
    "mix": MixConfig,
}


def members(env: EnvConfig) -> dict[str, OneEnv]:
    """The environments of a section, by name."""
    return env.mix if isinstance(env, MixConfig) else {UNMIXED: env}


def with_members(env: EnvConfig, changed: dict[str, OneEnv]) -> EnvConfig:
    """The section with other environments under some of its names."""
    if isinstance(env, MixConfig):
        return env.model_copy(update={"mix": env.mix | changed})
    return changed.get(UNMIXED, env)
