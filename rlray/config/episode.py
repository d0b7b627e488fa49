"""The keys that kinds of `env` share."""

from typing import Literal

from pydantic import model_validator

from rlray.config.rewards import RewardSettings
from rlray.config.section import Count, Seconds, Section
from rlray.config.tools import ToolSettings


class EnvSection(ToolSettings, RewardSettings):
    """Tools, rewards and limits. Each environment of a mix has its own."""

    system_prompt: str | None = None
    """A system message for every conversation that has none."""
    max_episode_tokens: Count | None = None
    """Tokens that the model may write in one episode, over all its replies."""
    invalid_reward: float = 0
    """Added for a reply with an invalid action, so that it does not beat an honest loss. Not for agents."""
    think_again_below: float | None = None
    """A training episode with less reward than this gets a second try, which alone is scored. Not for agents."""
    think_again_prompt: str = "That is not right yet. Think again, then give your answer."
    """The message before the second try."""
    episode_timeout: Seconds = 1800
    """Seconds that one episode may take. Waiting for a place on the server does not count."""
    attempts: Count = 3
    """Tries of a failing episode or reward call before its task is set aside."""


class ObservationReward(Section):
    """One entry of `observation_rewards`."""

    weight: float = 1
    """Its factor in the episode's reward. At 0 it is only logged."""
    over: Literal["sum", "last", "max"] = "sum"
    """How the values of an episode's steps become one."""

    @model_validator(mode="before")
    @classmethod
    def _from_number_or_mapping(cls, entry: object) -> object:
        if isinstance(entry, dict) and (unknown := [key for key in entry if key not in cls.model_fields]):
            raise ValueError(f"it has the keys weight and over, not {unknown[0]}. Write a nested field as a.b")
        return entry if isinstance(entry, dict | cls) else {"weight": entry}


class SteppedSection(EnvSection):
    """An environment that answers actions with observations."""

    max_actions: Count = 1
    """Actions that one reply may hold. They run in order, until the end or an invalid one."""
    macro_observations: Literal["last", "all"] = "last"
    """What the model sees after a reply with several actions."""
    observation_rewards: dict[str, ObservationReward] = {}
    """Observation fields to add to the reward, each with its weight or `{weight, over}`. At 0 it is only logged."""
