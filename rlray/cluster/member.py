"""The supervisor's records: what it knows of each actor, how many restarts are left, and what the user has seen."""

import logging
from collections import defaultdict
from typing import Any

from rlray.cluster.messages import Exit, Health, Poll, Role, State
from rlray.config import RecoveryConfig
from rlray.errors import RunError

# While an actor starts, an import or a load may keep it from answering for this many heartbeat timeouts.
STARTING_HEARTBEATS = 3
# How many of the generators' latest distinct warnings are remembered, so that only one generator shows each.
KEPT_WARNINGS = 1000


class Member:
    """One actor as the supervisor knows it, with its heartbeat, start and stop deadlines."""

    def __init__(self, role: Role, name: str, recovery: RecoveryConfig, now: float) -> None:
        self.role = role
        self.name = name
        self.health: Health | None = None
        """The actor's latest answer to a health check."""
        self.answers = 0
        """How many health checks the actor has answered."""
        self.exit: Exit | None = None
        """How the actor's work ended. Once it is set, it does not change."""
        self.attached_to: int | None = None
        """The restart id of the buffer that the actor has been told to use."""
        self.teachers: list[str] = []
        """The teachers that a generator has been told of."""
        self.may_start_engine = False
        """Whether a generator on a shared GPU has been given its turn to start its engine."""
        self.made_progress = False
        """Whether the latest poll showed progress in a transfer or a step."""
        self.stop_deadline: float | None = None
        self._recovery = recovery
        self._starting_since = now
        self._asked_at = now
        self._returned: Exit | None = None

    @property
    def shown_role(self) -> str:
        """The role as users know it. A generator without an engine is a reader."""
        return self.name.partition("-")[0]

    @property
    def state(self) -> State:
        return self.health.state if self.health else State("waiting for Ray to start it")

    @property
    def node(self) -> str | None:
        return self.health.node if self.health else None

    @property
    def ready(self) -> bool:
        return self.state.ready

    @property
    def stopping(self) -> bool:
        return self.stop_deadline is not None

    def record(self, poll: Poll, now: float) -> None:
        progress_before = self.health.progress if self.health else 0
        self.made_progress = poll.health is not None and poll.health.progress != progress_before
        if poll.health is not None:
            self.health = poll.health
            self.answers += 1
            self._asked_at = now
            # A return counts only with the answer to a health check that was sent after it, so that no event is lost.
            if self.exit is None:
                self.exit = self._returned
            self._returned = poll.returned
        if poll.death is not None:
            self._crash(f"{self.name} died: {poll.death!r}")

    def check_deadlines(self, now: float) -> None:
        """Counts the actor as crashed if it has been silent, or starting, for too long."""
        max_silence = self._recovery.heartbeat_timeout
        if not self.ready:
            max_silence *= STARTING_HEARTBEATS
        max_start = self._recovery.start_timeout
        if self.health and now - self._asked_at > max_silence:
            self._crash(f"{self.name} has not answered for {max_silence:g} s (recovery.heartbeat_timeout)")
        elif not self.ready and now - self._starting_since > max_start:
            self._crash(f"{self.name} is still {self.state.activity} after {max_start:g} s (recovery.start_timeout)")

    def _crash(self, cause: str) -> None:
        if self.exit is None:
            self.exit = Exit("crash", RunError(cause))

    def reset_start_deadline(self, now: float) -> None:
        """Gives the actor its full time to start again. For one that waits for something with a deadline of its own."""
        self._starting_since = now

    def set_stop_deadline(self, now: float) -> None:
        self.stop_deadline = now + self._recovery.stop_timeout

    def missed_stop_deadline(self, now: float) -> bool:
        return self.stop_deadline is not None and now > self.stop_deadline

    def status(self) -> dict[str, Any]:
        """The actor's entry in status.json. The actor must have answered."""
        assert self.health is not None
        status: dict[str, Any] = {"role": self.shown_role, "name": self.name, "pid": self.health.pid, "node": self.node}
        if self.role == "generator":
            status["version"] = self.state.version
        return status | {"gpus": self.health.gpus, "activity": self.state.activity, "leaving": self.stopping}


class RestartBudget:
    """Lets each part of a run fail `limit` times in a row."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._causes: defaultdict[str, list[str]] = defaultdict(list)

    def spend(self, part: str, cause: str) -> None:
        """Counts a failure. Raises RunError if the part has no restart left."""
        causes = self._causes[part]
        causes.append(cause)
        if len(causes) > self._limit:
            raise RunError(
                f"The {part} failed with no restart left (recovery.max_restarts is {self._limit}). "
                f"The first cause: {causes[0]}"
            )

    def reset(self, part: str) -> None:
        """Forgets a part's failures, because it has helped the run to a new step."""
        self._causes.pop(part, None)


class ShownLines:
    """Keeps actors from repeating each other in the driver's log.

    Actors that are starting all have the same things to say, and generators all find the same faults in the user's
    code. One of them saying so is enough.
    """

    def __init__(self) -> None:
        self._startup_lines: set[str] = set()
        self._first_to_warn: dict[str, str] = {}
        """For each recent warning of a generator, the generator's name."""

    def admit(self, member: Member, level: int, text: str) -> bool:
        """Notes an actor's log line, and returns whether the user should see it."""
        if not member.ready:
            is_new = text not in self._startup_lines
            self._startup_lines.add(text)
            return is_new
        if member.role != "generator" or level < logging.WARNING:
            return True
        first = self._first_to_warn.setdefault(text, member.name)
        if len(self._first_to_warn) > KEPT_WARNINGS:
            oldest = next(iter(self._first_to_warn))
            del self._first_to_warn[oldest]
        return first == member.name

    def forget_startup(self) -> None:
        self._startup_lines.clear()

    def forget_warnings_of(self, generator: Member) -> None:
        """Lets another generator give the warnings of one that is gone."""
        self._first_to_warn = {text: name for text, name in self._first_to_warn.items() if name != generator.name}
