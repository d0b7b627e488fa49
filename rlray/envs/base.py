"""The Env protocol, and its simplest implementation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from rlray.data.history import History, Message
from rlray.data.observation import EnvStep
from rlray.data.task import Task
from rlray.tasks.prompts import conversation


@dataclass(frozen=True)
class Outcome:
    """An environment's answer to one reply of the model."""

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
    def per_action(self) -> Sequence[EnvStep]:
        """The observation and reward of each action that ran, whether the reply held one action or several."""
        return self.steps or [EnvStep(self.observation, self.reward)]


class Env(Protocol):
    """The environment of one episode. If either method raises a TaskError, the episode is run again."""

    async def reset(self, task: Task) -> History: ...

    async def step(self, reply: Message) -> Outcome: ...


# Opens the Env of one episode, and closes it afterwards. It may first wait for a session on a server.
EnvFactory = Callable[[Task], AbstractAsyncContextManager[Env]]


class SingleTurnEnv:
    """The Env of a dataset's task: one prompt and one reply. Reward functions score the group afterwards."""

    def __init__(self, system_prompt: str | None) -> None:
        self._system_prompt = system_prompt

    async def reset(self, task: Task) -> History:
        return conversation(task.prompt, self._system_prompt)

    async def step(self, reply: Message) -> Outcome:
        return Outcome(done=True)
