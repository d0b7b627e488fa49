"""Drives the buffer through any order of events. The generators and the learner here are simulated."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rlray import Config
from rlray.buffer.buffer import Buffer
from rlray.buffer.messages import BufferState, Heartbeat, Result
from rlray.envs.tasks import RunTasks
from rlray.weights.update import PolicyVersion, WeightUpdate

STEPS = 7
HELD_OUT = 3
TIMEOUT = 10
slots = st.integers(0, 2)


@dataclass
class SimulatedGenerator:
    name: str
    serving: PolicyVersion | None = None
    loading: PolicyVersion | None = None
    running: dict = field(default_factory=dict)
    """For each lease: the lease, and every set of weights that was served while it was held."""


class Run(RuleBasedStateMachine):
    @initialize(
        staleness=st.integers(0, 3),
        groups=st.integers(1, 3),
        every=st.integers(1, 4),
        warm=st.integers(0, 4),
        uses=st.integers(1, 3),
        replay=st.sampled_from(["oldest", "sampled"]),
        replace_flat=st.booleans(),
        train_seconds=st.sampled_from([0, 1]),
    )
    def start(self, staleness, groups, every, warm, uses, replay, replace_flat, train_seconds):
        self.usual_train_seconds = train_seconds
        """A learner that takes no time has generators run as far ahead as they may."""
        train = {"steps": STEPS, "groups_per_step": groups, "group_size": 2, "max_staleness": staleness}
        self.config = Config(
            model="model",
            output="run",
            env={"url": "http://127.0.0.1:1"},
            train=train | {"max_uses": uses, "replay": replay},
            loss={"replace_flat": replace_flat},
            eval={"tasks": HELD_OUT, "every": every},
            recovery={"heartbeat_timeout": TIMEOUT},
        )
        self.names = map(str, itertools.count())
        self.now = 0
        self.restart_id = 0
        self.generators = [SimulatedGenerator(next(self.names)) for _ in range(3)]
        self.saved = BufferState()
        self.batches = []
        self.evaluated = set()
        self.weights = [PolicyVersion(0, 0)]  # The surviving history: which restart made each version.
        self.late = []
        self.seeds = {}
        self.failures = 0
        self.restore()
        for _ in range(warm):
            self.round()

    @rule()
    def restore(self):
        self.restart_id += 1
        step = self.saved.step
        del self.batches[step:], self.weights[step + 1 :]
        self.evaluated = {version for version in self.evaluated if version <= step}
        self.delivered = []
        self.steps = dict(self.saved.steps)
        self.accepted = {result.group_id for result in self.saved.results}
        tasks = RunTasks(self.config)
        self.buffer = Buffer(self.config, tasks.training, tasks.evaluation, self.restart_id)
        self.buffer.restore(self.saved, branch=False)
        for version in range(step + 1):
            if version == step or self.due(version):
                self.publish(version)

    def due(self, version):
        return version % self.config.eval.every == 0 and version not in self.evaluated

    def publish(self, version):
        # An update's refs say which weights it really holds.
        self.buffer.publish(
            WeightUpdate(PolicyVersion(self.restart_id, version), [self.weights[version]]), self.due(version)
        )

    @rule(slot=slots, capacity=st.integers(0, 9), reply_arrives=st.sampled_from([True, True, True, False]))
    def heartbeat(self, slot, capacity, reply_arrives):
        generator = self.generators[slot]
        assignment = self.buffer.heartbeat(
            Heartbeat(generator.name, generator.serving, generator.loading, frozenset(generator.running), capacity),
            self.now,
        )
        for lease in assignment.leases:
            assert self.seeds.setdefault((lease.evaluation, lease.group_id), lease.seeds) == lease.seeds
            assert lease.evaluation or self.steps.setdefault(lease.group_id, lease.step) == lease.step <= STEPS
        if not reply_arrives:
            return
        self.late += [generator.running.pop(revoked) for revoked in assignment.revoked]
        generator.running |= {lease.id: (lease, {generator.loaded}) for lease in assignment.leases}
        if assignment.weights:
            assert generator.loading is None
            generator.loading = assignment.weights.version
            generator.fetched = assignment.weights.refs[0]

    @rule(slot=slots)
    def finish_loading(self, slot):
        generator = self.generators[slot]
        if generator.loading:
            generator.serving = generator.loading
            generator.loading = None
            generator.loaded = generator.fetched
            for _, served in generator.running.values():
                served.add(generator.loaded)

    @rule(slot=slots, which=st.integers(0, 9), fails=st.sampled_from([False, False, False, True]))
    def finish_group(self, slot, which, fails):
        generator = self.generators[slot]
        if generator.running:
            lease, served = running = generator.running.pop(list(generator.running)[which % len(generator.running)])
            fails = fails and not lease.evaluation and self.failures < 10
            self.failures += fails
            self.submit(lease, served, fails)
            self.late.append(running)

    def submit(self, lease, served, fails=False):
        versions = [version.number for version in served]
        result = Result(
            lease.group_id,
            "failed" if fails else None,
            (min(versions), max(versions)),
            1.0,
            served,
            flat=lease.group_id % 4 == 1,
        )
        accepted = self.buffer.submit(lease.id, result, self.now)
        if accepted and lease.evaluation:
            assert served == {self.weights[lease.step]}
        elif accepted:
            assert lease.group_id not in self.accepted
            self.accepted.add(lease.group_id)
        return accepted

    @precondition(lambda self: self.late)
    @rule(which=st.integers(0, 99))
    def a_duplicate_or_late_result_is_refused(self, which):
        assert not self.submit(*self.late[which % len(self.late)])

    @rule(seconds=st.sampled_from([1, TIMEOUT + 1]))
    def time_passes(self, seconds):
        self.now += seconds
        self.buffer.expire(self.now)

    @rule(slot=slots, noticed=st.booleans())
    def replace_generator(self, slot, noticed):
        if noticed:
            self.buffer.dismiss(self.generators[slot].name)
        self.generators[slot] = SimulatedGenerator(next(self.names))

    @rule(checkpoint=st.booleans(), train_seconds=st.sampled_from([0, 0.7, 30]))
    def learn(self, checkpoint, train_seconds):
        step = len(self.batches) + 1
        batch = None
        if step <= STEPS:
            self.delivered += [result.group_id for result in self.buffer.deliver(self.now)]
            if self.buffer.has_batch():
                batch = self.buffer.finish_step(step, train_seconds, self.now)
                assert sorted(self.delivered) == [result.group_id for result in batch.results]
                self.delivered = []
        for finished in self.buffer.take_evaluations():
            evaluation = finished.metrics()
            assert evaluation["tasks"] == HELD_OUT
            assert evaluation["step"] not in self.evaluated
            self.evaluated.add(evaluation["step"])
        if batch:
            self.batches.append(batch)
            self.weights.append(PolicyVersion(self.restart_id, step))
            self.publish(step)
        if checkpoint:
            self.saved = self.buffer.state()

    @rule()
    def round(self):
        """Everything works for a moment."""
        for slot, generator in enumerate(self.generators):
            self.heartbeat(slot, 4, True)
            self.finish_loading(slot)
            self.heartbeat(slot, 4, True)
            while generator.running:
                self.finish_group(slot, 0, False)
        self.learn(False, self.usual_train_seconds)

    @invariant()
    def nothing_is_lost_or_counted_twice(self):
        state = self.buffer.state()
        closed = [r.group_id for batch in self.batches for r in batch.results + batch.rejected if len(r.steps) < 2]
        assert Counter([*closed, *state.steps]) == Counter(range(state.cursor))

    @invariant()
    def batches_are_complete_fresh_and_from_surviving_weights(self):
        for batch in self.batches:
            assert len(batch.results) == self.config.train.groups_per_step
            allowed = self.weights[max(0, batch.step - 1 - self.config.train.max_staleness) : batch.step]
            assert all(result.problem is None and result.group <= set(allowed) for result in batch.results)

    @invariant()
    def a_group_knows_its_uses_and_has_no_more_than_it_may(self):
        uses = defaultdict(list)
        for batch in self.batches:
            for result in batch.results:
                uses[result.group_id].append(batch.step)
                assert list(result.steps) == uses[result.group_id] == sorted(set(result.steps))
                assert len(result.steps) <= self.config.train.max_uses
                assert not (result.flat and self.config.loss.replace_flat)
        assert all(list(result.steps) == uses[result.group_id] for result in self.buffer.state().results)

    def teardown(self):
        """No deadlock: once the faults stop, the run ends."""
        if not hasattr(self, "buffer"):
            return
        self.time_passes(TIMEOUT + 1)
        for _ in range(10 * STEPS):
            self.round()
        assert len(self.batches) == STEPS
        assert not self.buffer.state().steps
        assert self.evaluated == set(range(0, STEPS + 1, self.config.eval.every))
        self.nothing_is_lost_or_counted_twice()
        self.batches_are_complete_fresh_and_from_surviving_weights()


TestRun = Run.TestCase
TestRun.settings = settings(derandomize=True, database=None, deadline=None, max_examples=400, stateful_step_count=80)
