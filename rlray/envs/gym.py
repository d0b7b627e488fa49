"""Adapts a text environment with Gymnasium's `reset` and `step` to an Env with plain methods."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from rlray.data.history import History, Message, user
from rlray.data.task import Task
from rlray.data.thinking import after_thinking
from rlray.envs.base import Outcome
from rlray.envs.macro import with_note
from rlray.tasks.prompts import conversation


@runtime_checkable
class Closable(Protocol):
    """A user's environment that has the optional `close` method."""

    def close(self) -> Any: ...


class GymEnv:
    """Wraps the environment that `make` returns. It does not need the `gymnasium` package.

    `step` may return Gymnasium's five values, or the four of the older Gym.

    `reset` gets a row's columns as `options`, if it takes them. Reward functions and `env.observation_rewards` see each
    step as a dict of its `observation` and its `info`.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        self._env = make()

    def reset(self, task: Task) -> History:
        arguments: dict[str, Any] = {"seed": task.seed % 2**31}  # Many environments store the seed in an int32.
        if task.payload and _takes_options(self._env.reset):
            arguments["options"] = task.payload
        returned = self._env.reset(**arguments)
        observation = returned[0] if isinstance(returned, tuple) else returned
        text = _observation_text(observation)
        if task.prompt:
            return with_note(conversation(task.prompt), text)
        return History([user(text)])

    def step(self, reply: Message) -> Outcome:
        observation, reward, *flags, info = self._env.step(after_thinking(reply.content).strip())
        if len(flags) not in (1, 2):
            raise TypeError("step should return (observation, reward, terminated, truncated, info)")
        done = bool(flags[0])
        truncated = len(flags) == 2 and bool(flags[1]) and not done
        messages = [] if done or truncated else [user(_observation_text(observation))]
        return Outcome(messages, reward, done, {"observation": observation, "info": info}, truncated=truncated)

    def close(self) -> None:
        if isinstance(self._env, Closable):
            self._env.close()


def _takes_options(reset: Callable[..., Any]) -> bool:
    parameters = inspect.signature(reset).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return "options" in parameters or takes_any_keyword


def _observation_text(observation: Any) -> str:
    if isinstance(observation, Mapping):
        return "\n".join(f"{name}: {value}" for name, value in observation.items() if value is not None)
    if not isinstance(observation, str):
        raise TypeError(f"an observation should be text or a dict, not {observation!r:.80}")
    return observation
