"""The keys of `env` that say how episodes are scored."""

from typing import Annotated, Self

from pydantic import Field, JsonValue, TypeAdapter, field_validator, model_validator

from rlray.config.section import Count, OnResume, PathKind, Seconds, Section, as_list, refuse_unknown_keys

# The names of the parts of a reward that come from no reward function.
ENV_PART = "env"
OVERLONG_PART = "overlong"


class RewardFunction(Section):
    """One item of `reward`."""

    function: Annotated[str, PathKind.CODE]
    """A [built-in reward](data.md#built-in-rewards), `file.py:function` or `module:function`."""
    weight: float = 1
    """Its factor in the episode's reward. At 0 it is only logged."""
    name: str | None = Field(None, pattern=r"^[^/]+$")
    """What it is logged as. By default the function's own name."""
    options: Annotated[dict[str, JsonValue], OnResume.RECORDED] = {}
    """Keyword arguments for a function's calls or a class. A value may take a [secret](clusters.md#secrets)."""

    @model_validator(mode="before")
    @classmethod
    def _from_text_or_mapping(cls, item: object) -> object:
        if isinstance(item, str):
            return {"function": item}
        if isinstance(item, dict):
            refuse_unknown_keys(cls, item, "a reward")
        return item

    @property
    def label(self) -> str:
        """The name that the function is logged as."""
        return self.name or self.function.rpartition(":")[2]


class RewardSettings(Section):
    """The reward functions of an environment, and how they are run."""

    reward: Annotated[str | list[RewardFunction] | None, PathKind.CODE] = None
    """`gsm8k`, `math`, `ifeval`, `code`, `file.py:function` or `module:function`; or a [list](data.md#rewards)."""
    reward_timeout: Annotated[Seconds, OnResume.MAY_CHANGE] = 60
    """Seconds that one call of a reward function may take."""
    reward_workers: Annotated[Count, OnResume.MAY_CHANGE] = 2
    """Processes per generator for synchronous reward functions. Async functions share one more process."""
    reward_concurrency: Annotated[Count, OnResume.MAY_CHANGE] = 16
    """Calls of async reward functions that a generator runs at once. A call scores one group."""
    reward_backoff: Annotated[float, OnResume.MAY_CHANGE] = Field(1, ge=0)
    """Seconds before a failed reward call is tried again. The pause doubles with each failure."""
    max_unscored: Annotated[float, OnResume.MAY_CHANGE] = Field(0.5, ge=0, le=1)
    """The run stops when clearly more than this share of recent episodes got None for a reward."""
    overlong_tokens: Annotated[tuple[int, int] | None, OnResume.RECORDED] = None
    """`[start, end]`: the reply lengths between which a penalty grows from 0 to `overlong_penalty`."""
    overlong_penalty: float = Field(1, ge=0)
    """What a reply loses at the end of `overlong_tokens`."""

    @field_validator("reward", mode="before")
    @classmethod
    def _parse_reward_list(cls, value: object) -> object:
        """Parses a list apart from the union, whose errors would repeat for each of its types."""
        if value is None or isinstance(value, str):
            return value
        return TypeAdapter(list[RewardFunction]).validate_python(as_list(value))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        labels = [ENV_PART, OVERLONG_PART, *(function.label for function in self.reward_functions)]
        for label in labels:
            if labels.count(label) > 1:
                raise ValueError(f"two parts of the reward would be logged as {label!r}; give the function a `name`")
        if self.overlong_tokens and not 0 <= self.overlong_tokens[0] < self.overlong_tokens[1]:
            raise ValueError("overlong_tokens should be [start, end], with 0 <= start < end")
        return self

    @property
    def reward_functions(self) -> list[RewardFunction]:
        """`reward` as a list, however it was written."""
        if isinstance(self.reward, str):
            return [RewardFunction(function=self.reward)]
        return self.reward or []
