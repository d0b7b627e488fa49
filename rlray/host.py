"""Operating-system helpers: child processes that die with their parent, environment variables, the cache folder."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rlray.errors import UserError


class Tether:
    """Kills a process group when this process ends, even by SIGKILL.

    A small shell waits on a pipe whose other end only this process holds. That also stops a child which is
    frozen or stuck in C code, and so could not watch its parent itself.
    """

    def __init__(self, group: int) -> None:
        self._group = group
        self._shell = subprocess.Popen(
            ["sh", "-c", f"read _ || kill -s KILL -- -{group:d}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def kill(self) -> None:
        """Kills the process group now, and ends the shell."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._group, signal.SIGKILL)
        self._shell.communicate(b"\n")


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
