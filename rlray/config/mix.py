"""The `env` section as a whole: one environment of any type, or a mix of them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from rlray.config.env import (
    AgentConfig,
    CommandConfig,
    DatasetConfig,
    DemonstrationsConfig,
    GymConfig,
    OpenEnvConfig,
    PythonConfig,
)
from rlray.config.section import Name, OnResume, Section

UNMIXED = ""
"""The name that a run's only environment has, where the environments of a mix have theirs."""

_TYPE_IMPLIED_BY_KEY = {"mix": "mix", "url": "openenv", "server": "openenv", "command": "command", "code": "unsaid"}
"""The type of a section without `type`. `code` fits three types, so it implies an invalid one and the user is asked."""
_Weight = Annotated[float, Field(ge=0)]


def _env_type(env: Any) -> str | None:
    """The type of an `env` section, parsed or not: the one that it states, or the one that its keys imply."""
    keys = vars(env) if isinstance(env, Section) else env
    if not isinstance(keys, dict):
        return None
    if keys.get("type"):
        return str(keys["type"])
    for key, implied_type in _TYPE_IMPLIED_BY_KEY.items():
        if key in keys:
            return implied_type
    return "dataset"


def _by_type(choices: str) -> Discriminator:
    return Discriminator(_env_type, custom_error_type="env", custom_error_message=f"Its type should be {choices}")


OneEnv = (
    Annotated[DatasetConfig, Tag("dataset")]
    | Annotated[DemonstrationsConfig, Tag("demonstrations")]
    | Annotated[OpenEnvConfig, Tag("openenv")]
    | Annotated[PythonConfig, Tag("python")]
    | Annotated[GymConfig, Tag("gym")]
    | Annotated[AgentConfig, Tag("agent")]
    | Annotated[CommandConfig, Tag("command")]
)


class MixConfig(Section):
    """[Several environments](environments.md#mixes) in one run."""

    type: Annotated[Literal["mix"], OnResume.FIXED_EVEN_IF_NEW] = "mix"
    """May be left out when `mix` is given."""
    mix: dict[Name, Annotated[OneEnv, _by_type("dataset, openenv, python, gym, agent, command or demonstrations")]] = (
        Field(min_length=1)
    )
    """The environments by name. Each is written like an `env` section."""
    weights: Annotated[dict[str, _Weight], OnResume.RECORDED] = {}
    """Each environment's weight among the tasks, by name. The default is 1, and at 0 it is only evaluated."""

    @model_validator(mode="after")
    def _weights_fit(self) -> Self:
        unknown = self.weights.keys() - self.mix.keys()
        if unknown:
            raise ValueError(f"weights names {min(unknown)}, and the mix has only {', '.join(self.mix)}")
        if len({env.type == "demonstrations" for env in self.mix.values()}) > 1:
            raise ValueError("demonstrations have a loss of their own, so they can be mixed only with each other")
        if not any(self.weights.get(name, 1) for name in self.mix):
            raise ValueError("every weight is 0, so there is nothing to train on")
        for name, env in self.mix.items():
            if self.weights.get(name, 1) == 0 and not env.has_held_out:
                raise ValueError(f"{name} has the weight 0 and no held-out tasks. To evaluate its rows, use eval.sets")
        return self


EnvConfig = Annotated[
    OneEnv | Annotated[MixConfig, Tag("mix")],
    _by_type("dataset, openenv, python, gym, agent, command, demonstrations or mix"),
]
ENV_SECTIONS: dict[str, type[Section]] = {
    "dataset": DatasetConfig,
    "demonstrations": DemonstrationsConfig,
    "openenv": OpenEnvConfig,
    "python": PythonConfig,
    "gym": GymConfig,
    "agent": AgentConfig,
    "command": CommandConfig,
    "mix": MixConfig,
}


def members(env: EnvConfig) -> dict[str, OneEnv]:
    """The environments of an `env` section by name: those of a mix, or the only one under UNMIXED."""
    return env.mix if isinstance(env, MixConfig) else {UNMIXED: env}


def is_demonstrations(env: EnvConfig) -> bool:
    return any(member.type == "demonstrations" for member in members(env).values())


def lacks_reward(env: EnvConfig) -> bool:
    """Whether some of its tasks are rows that nothing would score."""
    return any(isinstance(member, DatasetConfig) and not member.reward for member in members(env).values())


def with_members(env: EnvConfig, changed: dict[str, OneEnv]) -> EnvConfig:
    """Returns the `env` section with the environments in `changed` replaced, by their names in `members`."""
    if isinstance(env, MixConfig):
        return env.model_copy(update={"mix": env.mix | changed})
    return changed.get(UNMIXED, env)
