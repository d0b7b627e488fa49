"""One simulated run under seeded faults. The supervisor, the buffer, the writer and the run's folder are real."""

import contextlib
import io
import itertools
import json
import logging
import random
from collections import Counter
from dataclasses import replace

import pyarrow.parquet as pq

from rlray.cluster import messages
from rlray.cluster.messages import Exit, State
from rlray.patching import replaced
from rlray.store import run_folder
from rlray.store.checkpoints import by_step
from rlray.store.run_folder import RunFolder
from tests.cluster.fake_cluster import HEARTBEAT_TIMEOUT, PROGRESS_TIMEOUT, FakeCluster
from tests.simulation.actors import BufferProcess, GeneratorProcess, LearnerProcess
from tests.simulation.disk import Place, Storage, Torn

STEPS = 16
# Each kind of fault, with its relative frequency.
FAULTS = {
    "kill generator": 4,
    "kill learner": 2,
    "kill buffer": 2,
    "kill driver": 1,
    "freeze generator": 3,
    "freeze learner": 1,
    "freeze buffer": 1,
    "lose request": 3,
    "lose reply": 3,
    "delay request": 3,
    "lose dismissal": 1,
    "tear write": 4,
    "damage checkpoint": 1,
    "resume with other settings": 1,
}
# A recovery has to be quicker than the supervisor's last resort, which would hide a stall.
RECOVERY_SECONDS = PROGRESS_TIMEOUT - 50


class Cluster(FakeCluster):
    """The actors of one driver. Unlike its base class's, they do the run's work."""

    def __init__(self, simulation):
        self.simulation = simulation
        self.rng = simulation.rng
        self.late_requests = []
        self.loses_dismissal = False
        super().__init__(**simulation.settings)

    @property
    def learner(self):
        """Rank 0's process, if it has restored the run."""
        return self.actors["learner"].process

    def _start(self, role, spec, rank):
        super()._start(role, spec, rank)
        self.actors[spec.name].process = None
        self.actors[spec.name].thaws_at = None

    def _answers(self, actor):
        return actor is not None and self.actors.get(actor.spec.name) is actor and not actor.dead and not actor.frozen

    def _work(self, actor):
        if actor.frozen and actor.thaws_at == self.now:
            actor.frozen = False
        if actor.node is None or not self._answers(actor) or actor.returned:
            return
        try:
            if actor.role == "buffer":
                self._work_as_buffer(actor)
            elif actor.role == "generator":
                self._generate(actor)
            elif actor.rank == 0:
                self._learn(actor)
        except Torn:
            actor.dead = True

    def _work_as_buffer(self, actor):
        if actor.process is None:
            actor.process = BufferProcess(actor.spec, lambda row: actor.events.append(row))
        service = actor.process
        for request in [each for each in self.late_requests if each[0] <= self.now]:
            self.late_requests.remove(request)
            service.heartbeat(*request[1:], self.now)
        while service.writes and self.rng.random() < 0.8:
            service.write_one()
        actor.state = State(
            "holding", ready=True, writing=bool(service.writes), killers=service.buffer.suspects.killers
        )

    def _learn(self, actor):
        ranks = self.with_role("learner")
        if not self._answers(actor.buffer) or not all(map(self._answers, ranks)):
            return
        if actor.process is None:
            actor.process = LearnerProcess(actor.spec, actor.buffer.process, self.simulation.new_id)
        learner = actor.process
        if learner.publishing and self.rng.random() < 0.7:
            learner.finish_publishing()
        if learner.saving and self.rng.random() < 0.6:
            learner.finish_saving()
        if learner.train(self.now):
            learner.check_ledger()
        for rank in ranks:
            rank.state = State("training", ready=True, version=learner.step)
        if learner.is_done:
            actor.returned = Exit("done")

    def _generate(self, actor):
        if not actor.state.ready:
            self._work_as_generator(actor)
            actor.process = GeneratorProcess(actor.spec.name)
            return
        generator = actor.process
        if generator.loading and self.rng.random() < 0.7:
            generator.finish_loading()
        for lease_id, (lease, _) in list(generator.running.items()):
            if self.rng.random() < 0.6:
                fate = None if lease.evaluation or lease.error else self.simulation.fate(lease.task)
                if fate == "kills":
                    actor.dead = True
                    return
                generator.finish_group(lease_id, fails=fate == "fails")
        actor.state = replace(actor.state, version=generator.serving.number if generator.serving else None)

        heartbeat, results = generator.heartbeat(self.config.generators.max_episodes)
        accident = generator.accidents.pop() if generator.accidents else None
        if accident == "delay request":
            self.late_requests.append((self.now + self.rng.randint(1, 3 * HEARTBEAT_TIMEOUT), heartbeat, results))
        elif accident != "lose request" and self._answers(actor.buffer):
            assignment = actor.buffer.process.heartbeat(heartbeat, results, self.now)
            if accident != "lose reply":
                generator.take(assignment)

    def _carry_out(self, decisions):
        for decision in decisions:
            super()._carry_out([decision])
            if isinstance(decision, messages.DismissGenerator):
                buffer = self.actors["buffer"]
                if self._answers(buffer) and not self.loses_dismissal:
                    buffer.process.buffer.dismiss(decision.name, decision.cause_of_death)
                self.loses_dismissal = False


class Simulation:
    def __init__(self, seed):
        self.seed = seed
        self.rng = rng = random.Random(seed)
        self.storage = Storage(rng, is_bucket=rng.random() < 0.5)
        self.new_id = itertools.count(1).__next__
        self.faults = Counter()
        self.during_recovery = 0
        """How many faults came before the run had recovered from the one before."""
        self.furthest_step = 0
        self.has_bad_tasks = rng.random() < 0.3
        self.settings = {
            "train": {"steps": STEPS, "max_uses": rng.choice([1, 1, 2])} | self._changeable_settings(),
            "eval": {"tasks": 5, "every": rng.randint(3, 8)},
            "checkpoint": {"every": rng.randint(1, 5), "keep": 2},
            "generators": {"count": rng.randint(1, 3), "max_episodes": rng.choice([4, 12])},
            "learner": {"workers": rng.randint(1, 2), "stream": rng.random() < 0.7},
            "recovery": {"max_restarts": 20},
        }

    def _changeable_settings(self):
        rng = self.rng
        return {
            "groups_per_step": rng.randint(1, 3),
            "group_size": rng.randint(2, 3),
            "max_staleness": rng.randint(0, 3),
        }

    def fate(self, task):
        """Whether a task always `fails`, always `kills` its generator, or works."""
        return {0: "kills", 1: "fails", 2: "fails"}.get(task.seed % 40) if self.has_bad_tasks else None

    def run(self):
        """Trains to the end under bursts of faults, and raises an AssertionError if a promise is broken."""
        logger = logging.getLogger("rlray")
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(run_folder, locate=lambda where: Place(self.storage, "run")))
            stack.enter_context(replaced(logger, propagate=False, handlers=[logging.NullHandler()]))
            self.folder = RunFolder("run")
            self._start_driver()
            while not self.cluster.ended:
                self._burst()
                self._recover()
            self._check_records()
        return self

    def _start_driver(self):
        while True:
            self.cluster = Cluster(self)
            with contextlib.suppress(Torn), RunFolder("run").driving(self.cluster.config):
                return

    def _pass(self, seconds):
        self.cluster.run(seconds)
        assert self.cluster.error is None, f"the run ended: {self.cluster.error}"
        if self.cluster.learner:
            self.furthest_step = max(self.furthest_step, self.cluster.learner.step)

    def _burst(self):
        """Injects up to four faults: at once, or each while the run recovers from the one before."""
        self._pass(self.rng.randint(0, 3))
        for number in range(self.rng.randint(1, 4)):
            if self.cluster.ended:
                return
            (fault,) = self.rng.choices(list(FAULTS), list(FAULTS.values()))
            if self._inject(fault):
                self.faults[fault] += 1
                self.during_recovery += number > 0
            self._pass(self.rng.choice([0, 1, 2, 4, HEARTBEAT_TIMEOUT + 1]))
            if self.cluster.learner:
                self.cluster.learner.check_ledger()

    def _recover(self):
        step = self.furthest_step
        for _ in range(RECOVERY_SECONDS):
            if self.cluster.ended or self.furthest_step > step:
                return
            self._pass(1)
        raise AssertionError(f"the run has stalled at step {step}")

    def _inject(self, fault):
        """Returns False if the run is in no state to suffer this fault."""
        cluster = self.cluster
        action, _, role = fault.partition(" ")
        if fault == "kill driver":
            self._start_driver()
        elif fault == "resume with other settings":
            self.settings["train"] |= self._changeable_settings()
            self._start_driver()
        elif fault == "damage checkpoint":
            return self._damage_checkpoint()
        elif fault == "tear write":
            if self.storage.fuse is not None:
                return False
            self.storage.fuse = self.rng.randint(0, 12)
        elif fault == "lose dismissal":
            cluster.loses_dismissal = True
            return self._inject("kill generator")
        elif action in ("kill", "freeze"):
            victims = [actor for actor in cluster.with_role(role) if not actor.dead]
            if not victims:
                return False
            victim = self.rng.choice(victims)
            victim.dead = action == "kill"
            victim.frozen = action == "freeze"
            victim.thaws_at = self.rng.choice([None, cluster.now + self.rng.randint(1, HEARTBEAT_TIMEOUT + 3)])
        else:
            generators = [actor.process for actor in cluster.with_role("generator") if actor.state.ready]
            if not generators:
                return False
            self.rng.choice(generators).accidents += [fault] * self.rng.choice([1, 1, HEARTBEAT_TIMEOUT + 2])
        return True

    def _damage_checkpoint(self):
        """A power cut leaves a file of the newest checkpoint short. An earlier one has to be intact."""
        checkpoints = self.folder.checkpoints.all()
        if len(checkpoints) < 2 or checkpoints[-2].damage():
            return False
        file = checkpoints[-1].location / self.rng.choice(["weights", "ledger.json", "groups.parquet"])
        if file.read() is None:
            return False
        self.storage.files[file.key] = file.read()[:-1]
        self._start_driver()
        return True

    def _check_records(self):
        """The files agree with what the final weights were really trained on."""
        self.storage.fuse = None
        folder = self.folder
        assert self.cluster.supervisor.outcome == "done"
        history = json.loads((folder.checkpoints.intact(STEPS).location / "weights").read())
        rows = folder.metrics()
        assert [row["step"] for row in rows if row["kind"] == "train"] == list(range(1, STEPS + 1)), "a step's row"
        evaluated = sorted({*range(0, STEPS, self.settings["eval"]["every"]), STEPS})
        assert sorted(row["step"] for row in rows if row["kind"] == "eval") == evaluated, "an evaluation's row"

        uses = {}
        for step, file in by_step(folder.root / "trajectories").items():
            table = pq.read_table(io.BytesIO(file.read()))
            in_file = dict(zip(table["group_id"].to_pylist(), table["steps"].to_pylist(), strict=True))
            assert sorted(in_file) == sorted(history[step]["closed"]), "a step's file has other groups than it trained"
            uses |= in_file
        trained = sorted((group_id, step) for step, entry in enumerate(history) for group_id in entry["trained"])
        assert sorted((group_id, step) for group_id, steps in uses.items() for step in steps) == trained, "uses differ"

        for step in evaluated:
            table = pq.read_table(io.BytesIO(folder.evaluations(step).read()))
            used = {
                each for extras in table["extras"].drop_null().to_pylist() for each in json.loads(extras)["weights"]
            }
            assert used == {history[step]["id"]}, "an evaluation ran on other weights"
        for step, snapshot in by_step(folder.snapshots).items():
            assert json.loads((snapshot / "weights").read()) == history[: step + 1], "a snapshot was undone"


def simulate(faults, first_seed=0):
    """Yields finished simulations of successive seeds, until they have had that many faults in all."""
    for seed in itertools.count(first_seed):
        try:
            simulation = Simulation(seed).run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        yield simulation
        faults -= simulation.faults.total()
        if faults <= 0:
            return
