"""The Env protocol, and its simplest implementation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

from rlray.config import DatasetConfig, OneEnv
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
    """The environment of one episode. If either method raises a TaskError, the episode is run again.

    Take all chance from `random.Random(task.seed)`, since other episodes share the global generator. A reply's
    `content` includes its thinking, unless `env.max_actions` has split the reply into lines.
    """

    async def reset(self, task: Task) -> History: ...

    async def step(self, reply: Message) -> Outcome: ...


# Opens the Env of one episode, and closes it afterwards. It may first wait for a session on a server.
EnvFactory = Callable[[Task], AbstractAsyncContextManager[Env]]


class SingleTurnEnv:
    """The Env of a dataset's task: one prompt and one reply. Reward functions score the group afterwards."""

    def __init__(self, config: DatasetConfig, run_tools: Sequence[dict[str, Any]] = ()) -> None:
        self._config = config
        self._run_tools = run_tools

    def open(self, task: Task) -> AbstractAsyncContextManager[Env]:
        """An `EnvFactory`. This Env has no state, so all episodes share it."""
        return nullcontext(self)

    async def reset(self, task: Task) -> History:
        return row_prompt(task, self._config, self._run_tools)

    async def step(self, reply: Message) -> Outcome:
        return Outcome(done=True)


def with_special_tokens_settled(env: OneEnv, template: str) -> OneEnv:
    """Without a template, a row is the entire prompt. The first release read special tokens in any row."""
    if not isinstance(env, DatasetConfig) or env.special_tokens is not None:
        return env
    return env.model_copy(update={"special_tokens": template == "plain" or env.row_rules == 1})


def row_prompt(task: Task, config: DatasetConfig, run_tools: Sequence[dict[str, Any]]) -> History:
    """Returns a row's conversation and its own tools. One of `env.tools` takes the place of a row's of that name."""
    history = conversation(task.prompt, config.system_prompt)
    if config.special_tokens:
        history = History(replace(message, special_tokens=True) for message in history)
    if task.tools:
        taken = {tool["function"]["name"] for tool in run_tools}
        history.tools = [tool for tool in task.tools if tool["function"]["name"] not in taken]
    return history
