"""A fake cluster for the supervisor's tests. Its clock, nodes and actors are simulated, and Ray is not involved.

It takes the place of `RaySupervisor`, and asserts that each decision is one that a real cluster could carry out.
"""

from dataclasses import dataclass, field, replace

from rlray import Config
from rlray.cluster import messages
from rlray.cluster.messages import ActorSpec, Exit, Health, Observation, Poll, State, Survey
from rlray.cluster.resources import Capacity, Node, needs_of
from rlray.cluster.supervisor import Supervisor

SERVER = "http://127.0.0.1:1"
STEPS = 100
HEARTBEAT_TIMEOUT = 10
START_TIMEOUT = 100
PROGRESS_TIMEOUT = 500
STOP_TIMEOUT = 20


@dataclass
class FakeReservation:
    gpus: float
    count: int = 1
    pinned: list[str] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    """The node of each bundle, once the reservation is granted."""


@dataclass
class FakeActor:
    role: str
    spec: ActorSpec
    rank: int
    reservation: FakeReservation | None
    node: str | None = None
    state: State = field(default_factory=lambda: State("starting"))
    events: list = field(default_factory=list)
    answer: Health | None = None
    """The answer to the outstanding health check. It is made as early as possible, so it is as stale as can be."""
    returned: Exit | None = None
    dead: bool = False
    frozen: bool = False
    buffer: "FakeActor | None" = None
    receivers: list[str] = field(default_factory=list)
    teachers: list[str] = field(default_factory=list)
    may_start_engine: bool = False
    asked_to_stop: bool = False
    transferring: bool = False
    progress: int = 0

    def poll(self):
        if self.dead:
            return Poll(death="killed")
        if self.frozen or self.node is None:
            return Poll()
        health = self.answer or self._health()
        self.answer = self._health()
        return Poll(health, self.returned)

    def _health(self):
        events = self.events
        self.events = []
        self.progress += self.transferring
        return Health(1, self.node, "", self.state, events, self.progress)


class FakeCluster:
    def __init__(self, gpus=(0,), mode="train", stuck=(), **settings):
        """The nodes are `a`, `b` and so on, with these numbers of GPUs. The buffer runs on none of them."""
        recovery = {
            "heartbeat_timeout": HEARTBEAT_TIMEOUT,
            "start_timeout": START_TIMEOUT,
            "progress_timeout": PROGRESS_TIMEOUT,
            "stop_timeout": STOP_TIMEOUT,
        }
        settings["recovery"] = recovery | settings.get("recovery", {})
        settings["train"] = {"steps": STEPS} | settings.get("train", {})
        self.config = Config(**({"model": "model", "output": "run", "env": {"url": SERVER}} | settings))
        self.now = 0
        self.nodes = {}
        for name, count in zip("abcd", gpus, strict=False):
            self.add_node(name, count)
        self.taken_nodes = set()
        """The nodes that another job has filled since the run started."""
        self.stuck = set(stuck)
        """The names of the actors that answer health checks but do no work."""
        self.actors = {}
        self.failed_servers = {}
        self.learner_reservation = None
        self.checkpoint_step = 0
        self.decisions = []
        self.rows = []
        self.log = []
        self.error = None
        self.needs = needs_of(self.config, self._node_list(), training=mode != "eval")
        capacity = Capacity(self.config, self.needs, self._node_list())
        self.supervisor = Supervisor(self.config, mode, "claim", capacity, [SERVER])
        self._carry_out(self.supervisor.start(self.now))

    @property
    def ended(self):
        return self.supervisor.outcome is not None or self.error is not None

    def with_role(self, role):
        return [actor for actor in self.actors.values() if actor.role == role]

    def names(self, role):
        return [actor.spec.name for actor in self.with_role(role)]

    def decided(self, kind):
        return [decision for decision in self.decisions if isinstance(decision, kind)]

    def run(self, seconds=10):
        """Lets time pass, with an update each second and a survey every other. Ten seconds let a run start."""
        for _ in range(seconds):
            if self.ended:
                break
            self.now += 1
            self._place()
            for actor in self.actors.values():
                self._work(actor)
            self._carry_out(self.supervisor.update(self._observe(), self.now))
        return self

    def train_step(self):
        """Has the ranks finish a step, and the buffer queue its metrics row."""
        step = self.actors["learner"].state.version + 1
        self.actors["buffer"].events.append({"kind": "train", "step": step})
        for rank in self.with_role("learner"):
            rank.state = replace(rank.state, version=step)
            if step == STEPS:
                rank.returned = Exit("done")

    def scale(self, count):
        self._carry_out(self.supervisor.scale(count, self._node_list(), self.now))

    def stop(self):
        self._carry_out(self.supervisor.stop(self.now))

    def add_node(self, name, gpus):
        self.nodes[name] = Node(name, 0.1, gpus)  # Ten actors' worth of CPU, which keeps the layouts small.

    def remove_node(self, name):
        del self.nodes[name]
        for actor in self.actors.values():
            if actor.node == name:
                actor.dead = True
        for reservation in self._reservations():
            if name in reservation.nodes:
                reservation.nodes = []

    def _node_list(self):
        return list(self.nodes.values())

    def _placed_alone(self):
        return [actor for actor in self.actors.values() if actor.role in ("generator", "teacher")]

    def _reservations(self):
        reservations = [actor.reservation for actor in self._placed_alone()]
        if self.learner_reservation:
            reservations.insert(0, self.learner_reservation)
        return reservations

    def _place(self):
        for reservation in self._reservations():
            if not reservation.nodes:
                reservation.nodes = self._find_nodes(reservation)
        for actor in self.actors.values():
            if actor.node is None and actor.reservation.nodes:
                actor.node = actor.reservation.nodes[actor.rank]

    def _find_nodes(self, wanted):
        """A node for each bundle, or nothing if one does not fit. Only GPUs are counted."""
        free = {name: node.gpus for name, node in self.nodes.items() if name not in self.taken_nodes}
        for reservation in self._reservations():
            for name in reservation.nodes:
                if name in free:
                    free[name] -= reservation.gpus
        found = []
        for index in range(wanted.count):
            candidates = [wanted.pinned[index]] if wanted.pinned else list(free)
            fitting = [name for name in candidates if name in free and free[name] >= wanted.gpus - 1e-6]
            if not fitting:
                return []
            free[fitting[0]] -= wanted.gpus
            found.append(fitting[0])
        return found

    def _work(self, actor):
        if actor.node is None or actor.dead or actor.frozen or actor.returned or actor.spec.name in self.stuck:
            return
        if actor.role == "buffer":
            actor.state = State("holding groups", ready=True)
        elif actor.role == "teacher":
            actor.state = State("scoring", ready=True)
        elif actor.role == "generator":
            self._work_as_generator(actor)
        elif self.actors["learner"].asked_to_stop:
            actor.returned = Exit("stopped")
        elif actor.buffer and not actor.state.ready:
            actor.state = State("waiting for a batch", ready=True, version=self.checkpoint_step)

    def _work_as_generator(self, generator):
        if not generator.state.checked:
            if generator.buffer or not generator.spec.checks:
                generator.state = State("starting its engine", checked=True)
        elif generator.state.ready and generator.asked_to_stop:
            generator.returned = Exit("stopped")
        elif generator.may_start_engine or not self.needs.generator.shares_gpu:
            version = self.actors["learner"].state.version if "learner" in self.actors else 0
            generator.state = State("running episodes", ready=True, version=version, checked=True)

    def _observe(self):
        polls = {name: actor.poll() for name, actor in self.actors.items()}
        learner_placed = bool(self.learner_reservation and self.learner_reservation.nodes)
        survey = None
        if self.now % 2 == 0:
            unplaced = [actor.spec.name for actor in self._placed_alone() if not actor.reservation.nodes]
            survey = Survey(self._node_list(), frozenset(unplaced))
        return Observation(polls, learner_placed, dict(self.failed_servers), survey)

    def _carry_out(self, decisions):
        for decision in decisions:
            assert self.error is None, "a decision came after Fail"
            self.decisions.append(decision)
            match decision:
                case messages.ReserveForLearner(nodes):
                    assert not self.with_role("learner")
                    self.learner_reservation = FakeReservation(self.needs.rank.gpus, self.needs.ranks, nodes)
                case messages.StartActor(role, spec, rank):
                    self._start(role, spec, rank)
                case messages.StopActor(name):
                    self.actors[name].asked_to_stop = True
                case messages.KillActor(name):
                    del self.actors[name]
                case messages.AttachToBuffer(name):
                    assert self.actors["buffer"].state.ready
                    self.actors[name].buffer = self.actors["buffer"]
                case messages.SetReceivers(names):
                    assert all(self.actors[name].state.ready for name in names)
                    self.actors["learner"].receivers = names
                case messages.SetTeachers(name, teachers):
                    assert all(self.actors[teacher].state.ready for teacher in teachers)
                    self.actors[name].teachers = teachers
                case messages.StartEngine(name):
                    self.actors[name].may_start_engine = True
                case messages.DismissGenerator(name):
                    assert self.actors["buffer"].state.ready
                    assert name not in self.actors
                case messages.RestartServer(url):
                    del self.failed_servers[url]
                case messages.ReportMetrics(row):
                    self.rows.append(row)
                case messages.Log(_, text):
                    self.log.append(text)
                case messages.Fail(error):
                    self.error = error

    def _start(self, role, spec, rank):
        assert spec.name not in self.actors
        if role == "buffer":
            actor = FakeActor(role, spec, rank, reservation=None, node="driver")
        elif role == "learner":
            assert rank == 0 or "learner" in self.actors
            actor = FakeActor(role, spec, rank, self.learner_reservation)
        else:
            actor = FakeActor(role, spec, rank, FakeReservation(spec.gpus))
        self.actors[spec.name] = actor
