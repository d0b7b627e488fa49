"""The protocols between an episode and what it plays against."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from rlray.data.history import History, Message
from rlray.data.task import Task
from rlray.data.trajectory import EnvStep


@dataclass(frozen=True)
class Outcome:
    messages: Sequence[Message] = ()
    """What the model sees next. Not shown once the episode has ended."""
    reward: float | None = None
    done: bool = False
    observation: dict[str, Any] | None = None
    """The environment's answer as JSON, for reward functions. The model never sees it."""
    truncated: bool = False
    """The episode ends here, cut short by a limit."""
    invalid: bool = False
    """The action was refused, so the reply's further actions are not run."""
    steps: Sequence[EnvStep] = ()
    """Set by rlray if the reply held several actions: the observation and reward of each that ran."""

    @property
    def each_step(self) -> Sequence[EnvStep]:
        return self.steps or [EnvStep(self.observation, self.reward)]


class Env(Protocol):
    """One episode's counterpart. A TaskError from either method has the episode played again."""

    async def reset(self, task: Task) -> History: ...

    async def step(self, reply: Message) -> Outcome: ...


class EnvProvider(Protocol):
    """What a generator holds for a whole run."""

    max_turns: int

    async def start(self) -> None:
        """Fails with a UserError if no episode could work."""

    def open(self, task: Task) -> AbstractAsyncContextManager[Env]:
        """An Env for one episode. It may wait for a free place, under a deadline of its own."""

    def others_are_playing(self) -> None:
        """Some episode of the run is under way, so having to wait for a place is no fault."""

    async def aclose(self) -> None: ...
