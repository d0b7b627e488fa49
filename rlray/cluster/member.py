"""One actor as the driver sees it. Nothing here blocks, so a frozen actor cannot hold the driver up."""

import time
from typing import Any

import ray
from ray.exceptions import RayError

from rlray.cluster.actors import Actor, Event, Exit, Health
from rlray.cluster.placement import Placement
from rlray.config import Config
from rlray.errors import RunError


class Member:
    def __init__(
        self, kind: type[Actor], role: str, name: str, config: Config, incarnation: int, placement: Placement
    ) -> None:
        self.role, self.name = role, name
        self._recovery = config.recovery
        # No CPU is reserved: threads are set by the placement, and a laptop may run more actors than it has cores.
        options: Any = {"num_cpus": 0, "num_gpus": 0 if role == "buffer" else placement.gpus, "max_concurrency": 10_000}
        remote: Any = ray.remote(**options)(kind)
        self.handle: Any = remote.remote(name, config, incarnation, placement)
        self._run = self.handle.run.remote()
        self._ping = self.handle.health.remote()
        self._started = self._asked = time.monotonic()
        self._returned: Exit | None = None
        self.health: Health | None = None
        self.exit: Exit | None = None
        self.buffer: Member | None = None
        """The buffer that it has been told to use."""
        self.stop_deadline: float | None = None

    @property
    def ready(self) -> bool:
        return self.health is not None and self.health.ready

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
            activity = self.health.activity if self.health else "waiting for Ray to place it"
            return f"{self.name} is still {activity} after {start:g} s (recovery.start_timeout)"
        return None

    def stop(self) -> None:
        """Asks it to finish what it is doing."""
        self.handle.stop.remote()
        self.stop_deadline = time.monotonic() + self._recovery.stop_timeout

    def kill(self) -> None:
        ray.kill(self.handle)

    def status(self) -> dict[str, Any]:
        assert self.health is not None
        status = {"role": self.role, "name": self.name, "pid": self.health.pid, "node": self.health.node}
        version = {"version": self.health.version} if self.role == "generator" else {}
        return status | version | {"activity": self.health.activity, "leaving": self.stop_deadline is not None}


def _arrived(reference: Any) -> bool:
    return bool(ray.wait([reference], timeout=0)[0])
