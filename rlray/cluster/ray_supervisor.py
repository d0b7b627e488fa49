"""Connects the supervisor to Ray: gathers its observations, and carries out its decisions."""

import contextlib
import logging
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, assert_never

import ray
from ray.exceptions import RayError

from rlray.cluster import messages
from rlray.cluster.actor import Actor
from rlray.cluster.job_context import secret_values
from rlray.cluster.member import Member
from rlray.cluster.messages import ActorSpec, Decision, Mode, Observation, Poll, Survey
from rlray.cluster.metrics import RunMetrics
from rlray.cluster.placement import SETTLING_SECONDS, Placement, Reservation, on_the_drivers_node
from rlray.cluster.ray_internals import GCS_TIMEOUT
from rlray.cluster.resources import Need, fit_config
from rlray.cluster.roles import BufferActor, EvaluatingBufferActor, GeneratorActor, LearnerActor, TeacherActor
from rlray.cluster.supervisor import Supervisor
from rlray.config import Config, EnvConfig
from rlray.envs.openenv.server import Server
from rlray.errors import RunError
from rlray.host import call_with_deadline
from rlray.monitor.gauges import run_label
from rlray.monitor.logs import ACTORS_FOLDER, append_log

logger = logging.getLogger(__name__)
T = TypeVar("T")
TICK_SECONDS = 0.25
SURVEY_SECONDS = 2


class RemoteActor:
    """A running Ray actor. Looking at it never blocks, so a frozen actor cannot hold up the driver."""

    def __init__(
        self, actor_class: type[Actor], spec: ActorSpec, options: dict[str, Any], pickles: Any, *arguments: Any
    ) -> None:
        run_name = run_label(spec.config).rpartition("/")[2]
        options = options | {
            "name": f"{run_name}/{spec.name}",
            # Nothing looks an actor up by name. In a namespace of its own, it clashes with no predecessor or other run.
            "namespace": uuid.uuid4().hex,
            "max_concurrency": 10_000,
            # Recording the buffer's many small calls would cost it a tenth of its time.
            "enable_task_events": spec.name != "buffer",
        }
        remote_class: Any = ray.remote(**options)(actor_class)
        self.handle: Any = remote_class.remote(spec, *arguments)
        self.handle.await_kill.remote()
        self._work = self.handle.run.remote(secret_values(spec.config), pickles)
        self._health_check = self.handle.health.remote()

    def poll(self) -> Poll:
        """Takes the answer to the outstanding health check, if there is one, and sends the next."""
        health = None
        try:
            if not _has_arrived(self._health_check):
                return Poll()
            health = ray.get(self._health_check)
            returned = ray.get(self._work) if _has_arrived(self._work) else None
            self._health_check = self.handle.health.remote()
        except RayError as error:
            lines = str(error).strip().splitlines()
            return Poll(health, death=lines[-1] if lines else type(error).__name__)
        return Poll(health, returned)

    def kill(self) -> None:
        ray.kill(self.handle)


def _has_arrived(reference: Any) -> bool:
    arrived, _ = ray.wait([reference], timeout=0)
    return bool(arrived)


class RaySupervisor:
    """Runs a `Supervisor` on a real cluster and the real clock."""

    def __init__(
        self,
        config: Config,
        mode: Mode,
        claim: str,
        servers: list[Server],
        report: Callable[[dict[str, Any]], None],
        generators_env: EnvConfig | None = None,
        logs: Path | None = None,
        pickles: dict[str, bytes] | None = None,
    ) -> None:
        """`generators_env` takes the place of `config.env` for the generators, if they cannot reach `servers`.

        What the actors print is collected in the folder `logs`. `pickles` has the config's Python objects.
        """
        self._logs = logs
        self._pickles: Any = ray.put(pickles) if pickles else {}  # Ray then sends them to each node once.
        self._head_is_lost = False
        self._generators_env = generators_env
        self._placement = Placement(config, training=mode != "eval")
        self._needs = self._placement.needs
        self._config = fit_config(config, self._needs)
        self._servers = {server.url: server for server in servers}
        self._supervisor = Supervisor(self._config, mode, claim, self._placement.capacity, list(self._servers))
        self._report = report
        # An evaluation may use the folder of a run that is training, and its gauges would pass for that run's.
        self._metrics = RunMetrics(config) if mode == "train" else None
        self._actors: dict[str, RemoteActor] = {}
        self._learner_reservation: Reservation | None = None
        self._own_reservations: dict[str, Reservation] = {}
        self._surveyed_at = time.monotonic()

    @property
    def outcome(self) -> str | None:
        """`done` or `stopped`, once the run has ended."""
        return self._supervisor.outcome

    @property
    def members(self) -> list[Member]:
        return self._supervisor.members

    def status(self) -> dict[str, Any]:
        return self._supervisor.status()

    def start(self) -> None:
        self._carry_out(self._supervisor.start(time.monotonic()))

    def tick(self) -> None:
        """Waits a moment, and then updates the supervisor once. Raises if the run cannot go on."""
        time.sleep(TICK_SECONDS)
        now = time.monotonic()
        observation = self._from_head(partial(self._observe, now))
        self._keep_output(observation)
        self._carry_out(self._supervisor.update(observation, now))
        if self._metrics and self.outcome is None:
            self._metrics.refresh(self._supervisor.restarts, self.members)

    def scale(self, count: int) -> None:
        """Sets the number of generators. Raises UserError if they do not fit."""
        self._carry_out(self._supervisor.scale(count, self._from_head(self._placement.nodes), time.monotonic()))

    def stop(self) -> None:
        """Has the learner write a checkpoint and end."""
        self._carry_out(self._supervisor.stop(time.monotonic()))

    def close(self) -> None:
        if not self._head_is_lost:
            with contextlib.suppress(RunError):  # It must not hide how the run ended.
                self._from_head(self._release_all)

    def _from_head(self, function: Callable[[], T]) -> T:
        """Calls a function that asks Ray's head. Ray's own calls would wait for a frozen one for minutes."""
        try:
            return call_with_deadline(function, GCS_TIMEOUT)
        except TimeoutError:
            self._head_is_lost = True
            raise RunError(
                f"Ray's head (its GCS) has not answered for {GCS_TIMEOUT} s. Run the same command to resume."
            ) from None

    def _keep_output(self, observation: Observation) -> None:
        if self._logs is None:
            return
        for name, poll in observation.polls.items():
            if poll.health is not None:
                for stream, text in poll.health.output.items():
                    append_log(self._logs / ACTORS_FOLDER / f"{name}-{poll.health.pid}.{stream}", text)

    def _release_all(self) -> None:
        for name in list(self._actors):
            self._kill(name)
        if self._learner_reservation:
            self._learner_reservation.release()

    def peak_memory(self, name: str) -> dict[str, int]:
        """An actor's memory peaks, or nothing if it does not answer. This call blocks, so it is for an ended run."""
        try:
            answer = self._actors[name].handle.memory.remote()
            return dict(ray.get(answer, timeout=self._config.recovery.heartbeat_timeout))
        except RayError:
            return {}

    def _observe(self, now: float) -> Observation:
        polls = {name: actor.poll() for name, actor in self._actors.items()}
        learner_placed = self._learner_reservation is not None and self._learner_reservation.is_granted()
        failed_servers = {}
        for url, server in self._servers.items():
            failure = server.failure()
            if failure:
                failed_servers[url] = failure
        survey = None
        if now - self._surveyed_at >= SURVEY_SECONDS:
            self._surveyed_at = now
            survey = self._survey()
        return Observation(polls, learner_placed, failed_servers, survey)

    def _survey(self) -> Survey:
        # An actor that has answered has its resources, so Ray need not be asked about it.
        silent = self._own_reservations.keys() & {member.name for member in self.members if not member.health}
        unplaced = frozenset(name for name in silent if not self._own_reservations[name].is_granted())
        return Survey(self._placement.nodes(), unplaced)

    def _carry_out(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            match decision:
                case messages.RestartServer(url):
                    self._servers[url].close()
                    self._servers[url].start()
                case messages.ReportMetrics(row):
                    self._report(row)
                    if self._metrics:
                        self._metrics.record(row)
                case messages.Log(level, text):
                    logger.log(level, "%s", text)
                case messages.Fail(error):
                    raise error
                case _:
                    self._from_head(partial(self._carry_out_on_ray, decision))

    def _carry_out_on_ray(self, decision: messages.ClusterDecision) -> None:
        match decision:
            case messages.ReserveForLearner(nodes):
                self._reserve_for_learner(nodes)
            case messages.StartActor("buffer", spec):
                buffer_class = EvaluatingBufferActor if spec.mode == "eval" else BufferActor
                self._actors[spec.name] = RemoteActor(buffer_class, spec, on_the_drivers_node(), self._pickles)
            case messages.StartActor("learner", spec, rank):
                self._start_rank(spec, rank)
            case messages.StartActor("teacher", spec):
                self._start_alone(TeacherActor, spec, self._needs.teacher)
            case messages.StartActor(_, spec):
                self._start_generator(spec)
            case messages.StopActor(name):
                self._handle(name).stop.remote()
            case messages.KillActor(name):
                self._kill(name)
            case messages.AttachToBuffer(name):
                self._handle(name).attach.remote(self._handle("buffer"))
            case messages.SetReceivers(names):
                self._handle("learner").set_receivers.remote({name: self._handle(name) for name in names})
            case messages.SetTeachers(name, teachers):
                self._handle(name).set_teachers.remote({teacher: self._handle(teacher) for teacher in teachers})
            case messages.StartEngine(name):
                self._handle(name).start_engine.remote()
            case messages.DismissGenerator(name, cause_of_death):
                self._handle("buffer").call.remote("dismiss", name, cause_of_death)
            case _:
                assert_never(decision)

    def _handle(self, name: str) -> Any:
        return self._actors[name].handle

    def _reserve_for_learner(self, nodes: list[str]) -> None:
        if self._learner_reservation:
            self._learner_reservation.release()
        self._learner_reservation = Reservation(self._needs.rank, self._needs.ranks, nodes)
        if nodes:  # They are known to be free, and the generators do not start before this is granted.
            self._learner_reservation.wait(SETTLING_SECONDS)

    def _start_rank(self, spec: ActorSpec, rank: int) -> None:
        assert self._learner_reservation is not None
        # Ray resolves this reference before it creates the actor, so the driver does not wait for rank 0.
        rendezvous_address = self._handle("learner").address.remote() if rank else None
        options = self._learner_reservation.actor_options(rank)
        self._actors[spec.name] = RemoteActor(LearnerActor, spec, options, self._pickles, rank, rendezvous_address)

    def _start_generator(self, spec: ActorSpec) -> None:
        if self._generators_env is not None:
            spec = replace(spec, config=spec.config.model_copy(update={"env": self._generators_env}))
        self._start_alone(GeneratorActor, spec, self._needs.generator)

    def _start_alone(self, actor_class: type[Actor], spec: ActorSpec, need: Need) -> None:
        reservation = Reservation(need)
        self._own_reservations[spec.name] = reservation
        self._actors[spec.name] = RemoteActor(actor_class, spec, reservation.actor_options(), self._pickles)

    def _kill(self, name: str) -> None:
        self._actors.pop(name).kill()
        if name in self._own_reservations:
            self._own_reservations.pop(name).release()
