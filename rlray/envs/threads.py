"""Runs the user's code beside the generator's event loop, so that code which blocks cannot stall the heartbeats.

Async code shares one event loop, as in any asyncio program. Plain code has a thread for each episode.

Code that crashes the interpreter, or holds the GIL for `recovery.heartbeat_timeout`, still costs the generator.
"""

import asyncio
import contextlib
import ctypes
import inspect
import logging
import math
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from rlray.errors import TaskError

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Seconds between the watchdog's checks of the shared loop.
POLL_SECONDS = 0.2
# Seconds for which the shared loop may be blocked before a warning.
WARN_SECONDS = 5.0
# Seconds that an interruption has to take effect.
GRACE_SECONDS = 2.0

# Frames from these paths are left out of the tracebacks that the user sees.
_PACKAGE = Path(__file__).parents[1]
_INTERNAL_PATHS = (
    f"{_PACKAGE}/envs/",
    f"{_PACKAGE}/generator/",
    str(Path(asyncio.__file__).parent),
    threading.__file__,
)


class Interrupted(BaseException):
    """Raised inside code that has run for too long. It passes through `except Exception`."""

    def __str__(self) -> str:
        return "it neither returned nor awaited within env.block_timeout"


class StuckError(Exception):
    """The shared loop is blocked by a call that cannot be interrupted. Only a new generator helps."""


@contextlib.contextmanager
def _errors_as_task_errors(name: str) -> Iterator[None]:
    """Turns whatever the user's code `name` raises into a TaskError that shows the user's own lines."""
    try:
        yield
    except (TaskError, asyncio.CancelledError, GeneratorExit):
        raise
    except BaseException as error:  # noqa: BLE001 - The user's code may raise anything, and may call sys.exit.
        report = traceback.TracebackException.from_exception(error)
        report.stack = _user_frames(report.stack)
        text = "".join(report.format()).rstrip()
        raise TaskError(f"{name} failed:\n{text}") from None


def _user_frames(frames: Iterable[traceback.FrameSummary]) -> traceback.StackSummary:
    kept = [frame for frame in frames if not frame.filename.startswith(_INTERNAL_PATHS)]
    return traceback.StackSummary.from_list(kept)


def _current_stack(thread: threading.Thread) -> str:
    """Returns the user's lines that `thread` is executing now."""
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None:
        return ""
    return "".join(_user_frames(traceback.extract_stack(frame)).format()).rstrip()


def _interrupt(thread: threading.Thread) -> None:
    """Raises Interrupted in `thread`. That takes effect at its next line of Python, so not within a system call."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Interrupted))


class EpisodeThread:
    """A thread that makes one episode's plain calls, in order. If a call never returns, the thread is abandoned."""

    def __init__(self, name: str, timeout: float) -> None:
        self._name = name
        self._timeout = timeout
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="episode", daemon=True)
        self._thread.start()

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        result: Future[T] = Future()
        self._calls.put((partial(function, *arguments), result))
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.wrap_future(result)
        except TimeoutError:
            stack = _current_stack(self._thread)
            raise TaskError(f"{self._name} took more than {self._timeout:g} s (env.block_timeout):\n{stack}") from None
        finally:
            if result.running():
                _interrupt(self._thread)

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        with contextlib.suppress(Interrupted):  # An interruption may arrive just after its call has ended.
            for function, result in iter(self._calls.get, None):
                if not result.set_running_or_notify_cancel():
                    continue
                try:
                    with _errors_as_task_errors(self._name):
                        result.set_result(function())
                except TaskError as error:
                    result.set_exception(error)


async def run_on_shared_loop(name: str, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the user's `function` on the shared loop, and awaits its result if that is awaitable.

    `timeout` is how long it may run without awaiting. `name` stands for the code in errors.
    """

    async def call() -> Any:
        with _errors_as_task_errors(name):
            returned = function(*arguments)
            return await returned if inspect.isawaitable(returned) else returned

    shared = _shared_loop()
    result = asyncio.run_coroutine_threadsafe(call(), shared.loop)
    shared.timeouts[result] = timeout
    waiter = asyncio.wrap_future(result)
    try:
        await asyncio.wait([waiter])  # Unlike a plain await, this tells our own cancellation from the call's.
        if waiter.cancelled():
            raise TaskError(f"{name} failed: it raised CancelledError")
        return waiter.result()
    finally:
        waiter.cancel()
        del shared.timeouts[result]


class _SharedLoop:
    """The event loop for the user's async code, with a watchdog thread that interrupts code which blocks it.

    A process has one, because the user's modules may keep locks and clients that are bound to a loop.
    """

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.timeouts: dict[Future[Any], float] = {}
        """The timeout of each call in progress."""
        self._warned = False
        self._thread = threading.Thread(target=self._serve, name="user code", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, name="user code watchdog", daemon=True).start()

    def _serve(self) -> None:
        while True:
            with contextlib.suppress(Interrupted, SystemExit):  # From a callback, or a task of the user's own.
                self.loop.run_forever()

    def _watch(self) -> None:
        while self._wait_until_responsive():
            time.sleep(POLL_SECONDS)
        _shared_loop.cache_clear()
        error = StuckError(f"{self._blocked_message()}\nIt is past env.block_timeout, and cannot be interrupted.")
        for result in self.timeouts.copy():
            with contextlib.suppress(InvalidStateError):
                result.set_exception(error)

    def _wait_until_responsive(self) -> bool:
        """Waits until the loop runs a callback, and interrupts a task that blocks it for too long.

        Returns False if the interruption has no effect.
        """
        answered = threading.Event()
        self.loop.call_soon_threadsafe(answered.set)
        asked_at = time.monotonic()
        blocker = None
        blocked_since = asked_at
        interrupted_at = None
        while not answered.wait(POLL_SECONDS):
            now = time.monotonic()
            task = asyncio.current_task(self.loop)
            if task is not blocker:  # Many short blocks make the loop slow, but none of them has hung.
                blocker = task
                blocked_since = now
                interrupted_at = None
            if task and now - asked_at > WARN_SECONDS and not self._warned:
                self._warned = True
                logger.warning("%s", self._blocked_message())
            if interrupted_at is None:
                timeout = max(self.timeouts.copy().values(), default=math.inf)
                if now - blocked_since > timeout:
                    _interrupt(self._thread)
                    interrupted_at = now
            elif now - interrupted_at > GRACE_SECONDS:
                return False
        return True

    def _blocked_message(self) -> str:
        return (
            "env.code keeps its other episodes waiting. Move blocking calls into asyncio.to_thread. "
            f"It is at:\n{_current_stack(self._thread)}"
        )


_shared_loop = cache(_SharedLoop)
