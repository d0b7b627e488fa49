"""Loads `env.code`, and runs the user's Env class or Gymnasium-style environment with a new instance per episode."""

import asyncio
import contextlib
import copy
import inspect
import json
import logging
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, SupportsFloat

import numpy as np

from rlray.config import CodeSection, GymConfig, PythonConfig
from rlray.config.variables import with_variables
from rlray.data.history import History, Message
from rlray.data.task import Task
from rlray.envs.base import Env, Outcome
from rlray.envs.gym import Closable, GymEnv
from rlray.envs.macro import MacroEnv
from rlray.envs.threads import EpisodeThread, run_on_shared_loop
from rlray.errors import TaskError, UserError
from rlray.user_code import find_callable

logger = logging.getLogger(__name__)

# Calls a function of the user's with the given arguments, off the generator's event loop.
CallUserCode = Callable[..., Awaitable[Any]]


def code_name(config: CodeSection) -> str:
    """Returns `env.code` without its folder or its object's reference, for messages."""
    return re.split("/|>:", config.code)[-1]


def load_code(config: CodeSection, *parameters: str) -> partial[Any]:
    """Imports `env.code` and binds `env.options`. It must also take one positional argument for each parameter."""
    target = find_callable("env.code", config.code)
    try:
        inspect.signature(target).bind(*parameters, **config.options)
    except TypeError as error:
        keywords = [f"{name}=..." for name in config.options]
        call = ", ".join([*parameters, *keywords])
        raise UserError(f"env.code: {config.code} cannot be called with ({call}): {error}") from None
    return partial(target, **with_variables("env.options", config.options))


def finite_or_none(value: Any, description: str) -> float | None:
    """Converts a reward from the user's code to a float. Anything but None or a finite number fails the task."""
    if value is None:
        return None
    with contextlib.suppress(OverflowError):  # An int may be too large for a float.
        if isinstance(value, SupportsFloat) and math.isfinite(value):
            return float(value)
    raise TaskError(f"{description} should be a finite number or None, not {value!r:.80}")


class PythonEnvFactory:
    """The EnvFactory for `python` and `gym` environments. Its constructor imports the user's code and checks it."""

    def __init__(self, config: PythonConfig | GymConfig) -> None:
        self._config = config
        self._name = code_name(config)
        self._make_instance = load_code(config)
        if config.type == "gym":
            self._make_instance = partial(GymEnv, self._make_instance)
            self._is_async = False
        else:
            self._is_async = _has_async_methods(self._make_instance.func, self._name)

    @contextlib.asynccontextmanager
    async def __call__(self, task: Task) -> AsyncIterator[Env]:
        timeout = self._config.block_timeout
        with contextlib.ExitStack() as stack:
            call: CallUserCode
            if self._is_async:
                call = partial(run_on_shared_loop, self._name, timeout)
            else:
                call = stack.enter_context(contextlib.closing(EpisodeThread(self._name, timeout))).run
            instance = await call(self._make_instance)
            try:
                env = _CheckedEnv(instance, call, self._config.system_prompt)
                yield MacroEnv(env, self._config) if self._config.max_actions > 1 else env
            finally:
                await self._close(instance, call)

    async def _close(self, instance: Any, call: CallUserCode) -> None:
        """Calls the instance's `close`, if it has one. A failure is only logged: it must not hide the episode's own."""
        if not isinstance(instance, Closable):
            return
        try:
            async with asyncio.timeout(self._config.block_timeout):
                await call(instance.close)
        except (TaskError, TimeoutError) as error:
            logger.warning("An episode was not closed: %s", str(error) or "close took more than env.block_timeout")


def _has_async_methods(env_class: Any, name: str) -> bool:
    """Tells whether the user's Env class is async. Raises a UserError if it lacks a method, or mixes the two kinds."""
    methods = dict(inspect.getmembers(env_class, callable)) if inspect.isclass(env_class) else {}
    for required in ("reset", "step"):
        stub = vars(Env)[required]  # A subclass of Env inherits it.
        if methods.get(required) in (None, stub):
            raise UserError(f"env.code: {name} should be a class with a {required} method")
    async_reset = inspect.iscoroutinefunction(methods["reset"])
    async_step = inspect.iscoroutinefunction(methods["step"])
    async_close = inspect.iscoroutinefunction(methods.get("close"))
    if async_reset != async_step or (async_close and not async_step):
        raise UserError(f"env.code: the methods of {name} should be all async or all plain")
    return async_step


class _CheckedEnv:
    """Calls the user's Env off the generator's event loop, and checks what it returns."""

    def __init__(self, instance: Any, call: CallUserCode, system_prompt: str | None) -> None:
        self._instance = instance
        self._call = call
        self._system_prompt = system_prompt

    async def reset(self, task: Task) -> History:
        own_task = copy.deepcopy(task)  # The group's other episodes share the original.
        history = await self._call(self._instance.reset, own_task)
        if not isinstance(history, History) or len(history) == 0 or not _are_messages(list(history)):
            raise TaskError(f"reset should return a History of at least one Message, not {history!r:.80}")
        return history.with_system(self._system_prompt)

    async def step(self, reply: Message) -> Outcome:
        outcome = await self._call(self._instance.step, reply)
        if not isinstance(outcome, Outcome) or not _are_messages(outcome.messages):
            raise TaskError(f"step should return an Outcome with a list of Messages, not {outcome!r:.160}")
        return replace(
            outcome,
            reward=finite_or_none(outcome.reward, "a step's reward"),
            done=bool(outcome.done),
            observation=_json_copy(outcome.observation),
        )


def _json_copy(observation: Any) -> Any:
    """Copies an observation, since an environment may change the same dict later. NumPy values become plain ones."""

    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)

    try:
        return json.loads(json.dumps(observation, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise TaskError(f"an observation should be JSON: {error}") from None


def _are_messages(items: Any) -> bool:
    if not isinstance(items, list | tuple):
        return False
    return all(isinstance(item, Message) and isinstance(item.content, str) for item in items)
