"""The user's own Env class, and Gymnasium-style environments."""

import asyncio
import contextlib
import copy
import inspect
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rlray.config import GymConfig, PythonConfig
from rlray.data.history import History, Message
from rlray.data.task import Task
from rlray.envs.base import Env, Outcome
from rlray.envs.macro import MacroEnv
from rlray.envs.own.code import Closable, OwnCode, finite, load
from rlray.envs.own.gym import GymEnv
from rlray.envs.own.threads import EpisodeThread
from rlray.errors import TaskError, UserError

logger = logging.getLogger(__name__)
Run = Callable[..., Awaitable[Any]]


class _Checked:
    """Calls the user's Env where its code runs, and checks what comes back."""

    def __init__(self, env: Any, run: Run, system_prompt: str | None) -> None:
        self._env, self._run, self._system_prompt = env, run, system_prompt

    async def reset(self, task: Task) -> History:
        history = await self._run(self._env.reset, copy.deepcopy(task))  # The group's other plays have it too.
        if not (isinstance(history, History) and _are_messages(list(history)) and len(history)):
            raise TaskError(f"reset should return a History of at least one Message, not {history!r:.80}")
        return history.with_system(self._system_prompt)

    async def step(self, reply: Message) -> Outcome:
        outcome = await self._run(self._env.step, reply)
        if not (isinstance(outcome, Outcome) and _are_messages(outcome.messages)):
            raise TaskError(f"step should return an Outcome with a list of Messages, not {outcome!r:.160}")
        reward, observation = finite(outcome.reward, "a step's reward"), _as_json(outcome.observation)
        return replace(outcome, reward=reward, done=bool(outcome.done), observation=observation)


def _as_json(observation: Any) -> Any:
    """A copy, since an environment may change the same dict at its next step. NumPy's values become plain ones."""

    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)

    try:
        return json.loads(json.dumps(observation, default=plain))
    except (TypeError, ValueError) as error:
        raise TaskError(f"an observation should be JSON: {error}") from None


def _are_messages(items: Any) -> bool:
    return isinstance(items, list | tuple) and all(isinstance(m, Message) and isinstance(m.content, str) for m in items)


class PythonProvider(OwnCode):
    """Each episode gets a new instance."""

    def __init__(self, config: PythonConfig | GymConfig) -> None:
        super().__init__(config)
        self._stepping, self.max_turns = config, config.max_turns

    def _load(self) -> partial[Any]:
        make = load(self._config)
        methods = dict(inspect.getmembers(make.func, callable)) if inspect.isclass(make.func) else {}
        if missing := [name for name in ("reset", "step") if methods.get(name) in (None, vars(Env)[name])]:
            raise UserError(f"env.code: {self._what} should be a class with a {missing[0]} method")
        kinds = {inspect.iscoroutinefunction(methods[name]) for name in ("reset", "step")}
        if len(kinds) > 1 or (inspect.iscoroutinefunction(methods.get("close")) and False in kinds):
            raise UserError(f"env.code: the methods of {self._what} should be all async or all plain")
        self._is_async = kinds.pop()
        return make

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Env]:
        async with (self._async_instance if self._is_async else self._plain_instance)() as (env, run):
            checked = _Checked(env, run, self._config.system_prompt)
            yield MacroEnv(checked, self._stepping) if self._stepping.max_actions > 1 else checked

    def others_are_playing(self) -> None:
        """There is a place for every episode."""

    async def aclose(self) -> None:
        """Each instance closes with its episode."""

    @contextlib.asynccontextmanager
    async def _async_instance(self) -> AsyncIterator[tuple[Any, Run]]:
        env = await self._run_async(_call, self._target)
        try:
            yield env, self._run_async
        finally:
            await self._close(env, partial(self._run_async, _call))

    @contextlib.asynccontextmanager
    async def _plain_instance(self) -> AsyncIterator[tuple[Any, Run]]:
        with contextlib.closing(EpisodeThread(self._what, self._config.block_timeout)) as thread:
            env = await thread.run(self._target)
            try:
                yield env, thread.run
            finally:
                await self._close(env, thread.run)

    async def _close(self, env: Any, run: Run) -> None:
        """A failure here must not hide the episode's own result."""
        try:
            async with asyncio.timeout(self._config.block_timeout):
                if isinstance(env, Closable):
                    await run(env.close)
        except (TaskError, TimeoutError) as error:
            logger.warning("An episode was not closed: %s", str(error) or "close took more than env.block_timeout")


class GymProvider(PythonProvider):
    def _load(self) -> partial[Any]:
        self._is_async = False
        return partial(GymEnv, load(self._config))


async def _call(function: Callable[[], Any]) -> Any:
    returned = function()
    return await returned if inspect.isawaitable(returned) else returned
