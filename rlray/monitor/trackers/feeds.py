"""Keeps the trackers up to date. Each has a worker process, which copies from `metrics.jsonl`.

That file is right after any crash or rollback, so a tracker that starts late or starts again misses nothing.
"""

import asyncio
import contextlib
import logging
import threading
import time
from types import TracebackType
from typing import Any, Self

from rlray.config import Config
from rlray.extras import require
from rlray.monitor.trackers import TENSORBOARD_FOLDER, WANDB_JOURNAL, Row
from rlray.redaction import keep_secret, public_settings, redact
from rlray.store.run_folder import RunFolder
from rlray.workers import Worker, WorkerLostError

logger = logging.getLogger(__name__)
# How long a worker may take over one request.
ANSWER_SECONDS = 120.0
# The pause before a tracker that failed is started again.
RETRY_SECONDS = 300.0
# How long the end of a run waits for the trackers' last copy, and then for a worker that was killed to be gone.
CLOSE_SECONDS = 25.0
KILL_SECONDS = 5.0
# A long metrics file is slow to read, so the pause after a copy is a multiple of the time that it took.
PAUSE_FACTOR = 20
MAX_PAUSE_SECONDS = 60.0
WORKER_MODULE = "rlray.monitor.trackers.worker"
# Each is the name of a key in `monitor`, of an extra and of a package.
_TRACKERS = ("tensorboard", "wandb")


def check_trackers(config: Config) -> list[str]:
    """Returns the names of the trackers that are switched on. Raises UserError if one's package is missing."""
    enabled = [name for name, value in config.monitor if name in _TRACKERS and value]
    for name in enabled:
        require(name)
    return enabled


class Trackers:
    """The run's trackers, as a context manager. Enter it inside `folder.driving`."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._folder = folder
        self._feeds = [_Feed(name, config, folder) for name in check_trackers(config)]

    def __enter__(self) -> Self:
        self._remove_leftovers()
        for feed in self._feeds:
            feed.start()
        return self

    def show(self, row: Row) -> None:
        """Tells the trackers that `row` has been added to `metrics.jsonl`. It never waits."""
        for feed in self._feeds:
            feed.request_copy()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        with contextlib.ExitStack() as stack:  # Ctrl-C cuts the wait short, and still leaves no process.
            for feed in self._feeds:
                stack.callback(feed.kill)
                feed.request_finish(failed=kind is not None)
            for feed in self._feeds:
                feed.wait_until(deadline)

    def _remove_leftovers(self) -> None:
        """Clears the trackers' files for a new run, whose folder may be one where another run failed to start.

        This happens even with no tracker on, since a later start may switch one on.
        """
        with contextlib.suppress(OSError):  # The learner reports faults of storage.
            if not (self._folder.root / "metrics.jsonl").read():
                for name in (TENSORBOARD_FOLDER, WANDB_JOURNAL):
                    (self._folder.root / name).remove()


class _TrackerError(Exception):
    """A tracker's worker reported an error, or did not answer in time."""


class _Feed:
    """Starts one tracker's worker, tells it when to copy, and starts it again some time after a failure.

    The driver calls the public methods. The coroutines run in a thread of their own, so they never hold it up.
    """

    # `start` sets these.
    _loop: asyncio.AbstractEventLoop
    _task: asyncio.Task[None]
    _thread: threading.Thread

    def __init__(self, name: str, config: Config, folder: RunFolder) -> None:
        self._name = name
        keep_secret(config.secrets)
        self._setup = {"tracker": name, "output": str(folder), "config": public_settings(config.to_dict())}
        self._copy_due = asyncio.Event()
        self._run_ended = asyncio.Event()
        self._run_failed = False
        self._warned = False

    def start(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._feed_with_retries())
        until_done = asyncio.wait([self._task])  # Unlike the task itself, this does not raise when `kill` cancels it.
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[until_done], name=self._name, daemon=True
        )
        self._thread.start()

    def request_copy(self) -> None:
        self._loop.call_soon_threadsafe(self._copy_due.set)

    def request_finish(self, failed: bool) -> None:
        """Asks for a last copy, after which the tracker closes its run."""
        self._run_failed = failed
        self._loop.call_soon_threadsafe(self._run_ended.set)
        self.request_copy()

    def wait_until(self, deadline: float) -> None:
        """Waits for the tracker to finish, and warns if it has not by that monotonic time."""
        self._thread.join(deadline - time.monotonic())
        if self._thread.is_alive():
            self._warn_once(f"it did not finish within {CLOSE_SECONDS:g} s")

    def kill(self) -> None:
        """Ends the thread, which kills the worker if there still is one."""
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(KILL_SECONDS)
        if not self._thread.is_alive():
            self._loop.close()

    def _warn_once(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            reason = redact(reason).rstrip(".")
            logger.warning("monitor.%s is behind: %s. It catches up when it works again.", self._name, reason)

    async def _feed_with_retries(self) -> None:
        while True:
            try:
                await self._feed()
                return
            except (_TrackerError, WorkerLostError, OSError) as error:
                self._warn_once(str(error))
            if self._run_ended.is_set():
                return
            await self._pause(RETRY_SECONDS)  # The run's end cuts this short, and so brings a last try.

    async def _feed(self) -> None:
        """Runs one worker from its start to the end of the run."""
        worker = await Worker.start(WORKER_MODULE, quiet=True)
        try:
            reply = _checked(await worker.load(self._setup, ANSWER_SECONDS))
            logger.info("%s", reply["loaded"])
            await self._copy_until_the_run_ends(worker)
            _checked(await worker.ask({"finish": True, "failed": self._run_failed}, ANSWER_SECONDS))
        finally:
            await worker.kill()

    async def _copy_until_the_run_ends(self, worker: Worker) -> None:
        while True:
            # Even the first copy waits for a row: until then the file may hold steps that are about to be rolled back.
            await self._copy_due.wait()
            if self._run_ended.is_set():
                return
            self._copy_due.clear()
            began = time.monotonic()
            try:
                _checked(await worker.ask({"finish": False}, ANSWER_SECONDS))
            except (_TrackerError, WorkerLostError):
                self._copy_due.set()  # The next worker makes this copy.
                raise
            await self._pause(min(MAX_PAUSE_SECONDS, PAUSE_FACTOR * (time.monotonic() - began)))

    async def _pause(self, seconds: float) -> None:
        """Sleeps that long, or until the run ends."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._run_ended.wait()


def _checked(reply: dict[str, Any]) -> dict[str, Any]:
    """Returns a worker's reply, or raises the failure that it reports."""
    if "late" in reply:
        raise _TrackerError(f"it did not answer within {ANSWER_SECONDS:g} s")
    if "error" in reply:
        raise _TrackerError(reply["error"])
    return reply
