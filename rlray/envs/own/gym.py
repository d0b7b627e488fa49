"""A text environment with Gymnasium's `reset` and `step`, as a plain Env."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rlray.data.history import History, Message, user
from rlray.data.task import Task
from rlray.envs.base import Outcome
from rlray.envs.macro import with_note, without_thinking
from rlray.envs.own.code import Closable
from rlray.tasks.prompts import conversation


class GymEnv:
    """It needs no `gymnasium` package, and also takes the four values of the older `step`."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._env = make()

    def reset(self, task: Task) -> History:
        takes = inspect.signature(self._env.reset).parameters
        wants_options = "options" in takes or any(each.kind is each.VAR_KEYWORD for each in takes.values())
        options = {"options": task.payload} if task.payload and wants_options else {}
        returned = self._env.reset(seed=task.seed % 2**31, **options)  # Many pass it on to an int32.
        text = _text(returned[0] if isinstance(returned, tuple) else returned)
        return with_note(conversation(task.prompt), text) if task.prompt else History([user(text)])

    def step(self, reply: Message) -> Outcome:
        observation, reward, *ends, info = self._env.step(without_thinking(reply.content))
        if len(ends) not in (1, 2):
            raise TypeError("step should return (observation, reward, terminated, truncated, info)")
        done, cut = bool(ends[0]), any(ends[1:]) and not ends[0]
        messages = [] if done or cut else [user(_text(observation))]
        return Outcome(messages, reward, done, {"observation": observation, "info": info}, truncated=cut)

    def close(self) -> None:
        if isinstance(self._env, Closable):
            self._env.close()


def _text(observation: Any) -> str:
    if isinstance(observation, Mapping):
        return "\n".join(f"{name}: {value}" for name, value in observation.items())
    if not isinstance(observation, str):
        raise TypeError(f"an observation should be text or a dict, not {observation!r:.80}")
    return observation
