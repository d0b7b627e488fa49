"""How a running driver and other commands talk: two small files in the run's folder, and a lock."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

from rlray.errors import RunError, UserError
from rlray.store.location import Location, LockedError

ENDED = ("done", "failed", "stopped")


class StatusBoard:
    def __init__(self, run: Location, claim: str) -> None:
        self._run, self._claim = run, claim.encode()
        self._file, self._request, self._lock = run / "status.json", run / ".scale", run / ".driver.lock"
        self._shown: dict[str, Any] = {}
        self._latest: dict[str, Any] = {}
        self._due = 0.0
        self.has_run = False
        """Whether this start has got beyond `starting`."""

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._lock.lock())
            except LockedError:
                raise UserError(f"output: another rlray is running in {self._run}") from None
            yield

    @contextlib.contextmanager
    def showing(self, step: int) -> Iterator[None]:
        """Shows the run as starting, and as ended if the block raises."""
        (self._run / ".driver").write(self._claim)
        self._request.remove()
        self._show({"state": "starting", "step": step, "actors": []})
        try:
            yield
        except KeyboardInterrupt:
            self.end("stopped")
            raise
        except Exception as error:
            if self._latest["state"] != "stopped":
                self.end("failed", error=str(error))
            raise

    @property
    def step(self) -> int:
        """The last that was known."""
        return int(self._latest["step"])

    def exchange(self, status: dict[str, Any]) -> int | None:
        """Shows the status, and gives the generator count that was asked for since the last call, if any."""
        self.has_run |= status["state"] != "starting"
        if status["step"] is None:
            status = status | {"step": self.step}
        if time.monotonic() < self._due:
            self._latest = status
            return None
        self._show(status)
        self._due = time.monotonic() + self._run.pace
        with contextlib.suppress(OSError):
            if request := self._request.read():
                self._request.remove()
                return int(request)
        return None

    def end(self, state: str, **details: str) -> None:
        self._show(self._latest | {"state": state, "actors": []} | details)

    def _show(self, status: dict[str, Any]) -> None:
        self._latest = status
        # A full disk or an outage is for the learner to report, once it has something to lose.
        with contextlib.suppress(RunError, OSError):
            if status != self._shown and (self._run / ".driver").read() == self._claim:  # Unless it was replaced.
                self._file.write(json.dumps(status).encode(), durable=False)
                self._shown = status

    def read(self) -> dict[str, Any]:
        live = self._lock.is_locked()  # Asked first, or a run that ends just now would look interrupted.
        status = self._parse() or self._parse() or {"state": "starting", "step": 0, "actors": []}
        return status if live or status["state"] in ENDED else status | {"state": "interrupted", "actors": []}

    def _parse(self) -> dict[str, Any] | None:
        """A read from a bucket is torn if the file is replaced just then, so one failure proves nothing."""
        with contextlib.suppress(ValueError):
            return dict(json.loads(self._file.read() or b""))
        return None

    def request_generators(self, count: int) -> None:
        if count < 1:
            raise UserError("A run needs at least 1 generator")
        if not self._lock.is_locked():
            raise UserError(f"Nothing is running in {self._run}. To start with {count}, set generators.count={count}.")
        self._request.write(str(count).encode())
