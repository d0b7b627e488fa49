"""Keeps the trackers up to date. Each has a process of its own, which copies from `metrics.jsonl`.

That file is right after any crash or rollback, so a tracker that starts late or starts again misses nothing.
"""

import contextlib
import json
import logging
import select
import subprocess
import sys
import threading
import time
from types import TracebackType
from typing import Any, Self

from rlray.config import Config, members
from rlray.extras import require
from rlray.host import Tether
from rlray.monitor.trackers.figures import EVENTS, JOURNAL
from rlray.store.run_folder import RunFolder
from rlray.text import without_secrets

logger = logging.getLogger(__name__)
ANSWER_SECONDS, RETRY_SECONDS, CLOSE_SECONDS = 120.0, 300.0, 25.0
# Each is the name of a config key, of an extra and of a package.
_TRACKERS = ("tensorboard", "wandb")
_MAY_HOLD_SECRETS = ("headers", "variables", "server_variables")


def check_trackers(config: Config) -> list[str]:
    """Gives the trackers that are switched on, if their packages are there."""
    wanted = [name for name, value in config.monitor if name in _TRACKERS and value]
    for name in wanted:
        require(name)
    return wanted


class Trackers:
    """To be entered inside `folder.driving`."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._folder = folder
        self._feeds = [_Feed(name, config, folder) for name in check_trackers(config)]

    def __enter__(self) -> Self:
        # Also with no tracker on, since a later start may switch one on. Faults of storage are the learner's to report.
        with contextlib.suppress(OSError):
            if not (self._folder.root / "metrics.jsonl").read():  # A new run, maybe where another failed to start.
                for name in (EVENTS, JOURNAL):
                    (self._folder.root / name).remove()
        for feed in self._feeds:
            feed.start()
        return self

    def show(self, row: dict[str, Any]) -> None:
        """Says that `row` has been added to `metrics.jsonl`."""
        for feed in self._feeds:
            feed.due.set()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        with contextlib.ExitStack() as stack:  # Ctrl-C cuts the wait short, and still leaves no process.
            for feed in self._feeds:
                stack.callback(feed.kill)
                feed.end("failed" if kind else "done")
            for feed in self._feeds:
                feed.join(deadline - time.monotonic())
                if feed.is_alive():
                    feed.warn(f"it did not finish within {CLOSE_SECONDS:g} s")


class _Failure(Exception):
    pass


class _Feed(threading.Thread):
    """Starts one tracker's process, tells it when to copy, and starts it again some time after a failure."""

    def __init__(self, name: str, config: Config, folder: RunFolder) -> None:
        super().__init__(name=name, daemon=True)
        self.due, self._ending = threading.Event(), threading.Event()
        self._outcome, self._warned, self._killed = "", False, False
        self._tether: Tether | None = None
        self._lock = threading.Lock()
        named = (secret for env in members(config.env).values() for secret in env.secrets)
        self._secrets = ["WANDB_API_KEY", *config.cluster.secrets, *named]
        self._opening = {"output": str(folder), "config": _public(config.to_dict(), self._secrets)}

    def end(self, outcome: str) -> None:
        self._outcome = outcome
        self._ending.set()
        self.due.set()

    def kill(self) -> None:
        self._killed = True
        self._kill_process()

    def warn(self, reason: str) -> None:
        if not self._warned and not self._killed:
            self._warned = True
            reason = without_secrets(reason, self._secrets).rstrip(".")
            logger.warning("monitor.%s is behind: %s. It catches up when it works again.", self.name, reason)

    def run(self) -> None:
        while True:
            try:
                return self._feed()
            except (_Failure, OSError) as error:
                self.warn(str(error))
            if self._ending.is_set():
                return None
            self._ending.wait(RETRY_SECONDS)  # The run's end brings a last try.

    def _feed(self) -> None:
        command, pipe = [sys.executable, "-m", "rlray.monitor.trackers.worker", self.name], subprocess.PIPE
        # In a session of its own, Ctrl-C does not reach it before it has the last rows.
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)
        with child:
            try:
                self._tether = Tether(child.pid)
                if notice := _ask(child, self._opening):
                    logger.info("%s", notice)
                # The first copy waits for a row: until then the file may hold steps that are about to be rolled back.
                while self.due.wait() and not self._ending.is_set():
                    self.due.clear()
                    began = time.monotonic()
                    try:
                        _ask(child, "copy")
                    except (_Failure, OSError):
                        self.due.set()  # Still, for the next process.
                        raise
                    if self._ending.wait(min(60, 20 * (time.monotonic() - began))):  # A long file is slow to read.
                        break
                _ask(child, self._outcome)
            finally:
                self._kill_process()

    def _kill_process(self) -> None:
        with self._lock:
            if self._tether:
                self._tether.kill()
                self._tether = None


def _ask(child: "subprocess.Popen[bytes]", request: object) -> str:
    assert child.stdin and child.stdout
    child.stdin.write(json.dumps(request).encode() + b"\n")
    child.stdin.flush()
    if not select.select([child.stdout], [], [], ANSWER_SECONDS)[0]:
        raise _Failure(f"it did not answer within {ANSWER_SECONDS:g} s")
    reply = json.loads(child.stdout.readline() or '{"error": "its process ended"}')
    if "error" in reply:
        raise _Failure(reply["error"])
    return str(reply["notice"])


def _public(value: Any, secrets: list[str]) -> Any:
    """The config as it may leave the machine."""
    if isinstance(value, dict):
        return {
            key: dict.fromkeys(each, "(hidden)")
            if key in _MAY_HOLD_SECRETS and isinstance(each, dict)
            else _public(each, secrets)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [_public(each, secrets) for each in value]
    return without_secrets(value, secrets) if isinstance(value, str) else value
