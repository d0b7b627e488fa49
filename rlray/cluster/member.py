"""One actor as the driver sees it. Nothing here blocks, so a frozen actor cannot hold the driver up."""

import contextlib
import time
import uuid
from typing import Any

import ray
from ray.exceptions import RayError

from rlray.cluster.actor import Actor, ActorSpec, Event, Exit, Health, State
from rlray.cluster.job_context import secret_values
from rlray.errors import RunError
from rlray.monitor.gauges import run_label


class Member:
    def __init__(self, kind: type[Actor], role: str, spec: ActorSpec, place: dict[str, Any], *arguments: Any) -> None:
        self.role, self.name = role, spec.name
        self._recovery = spec.config.recovery
        # Nothing looks an actor up by name. In a namespace of its own, it clashes with no predecessor or other run.
        name = f"{run_label(spec.config).rpartition('/')[2]}/{self.name}"
        options: Any = place | {"name": name, "namespace": uuid.uuid4().hex, "max_concurrency": 10_000}
        options["enable_task_events"] = role != "buffer"  # Recording its many small calls would cost it a tenth.
        remote: Any = ray.remote(**options)(kind)
        self.handle: Any = remote.remote(spec, *arguments)
        self._run = self.handle.run.remote(secret_values(spec.config))
        self._ping = self.handle.health.remote()
        self._started = self._asked = time.monotonic()
        self._returned: Exit | None = None
        self.health: Health | None = None
        self.exit: Exit | None = None
        self.buffer: Member | None = None
        """The buffer that it has been told to use."""
        self.may_load = False
        """Whether a generator on a shared GPU has been given its turn to start its engine."""
        self.stop_deadline: float | None = None

    @property
    def state(self) -> State:
        return self.health.state if self.health else State("waiting for Ray to start it")

    @property
    def node(self) -> str | None:
        return self.health.node if self.health else None

    @property
    def ready(self) -> bool:
        return self.state.ready

    def excuse(self) -> None:
        """It waits for something that has a deadline of its own, so its time to start begins anew."""
        self._started = time.monotonic()

    def poll(self) -> list[Event]:
        """Updates `health` and `exit`, and gives what the actor reported since the last call."""
        events: list[Event] = []
        now = time.monotonic()
        try:
            if _arrived(self._ping):
                self.health = health = ray.get(self._ping)
                events = health.events
                # An exit counts only after a health check that was sent later, so that no event is lost.
                self.exit = self._returned
                if _arrived(self._run):
                    self._returned = ray.get(self._run)
                self._ping, self._asked = self.handle.health.remote(), now
        except RayError as error:
            cause = str(error).strip().splitlines()
            self.exit = Exit("crash", RunError(f"{self.name} died: {cause[-1] if cause else error!r}"))
        if self.exit is None and (overdue := self._overdue(now)):
            self.exit = Exit("crash", RunError(overdue))
        return events

    def _overdue(self, now: float) -> str | None:
        start = self._recovery.start_timeout
        # While it starts, an import or a load may keep it from answering for longer.
        silence = self._recovery.heartbeat_timeout * (1 if self.ready else 3)
        if self.health and now - self._asked > silence:
            return f"{self.name} has not answered for {silence:g} s (recovery.heartbeat_timeout)"
        if not self.ready and now - self._started > start:
            return f"{self.name} is still {self.state.activity} after {start:g} s (recovery.start_timeout)"
        return None

    def stop(self) -> None:
        """Asks it to finish what it is doing."""
        self.handle.stop.remote()
        self.stop_deadline = time.monotonic() + self._recovery.stop_timeout

    def kill(self) -> None:
        ray.kill(self.handle)

    def memory(self) -> dict[str, int]:
        """Its peaks, or nothing if it does not answer. This one call blocks, and is for a run that has ended."""
        with contextlib.suppress(RayError):
            return dict(ray.get(self.handle.memory.remote(), timeout=self._recovery.heartbeat_timeout))
        return {}

    def status(self) -> dict[str, Any]:
        assert self.health is not None
        status = {"role": self.role, "name": self.name, "pid": self.health.pid, "node": self.health.node}
        version = {"version": self.state.version} if self.role == "generator" else {}
        return (
            status
            | version
            | {"gpus": self.health.gpus, "activity": self.state.activity, "leaving": self.stop_deadline is not None}
        )


def _arrived(reference: Any) -> bool:
    return bool(ray.wait([reference], timeout=0)[0])
