"""The `env` sections that run the user's own code."""

from typing import Literal

from pydantic import JsonValue, field_validator

from rlray.config.episode import EnvSection, SteppedSection
from rlray.config.rows import RowSettings
from rlray.config.section import Count, Seconds


class CodeSection(RowSettings, EnvSection):
    """[Your own code](environments.md#your-own-code): an Env class, a Gymnasium-style environment or an agent loop."""

    type: Literal["python", "gym", "agent"]
    """`python`, `gym` or `agent`."""
    code: str
    """`file.py:name` or `module:name`: the class, the function that makes a Gym environment, or the agent."""
    options: dict[str, JsonValue] = {}
    """Keyword arguments for it."""
    max_turns: Count = 32
    """Replies of the model per episode. Those that only call `env.tools` count for an agent alone."""
    block_timeout: Seconds = 120
    """Seconds that the code may run without returning or awaiting."""

    @field_validator("code")
    @classmethod
    def _source_and_name(cls, code: str) -> str:
        source, _, name = code.rpartition(":")
        if not (source and name.isidentifier()):
            raise ValueError("write file.py:name or module:name")
        return code


class PythonConfig(CodeSection, SteppedSection):
    type: Literal["python"]
    """Your own Env class."""


class GymConfig(CodeSection, SteppedSection):
    type: Literal["gym"]
    """A text environment with Gymnasium's `reset` and `step`."""


class AgentConfig(CodeSection):
    type: Literal["agent"]
    """Your own `async def run(task, llm)`."""

    @field_validator("invalid_reward")
    @classmethod
    def _nothing_is_invalid(cls, value: float) -> float:
        if value:
            raise ValueError("an agent judges its own actions, so it has to count this into its reward itself")
        return value

    @field_validator("think_again_below")
    @classmethod
    def _not_for_agents(cls, value: float | None) -> None:
        if value is not None:
            raise ValueError("an agent writes its own turns, so it has to ask for a second try itself")
