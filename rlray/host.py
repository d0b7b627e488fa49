"""Operating-system helpers: cleaning up after a kill, deadlines, environment variables, loopback, the cache folder."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from rlray.errors import UserError

T = TypeVar("T")


class Tether:
    """Kills a process group when this process ends, even by SIGKILL.

    A small shell waits on a pipe whose other end only this process holds. That also stops a child which is
    frozen or stuck in C code, and so could not watch its parent itself.
    """

    def __init__(self, group: int) -> None:
        self._group = group
        self._shell = _start_waiting_shell(f"read _ || kill -s KILL -- -{group:d}")

    def kill(self) -> None:
        """Kills the process group now, and ends the shell."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._group, signal.SIGKILL)
        self._shell.communicate(b"\n")


@contextlib.contextmanager
def removed_when_killed(folder: Path) -> Iterator[None]:
    """Removes a folder if this process ends within the block, even by SIGKILL. It works as a `Tether` does."""
    # The second removal takes what this process's children wrote while they were being killed.
    script = 'read _ || { rm -rf -- "$1"; sleep 3; rm -rf -- "$1"; }'
    shell = _start_waiting_shell(script, str(folder))
    try:
        yield
    finally:
        shell.communicate(b"\n")


def _start_waiting_shell(script: str, *arguments: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["sh", "-c", script, "sh", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def call_with_deadline(function: Callable[[], T], seconds: float) -> T:
    """Calls a function that has no timeout of its own. After that many seconds, raises TimeoutError and abandons it."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # noqa: BLE001 - The caller gets it.
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()  # An executor's thread would hold up the program's exit.
    return future.result(seconds)


@contextlib.contextmanager
def environment(**values: str) -> Iterator[None]:
    """Sets environment variables for the length of a block."""
    previous = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def cache_folder() -> Path:
    """Returns the folder for files that rlray can rebuild.

    That is `RLRAY_CACHE` if set, else a folder in the Python environment if that is writable, else a temporary
    folder. rlray never picks the user's home folder.
    """
    configured = os.environ.get("RLRAY_CACHE")
    if configured:
        return Path(configured).absolute()
    if os.access(sys.prefix, os.W_OK):
        return Path(sys.prefix, "var", "rlray")
    folder = Path(tempfile.gettempdir(), f"rlray-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # rlray runs programs from this folder.
        raise UserError(f"{folder} belongs to another user. Set RLRAY_CACHE to a folder of your own.")
    return folder


def is_loopback(url: str) -> bool:
    """Whether a URL names this machine, so that a proxy would be the wrong way there."""
    return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
