"""A run's `logs/`: what the driver has shown, and what the actors have printed on whichever node."""

import contextlib
import os
import time
from pathlib import Path

from rlray.redaction import redact, redact_file
from rlray.store.location import Location

DRIVER = "driver"
ACTORS_FOLDER = "ray"
# The most that one health check carries of one stream.
OUTPUT_BYTES = 2**16


def driver_log_name() -> str:
    """Each start has a log of its own, since a bucket's file cannot be added to."""
    return f"{DRIVER}-{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}.log"


def append_log(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # A full disk is for the learner to report.
        path.parent.mkdir(exist_ok=True)
        with path.open("a", errors="backslashreplace") as file:
            file.write(redact(text))


def redact_logs(logs: Path) -> None:
    """Hides the secrets in the logs that other programs have written, such as environment servers and Ray."""
    for path in sorted(logs.rglob("*")):
        with contextlib.suppress(OSError):
            redact_file(path)


def log_files(logs: Location) -> dict[str, Location]:
    """A run's logs by their file names."""
    files = {name: logs / name for name in logs.names() if name != ACTORS_FOLDER}
    return files | {name: logs / ACTORS_FOLDER / name for name in (logs / ACTORS_FOLDER).names()}


class OwnOutput:
    """Reads what this process and its children print, from the files to which Ray has redirected it.

    Health checks carry it to the driver. So on a cluster, what an actor printed as it died is only in Ray's log on its
    node.
    """

    def __init__(self) -> None:
        self._offsets = {"out": 0, "err": 0}

    def take(self) -> dict[str, str]:
        """Returns the lines that are new since the last call, under `out` and `err`."""
        texts = {"out": self._take("out", 1), "err": self._take("err", 2)}
        return {stream: text for stream, text in texts.items() if text}

    def _take(self, stream: str, descriptor: int) -> str:
        path = Path(f"/proc/self/fd/{descriptor}")
        with contextlib.suppress(OSError):
            if not path.is_file():
                return ""
            with path.open("rb") as file:
                data = os.pread(file.fileno(), OUTPUT_BYTES, self._offsets[stream])
            # Only whole lines go, so that no secret is cut in two.
            end = data.rfind(b"\n") + 1
            if end == 0 and len(data) == OUTPUT_BYTES:  # A line this long would hold back all that follows.
                end = len(data)
            self._offsets[stream] += end
            return data[:end].decode(errors="replace")
        return ""
