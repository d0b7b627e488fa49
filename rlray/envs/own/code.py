"""What the three kinds of user code share: how it is loaded, and where it runs."""

import abc
import asyncio
import inspect
import math
from functools import partial
from typing import Any, Protocol, SupportsFloat, runtime_checkable

from rlray.config import CodeSection
from rlray.envs.own.threads import run_async
from rlray.errors import TaskError, UserError
from rlray.user_code import find_callable


@runtime_checkable
class Closable(Protocol):
    def close(self) -> Any: ...


def load(config: CodeSection, *parameters: str) -> partial[Any]:
    """`env.code` with its options bound. It will be called with an argument for each of `parameters`."""
    target = find_callable("env.code", config.code)
    try:
        inspect.signature(target).bind(*parameters, **config.options)
    except TypeError as error:
        call = ", ".join([*parameters, *(f"{name}=..." for name in config.options)])
        raise UserError(f"env.code: {config.code} cannot be called with ({call}): {error}") from None
    return partial(target, **config.options)


def finite(value: Any, what: str) -> float | None:
    if value is None:
        return None
    if not isinstance(value, SupportsFloat) or not math.isfinite(value):
        raise TaskError(f"{what} should be a finite number or None, not {value!r:.80}")
    return float(value)


class OwnCode(abc.ABC):
    def __init__(self, config: CodeSection) -> None:
        self._config, self._what = config, config.code.rpartition("/")[2]
        self._run_async = partial(run_async, self._what, config.block_timeout)

    @abc.abstractmethod
    def _load(self) -> partial[Any]:
        """Imports the code and checks its form."""

    async def start(self) -> None:
        self._target = await asyncio.to_thread(self._load)
