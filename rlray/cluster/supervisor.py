"""Keeps a run's actors alive: replaces the dead and the frozen, and adds and removes generators."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

import ray

from rlray.cluster.actors import Actor, BufferActor, EvaluatingBufferActor, GeneratorActor, LearnerActor
from rlray.cluster.budget import RestartBudget
from rlray.cluster.member import Member
from rlray.cluster.placement import Placement, place
from rlray.config import Config
from rlray.envs.openenv.server import Server
from rlray.errors import UserError

logger = logging.getLogger(__name__)
CORE, SERVER = "learner or the buffer", "environment's server"


class Supervisor:
    """The buffer and the learner stand and fall together: both come back from the last checkpoint."""

    def __init__(
        self, config: Config, server: Server | None, report: Callable[[dict[str, Any]], None], training: bool
    ) -> None:
        self._config, self._server, self._report, self._training = config, server, report, training
        if server and sum(node["Alive"] for node in ray.nodes()) > 1:
            raise UserError("env.server listens on this machine alone. On several nodes, run it yourself: set env.url.")
        self._budget = RestartBudget(config.recovery.max_restarts)
        self._placement = self._place(config.generators.count)
        self._serials = itertools.count()
        self._incarnation = 0
        self._furthest = 0
        self._generators: dict[str, Member] = {}
        """By seat. A successor takes its predecessor's seat, and with it its restart count."""
        self._leaving: list[Member] = []
        self.step = 0
        self._restarts = 0
        self.outcome: str | None = None
        """`done` or `stopped`, once the run has ended."""
        self._start_core()
        self.scale(config.generators.count)

    @property
    def members(self) -> list[Member]:
        return [*self._core, *self._generators.values(), *self._leaving]

    def status(self) -> dict[str, Any]:
        lead = self._core[-1]
        return {
            "state": "stopping" if lead.stop_deadline else "running" if lead.ready else "starting",
            "step": self.step,
            "steps": self._config.train.steps,
            "restarts": self._restarts,
            "actors": [member.status() for member in self.members if member.health],
        }

    def tick(self) -> None:
        """Looks after everything once. Raises if the run cannot go on."""
        for member in self.members:
            for event in member.poll():
                if isinstance(event, dict):
                    self._progress(event)
                else:
                    logger.log(event[0], "%s", event[1])
        for member in self.members:
            if member.exit and member.exit.kind == "error" and member.exit.error:
                raise member.exit.error
        self._tend_core()
        if self.outcome is None:
            self._tend_generators()
            self._tend_server()
            self._introduce()

    def scale(self, count: int) -> None:
        """The newest generators leave first, each after handing in what it is playing."""
        placement = self._place(count)
        if placement.gpus != self._placement.gpus:
            raise UserError(f"{count} generators do not fit the way in which this run shares its GPUs")
        self._placement = placement
        while len(self._generators) < count:
            self._generators[f"generator in seat {len(self._generators)}"] = self._start_generator()
        while len(self._generators) > count:
            _, generator = self._generators.popitem()
            generator.stop()
            self._leaving.append(generator)

    def stop(self) -> None:
        """Has the learner write a checkpoint and end."""
        lead = self._core[-1]
        if not (self._training and lead.ready):
            self.outcome = "stopped"
        elif lead.stop_deadline is None:
            logger.info("Stopping after a checkpoint. A second Ctrl-C stops at once.")
            lead.stop()

    def close(self) -> None:
        for member in self.members:
            member.kill()

    def _place(self, generators: int) -> Placement:
        return place(self._config, generators, int(self._training), ray.cluster_resources().get("GPU", 0))

    def _start(self, kind: type[Actor], role: str, name: str) -> Member:
        return Member(kind, role, name, self._config, self._incarnation, self._placement)

    def _start_generator(self) -> Member:
        return self._start(GeneratorActor, "generator", f"generator-{next(self._serials)}")

    def _start_core(self) -> None:
        self._incarnation += 1
        self._progressed = time.monotonic()
        if self._training:
            self._core = [self._start(BufferActor, "buffer", "buffer"), self._start(LearnerActor, "learner", "learner")]
        else:
            self._core = [self._start(EvaluatingBufferActor, "buffer", "buffer")]

    def _progress(self, row: dict[str, Any]) -> None:
        self._report(row)
        self._progressed = time.monotonic()
        if row["kind"] == "train" and row["step"] > self._furthest:
            self._furthest = row["step"]
            serving = [seat for seat, m in self._generators.items() if m.health and m.health.version is not None]
            for part in (CORE, SERVER, *serving):
                self._budget.forgive(part)

    def _tend_core(self) -> None:
        lead, now = self._core[-1], time.monotonic()
        if lead.health and lead.health.version is not None:
            self.step = lead.health.version
        causes = [str(member.exit.error) for member in self._core if member.exit and member.exit.kind == "crash"]
        timeout = self._config.recovery.step_timeout
        if not (lead.ready and any(generator.ready for generator in self._generators.values())):
            self._progressed = now  # The start timeout is in force.
        elif lead.health and now - self._progressed > timeout:
            causes.append(
                f"the {lead.name} is still {lead.health.activity} after {timeout:g} s (recovery.step_timeout)"
            )

        if lead.exit and lead.exit.kind != "crash":
            self.outcome = lead.exit.kind
        elif lead.stop_deadline and (causes or now > lead.stop_deadline):
            logger.warning("No checkpoint could be written in time. The run will resume from the one before.")
            self.outcome = "stopped"
        elif causes:
            self._restarting(CORE, causes[0], "Going back to the last checkpoint")
            for member in self._core:
                member.kill()
            self._start_core()

    def _tend_generators(self) -> None:
        for seat, generator in self._generators.items():
            if generator.exit:
                self._restarting(seat, str(generator.exit.error), f"Replacing {generator.name}")
                self._retire(generator)
                self._generators[seat] = self._start_generator()
        for generator in list(self._leaving):
            if generator.exit or not generator.ready or time.monotonic() > (generator.stop_deadline or 0):
                self._retire(generator)
                self._leaving.remove(generator)

    def _tend_server(self) -> None:
        if self._server and (failure := self._server.failure()):
            self._restarting(SERVER, failure, "Restarting the environment's server")
            self._server.stop()
            self._server.start()

    def _introduce(self) -> None:
        """Tells every actor of the current buffer, once that can answer."""
        buffer = self._core[0]
        for member in self.members:
            if buffer.ready and member is not buffer and member.buffer is not buffer:
                member.handle.attach.remote(buffer.handle)
                member.buffer = buffer

    def _retire(self, generator: Member) -> None:
        generator.kill()
        if (buffer := self._core[0]).ready:  # Its leases would expire anyway; this hands them out at once.
            buffer.handle.call.remote("dismiss", generator.name)

    def _restarting(self, part: str, cause: str, remedy: str) -> None:
        self._budget.spend(part, cause)
        self._restarts += 1
        logger.warning("%s: %s", remedy, cause.strip().splitlines()[-1])
