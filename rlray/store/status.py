"""How a running driver and other commands talk: two small files in the run's folder, and a lock."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlray.errors import RunError, UserError
from rlray.store.files import write_text

ENDED = ("done", "failed", "stopped")


class StatusBoard:
    def __init__(self, run: Path) -> None:
        self._run = run
        self._file, self._request, self._lock = run / "status.json", run / ".scale", run / ".driver.lock"
        self._shown: dict[str, Any] = {}

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self._lock, timeout=1))
            except Timeout:
                raise UserError(f"output: another rlray is running in {self._run}") from None
            yield

    @contextlib.contextmanager
    def showing(self, step: int) -> Iterator[None]:
        """Shows the run as starting, and as ended if the block raises."""
        self._request.unlink(missing_ok=True)
        self.update({"state": "starting", "step": step, "actors": []})
        try:
            yield
        except KeyboardInterrupt:
            self.end("stopped")
            raise
        except Exception as error:
            if self._shown["state"] != "stopped":
                self.end("failed", error=str(error))
            raise

    def update(self, status: dict[str, Any]) -> None:
        if status != self._shown:
            self._shown = status
            # A full disk is for the learner to report, once it has something to lose.
            with contextlib.suppress(RunError):
                write_text(self._file, json.dumps(status), durable=False)

    def end(self, state: str, **details: str) -> None:
        self.update(self._shown | {"state": state, "actors": []} | details)

    def read(self) -> dict[str, Any]:
        live = self.is_live  # Asked first, or a run that ends just now would look interrupted.
        try:
            status = dict(json.loads(self._file.read_bytes()))
        except (FileNotFoundError, ValueError):
            status = {"state": "starting", "step": 0, "actors": []}
        return status if live or status["state"] in ENDED else status | {"state": "interrupted", "actors": []}

    @property
    def is_live(self) -> bool:
        try:
            with FileLock(self._lock, timeout=0.1):
                return False
        except Timeout:
            return True

    def request_generators(self, count: int) -> None:
        if count < 1:
            raise UserError("A run needs at least 1 generator")
        if not self.is_live:
            raise UserError(f"Nothing is running in {self._run}. To start with {count}, set generators.count={count}.")
        write_text(self._request, str(count))

    def take_generator_request(self) -> int | None:
        try:
            taken = self._request.replace(self._request.with_suffix(".taken"))
        except FileNotFoundError:
            return None
        count = int(taken.read_text())
        taken.unlink()
        return count
