"""How a running driver and other commands communicate: through small files and a lock in the run's folder."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

from rlray.errors import RunError, UserError
from rlray.redaction import redact
from rlray.store.location import Location, LockedError

ENDED = ("done", "failed", "stopped")
_STATUS_FILE = "status.json"
_DRIVER_FILE = ".driver"
# What other commands may leave in a folder before its run has begun.
REQUEST_FILES = (".submitted", ".stop")


class StatusBoard:
    """The driver writes the run's status here and reads requests to scale or stop. Other commands do the reverse."""

    def __init__(self, run: Location, claim: str) -> None:
        self._run = run
        self._claim = claim.encode()
        self._scale_request = run / ".scale"
        self._stop_request = run / ".stop"
        self._submitted = run / ".submitted"
        self._job: str | None = None
        self._lock_file = run / ".driver.lock"
        self._written: dict[str, Any] = {}
        self._latest: dict[str, Any] = {}
        self._next_write_at = 0.0
        self.has_run = False
        """Whether the run has got beyond the state `starting` under this driver."""
        self.stop_requested = False
        """Whether `exchange` has found a request to stop."""

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Holds the driver's lock, or raises a UserError if another driver does."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._lock_file.lock())
            except LockedError:
                raise UserError(f"output: another rlray is running in {self._run}") from None
            yield

    @contextlib.contextmanager
    def showing(self, step: int, job: str | None = None) -> Iterator[None]:
        """Shows the run as starting, and then as stopped or failed if the block raises."""
        (self._run / _DRIVER_FILE).write(self._claim)
        self._job = job
        self._scale_request.remove()
        self.forget_submitted()
        self._write({"state": "starting", "step": step, "actors": []}, self._run)
        try:
            yield
        except KeyboardInterrupt:
            self.end("stopped")
            raise
        except Exception as error:
            if self._latest["state"] not in ("stopped", "done"):
                self.end("failed", error=redact(str(error)))
            raise

    @property
    def step(self) -> int:
        """The last step that the run was known to be at."""
        return int(self._latest["step"])

    def exchange(self, status: dict[str, Any]) -> int | None:
        """Writes the status, and returns the generator count that was requested since the last call, if any."""
        if status["state"] != "starting":
            self.has_run = True
        if status["step"] is None:
            status = status | {"step": self.step}
        if time.monotonic() < self._next_write_at:
            self._latest = status
            return None
        # The driver has the actors to supervise, also while the storage is out.
        self._write(status, self._run.impatient)
        count = self._take_scale_request(self._scale_request.impatient)
        with contextlib.suppress(OSError):
            self.stop_requested = self._is_for_this_driver(self._stop_request.impatient.read())
        self._next_write_at = time.monotonic() + self._run.poll_seconds
        return count

    def _is_for_this_driver(self, request: bytes | None) -> bool:
        """A request to stop names its driver or its job, so it has no effect on a later start."""
        return request == self._claim or (self._job is not None and request == self._job.encode())

    @staticmethod
    def _take_scale_request(file: Location) -> int | None:
        with contextlib.suppress(OSError):
            request = file.read()
            if request:
                file.remove()
                return int(request)
        return None

    def end(self, state: str, **details: str) -> None:
        """Writes the run's final state."""
        self._write(_without_actors(self._latest, state) | details, self._run)

    def _write(self, status: dict[str, Any], run: Location) -> None:
        if self._job:
            status = status | {"job": self._job}
        self._latest = status
        if status == self._written:
            return
        # A full disk or an outage is for the learner to report, once it has something to lose.
        with contextlib.suppress(RunError, OSError):
            if (run / _DRIVER_FILE).read() == self._claim:  # A driver that was replaced stays silent.
                (run / _STATUS_FILE).write(json.dumps(status).encode(), durable=False)
                self._written = status

    def read(self, live_job: str | None = None) -> dict[str, Any]:
        """Returns the run's status. A run that has not ended and has no live driver is `interrupted`.

        It is `submitted` if a job has been submitted for it, or `live_job` is one, whose driver has not begun.
        """
        # The lock is checked first. Otherwise a run that ends just now would look interrupted.
        is_live = self.is_live()
        status = self._read_status_file()
        if is_live:
            return status
        job = live_job or self.submitted_job()
        if job and job != status.get("job"):
            return {"state": "submitted", "step": status["step"], "actors": [], "job": job}
        return status if status["state"] in ENDED else _without_actors(status, "interrupted")

    def is_live(self) -> bool:
        return self._lock_file.is_locked()

    def submitted_job(self) -> str | None:
        return (self._submitted.read() or b"").decode(errors="replace") or None

    def note_submitted(self, job: str) -> None:
        self._submitted.write(job.encode(), durable=False)

    def forget_submitted(self) -> None:
        self._submitted.remove()

    def request_stop(self) -> None:
        """Asks the running driver, or else the job that has been submitted, to stop."""
        addressee = self._run / _DRIVER_FILE if self.is_live() else self._submitted
        self._stop_request.write(addressee.read() or b"")

    def _read_status_file(self) -> dict[str, Any]:
        # A read from a bucket is torn if the file is replaced just then, so a failed read is tried once more.
        for _ in range(2):
            with contextlib.suppress(ValueError):
                status = dict(json.loads((self._run / _STATUS_FILE).read() or b""))
                if status:
                    return status
        return {"state": "starting", "step": 0, "actors": []}

    def request_generators(self, count: int) -> None:
        """Asks the running driver to scale to `count` generators."""
        if count < 1:
            raise UserError("A run needs at least 1 generator")
        if not self.is_live():
            raise UserError(f"Nothing is running in {self._run}. To start with {count}, set generators.count={count}.")
        self._scale_request.write(str(count).encode())


def _without_actors(status: dict[str, Any], state: str) -> dict[str, Any]:
    return {key: value for key, value in status.items() if key != "starting"} | {"state": state, "actors": []}
