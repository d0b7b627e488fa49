"""Keeps a run's actors alive: replaces the dead and the frozen, and adds and removes generators."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from rlray.cluster.actor import ActorSpec, Mode
from rlray.cluster.budget import RestartBudget
from rlray.cluster.member import Member
from rlray.cluster.metrics import RunMetrics
from rlray.cluster.placement import Placement, Reservation, beside_the_driver
from rlray.cluster.resources import fitted
from rlray.cluster.roles import BufferActor, EvaluatingBufferActor, GeneratorActor, LearnerActor
from rlray.config import Config
from rlray.envs.openenv.server import Server
from rlray.errors import RunError

logger = logging.getLogger(__name__)
CORE = "learner or the buffer"
TICK_SECONDS, REVIEW_SECONDS = 0.25, 2
# Seconds for which the learner waits for its place before another is made.
PATIENCE = 10


class Supervisor:
    """The buffer and the learner's ranks stand and fall together: all come back from the last checkpoint."""

    def __init__(
        self, config: Config, mode: Mode, claim: str, servers: list[Server], report: Callable[[dict[str, Any]], None]
    ) -> None:
        self._mode, self._claim, self._report = mode, claim, report
        self._servers = {f"environment's server at {server.url}": server for server in servers}
        self._placement = Placement(config, training=mode != "eval")
        self._config = fitted(config, self._placement.needs)
        self._budget = RestartBudget(config.recovery.max_restarts)
        # An evaluation may have the folder of a run that is training, and would pass for it.
        self._metrics = RunMetrics(config) if mode == "train" else None
        self._automatic = config.generators.count == "auto"
        self._count = self._placement.automatic_count if self._automatic else int(config.generators.count)
        self._serials = itertools.count()
        self._restart_id = self._furthest = self._restarts = 0
        self._core: list[Member] = []
        self._generators: dict[str, Member] = {}
        """By seat. A successor takes its predecessor's seat, and with it its restart count."""
        self._leaving: list[Member] = []
        self._rooms: dict[Member, Reservation] = {}
        self._learner_room: Reservation | None = None
        self._checked = False
        self._said: set[str] = set()
        self._audience: list[Member] = []
        """The generators that the learner knows of."""
        self._reviewed = self._progressed = self._roomy = time.monotonic()
        """When the nodes were last looked at, a step or an evaluation ended, and the run had the room that it needs."""
        self.outcome: str | None = None
        """`done` or `stopped`, once the run has ended."""

    @property
    def members(self) -> list[Member]:
        return [*self._core, *self._generators.values(), *self._leaving]

    @property
    def _lead(self) -> Member:
        """Rank 0, or the buffer where nothing is trained."""
        return self._core[min(1, len(self._core) - 1)]

    def start(self) -> None:
        self._start_core()
        self._fill_seats()

    def status(self) -> dict[str, Any]:
        """Its `step` is None until the learner has restored it."""
        return {
            "state": "stopping" if self._lead.stop_deadline else "running" if self._lead.ready else "starting",
            "step": self._lead.state.version,
            "steps": self._config.train.steps,
            "restarts": self._restarts,
            "actors": [member.status() for member in self.members if member.health],
        }

    def tick(self) -> None:
        """Waits a moment, and looks after everything once. Raises if the run cannot go on."""
        time.sleep(TICK_SECONDS)
        self._tend_room()
        for member in self.members:
            for event in member.poll():
                if isinstance(event, dict):
                    self._progress(event)
                elif member.ready or event[1] not in self._said:  # As they start, all have the same to say.
                    self._said |= set() if member.ready else {event[1]}
                    logger.log(event[0], "%s", event[1])
        for member in self.members:
            if member.exit and member.exit.kind == "error" and member.exit.error:
                raise member.exit.error
        self._tend_core()
        if self.outcome is None:
            self._tend_generators()
            self._tend_servers()
            self._introduce()
            self._let_engines_start()
            if self._metrics:
                self._metrics.refresh(self._restarts, self.members)

    def scale(self, count: int) -> None:
        """The newest generators leave first, each after handing in what it is playing."""
        if count > self._count:
            self._placement.check(count)
        self._count, self._automatic = count, False
        for seat in [seat for seat in self._generators if seat not in self._seat_names()]:
            generator = self._generators.pop(seat)
            generator.stop()
            self._leaving.append(generator)

    def stop(self) -> None:
        """Has the learner write a checkpoint and end."""
        if not self._lead.ready:
            self.outcome = "stopped"
        elif self._lead.stop_deadline is None:
            logger.info("Stopping after a checkpoint. A second Ctrl-C stops at once.")
            self._lead.stop()

    def close(self) -> None:
        for member in self.members:
            member.kill()
        for room in filter(None, [self._learner_room, *self._rooms.values()]):
            room.release()

    def _assign(self, name: str, gpus: float = 0, cpus: float | None = None) -> ActorSpec:
        neighbours = self._placement.busiest(self._count)
        return ActorSpec(
            name, self._config, self._mode, self._restart_id, self._claim, gpus, cpus, neighbours, not self._checked
        )

    def _start_core(self) -> None:
        self._restart_id += 1
        self._said.clear()
        self._progressed = time.monotonic()
        self._audience = []
        kind = EvaluatingBufferActor if self._mode == "eval" else BufferActor
        self._core = [Member(kind, "buffer", self._assign("buffer"), beside_the_driver())]
        if ranks := self._placement.needs.ranks:
            room = self._learner_room = self._learner_room or self._placement.reserve_for_the_learner()
            share = (self._placement.needs.rank.gpus, self._config.learner.cpus)
            self._core.append(
                lead := Member(LearnerActor, "learner", self._assign("learner", *share), room.options(), 0, None)
            )
            for rank in range(1, ranks):
                job, address = self._assign(f"learner-{rank}", *share), lead.handle.address.remote()
                self._core.append(Member(LearnerActor, "learner", job, room.options(rank), rank, address))

    def _seat_names(self) -> list[str]:
        return [f"generator in seat {index}" for index in range(self._count)]

    def _fill_seats(self) -> None:
        needs, empty = self._placement.needs, [seat for seat in self._seat_names() if seat not in self._generators]
        # The learner chooses first, where there is a choice.
        if not empty or (self._placement.plan and self._learner_room and not self._learner_room.reserved):
            return
        for seat in empty:
            job = self._assign(f"generator-{next(self._serials)}", needs.generator.gpus, self._config.generators.cpus)
            room = Reservation(needs.generator)
            self._generators[seat] = generator = Member(GeneratorActor, "generator", job, room.options())
            self._rooms[generator] = room

    def _progress(self, row: dict[str, Any]) -> None:
        self._report(row)
        if self._metrics:
            self._metrics.take(row)
        self._progressed = time.monotonic()
        if row["kind"] == "train" and row["step"] > self._furthest:
            self._furthest = row["step"]
            serving = [seat for seat, member in self._generators.items() if member.state.version is not None]
            for part in (CORE, *self._servers, *serving):
                self._budget.forgive(part)

    def _tend_room(self) -> None:
        """Actors may wait for room for ever, as long as the learner and one generator have theirs."""
        now = time.monotonic()
        if now - self._reviewed < REVIEW_SECONDS:
            return
        self._reviewed = now
        self._placement.review()
        if self._automatic:
            self._count = max(self._count, self._placement.automatic_count)
        room = self._learner_room
        waiting = [generator for generator, own in self._rooms.items() if not (generator.health or own.reserved)]
        learner_waits = room is not None and not self._lead.ready and not room.reserved
        # The planned nodes may also have been taken by another job.
        if room and room.nodes and (self._placement.lost(room) or (learner_waits and now - self._roomy > PATIENCE)):
            self._restart_core("the learner's node is gone or taken", move=True)
            return
        for member in waiting + (self._core[1:] if learner_waits else []):
            member.excuse()
        if learner_waits and self._placement.plan and len(waiting) < len(self._rooms):
            self._make_room_for_the_learner(now)
        all_generators_wait = bool(waiting) and len(waiting) == len(self._rooms)
        if not (learner_waits or all_generators_wait):
            self._roomy = now
        key = "cluster.wait" if self._config.cluster.wait else "recovery.start_timeout"
        if now - self._roomy > (limit := self._config.cluster.wait or self._config.recovery.start_timeout):
            raise RunError(f"The cluster has had no room for {limit:g} s ({key}). {self._placement.shortage()}")

    def _make_room_for_the_learner(self, now: float) -> None:
        """The nodes would hold it and a generator, but the generators have taken its place."""
        if now - self._roomy > PATIENCE:
            logger.warning("The learner has no room, so the generators start again around it.")
            while self._generators:
                self._retire(self._generators.popitem()[1])

    def _tend_core(self) -> None:
        lead, now = self._lead, time.monotonic()
        causes = [str(member.exit.error) for member in self._core if member.exit and member.exit.kind == "crash"]
        timeout = self._config.recovery.progress_timeout
        if not (lead.ready and any(generator.ready for generator in self._generators.values())):
            self._progressed = now  # The start timeout is in force.
        elif now - self._progressed > timeout:
            causes.append(
                f"the {lead.name} is still {lead.state.activity} after {timeout:g} s (recovery.progress_timeout)"
            )

        if lead.exit and lead.exit.kind != "crash":
            self.outcome = lead.exit.kind
        elif lead.stop_deadline and (causes or now > lead.stop_deadline):
            logger.warning("No checkpoint could be written in time. The run will resume from the one before.")
            self.outcome = "stopped"
        elif causes:
            self._restart_core(causes[0])

    def _restart_core(self, cause: str, move: bool = False) -> None:
        if not move or any(rank.health for rank in self._core[1:]):  # Or the node's death has been counted already.
            self._restarting(CORE, cause, "Going back to the last checkpoint")
        for member in self._core:
            member.kill()
        if move and self._learner_room:
            self._learner_room.release()
            self._learner_room = Reservation(self._placement.needs.rank, self._placement.needs.ranks)
        self._start_core()

    def _tend_generators(self) -> None:
        for seat, generator in list(self._generators.items()):
            if generator.exit:
                self._restarting(seat, str(generator.exit.error), f"Replacing {generator.name}")
                self._retire(self._generators.pop(seat))
        for generator in list(self._leaving):
            if generator.exit or not generator.ready or time.monotonic() > (generator.stop_deadline or 0):
                self._retire(generator)
                self._leaving.remove(generator)
        self._fill_seats()

    def _tend_servers(self) -> None:
        for part, server in self._servers.items():
            if failure := server.failure():
                self._restarting(part, failure, "Restarting the environment's server")
                server.close()
                server.start()

    def _introduce(self) -> None:
        """Tells the actors of the current buffer, once that can answer, and the learner of the generators."""
        buffer, lead, generators = self._core[0], self._lead, [*self._generators.values(), *self._leaving]
        # The learner loads no weights without a buffer, and so none before the user's code has worked on a worker.
        self._checked = self._checked or any(generator.state.checked for generator in generators)
        held = lead is not buffer and not self._checked
        for rank in self._core[1:] if held else ():
            rank.excuse()
        for member in generators + ([] if held else self._core[1:]):
            if buffer.ready and member.buffer is not buffer:
                member.handle.attach.remote(buffer.handle)
                member.buffer = buffer
        audience = [generator for generator in generators if generator.ready]
        if lead is not buffer and audience != self._audience:
            lead.handle.set_receivers.remote({generator.name: generator.handle for generator in audience})
            self._audience = audience

    def _let_engines_start(self) -> None:
        """On shared GPUs, one at a time and after the learner: vLLM takes what appears while it starts for its own."""
        needs, starting = self._placement.needs, [m for m in self._generators.values() if m.health and not m.ready]
        for generator in (member for member in starting if needs.generator.gpus % 1 and not member.may_load):
            busy = any(other.may_load and other.node == generator.node for other in starting)
            if busy or (needs.shared and not self._lead.ready):
                if generator.state.checked:
                    generator.excuse()
            else:
                generator.handle.start_engine.remote()
                generator.may_load = True

    def _retire(self, generator: Member) -> None:
        generator.kill()
        self._rooms.pop(generator).release()
        if (buffer := self._core[0]).ready:  # Its leases would expire anyway; this hands them out at once.
            buffer.handle.call.remote("dismiss", generator.name)

    def _restarting(self, part: str, cause: str, remedy: str) -> None:
        self._budget.spend(part, cause)
        self._restarts += 1
        logger.warning("%s: %s", remedy, cause.strip().splitlines()[-1])
