"""Drives the supervisor through any order of faults and requests. The cluster here is a fake, with a simulated clock.

The fake also asserts that each decision can be carried out, for instance that it names a live actor.
"""

import contextlib
import itertools
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rlray import RunError, UserError
from rlray.cluster.messages import Exit, StartActor
from tests.cluster.fake_cluster import SERVER, FakeCluster

choices = st.integers(0, 7)
# Seconds that pass after an event. With none, several events fall into one update.
pauses = st.sampled_from([0, 1, 2, 3, 12])
START_TIMEOUT = 40
# The longest deadline, and then time for a move of the learner and a start.
RECOVERY_SECONDS = START_TIMEOUT + 30


class SupervisedRun(RuleBasedStateMachine):
    cluster = None

    @initialize(
        gpus=st.sampled_from([(1, 1, 1), (2, 2), (4,)]),
        ranks=st.integers(1, 2),
        generator_gpus=st.sampled_from([0.5, 1]),
        count=st.sampled_from([1, "auto"]),
        wait=st.sampled_from([0, 2 * START_TIMEOUT]),
        max_restarts=st.sampled_from([1, 100, 100]),
        seconds=pauses,
    )
    def start(self, gpus, ranks, generator_gpus, count, wait, max_restarts, seconds):
        self.cluster = FakeCluster(
            gpus,
            learner={"workers": ranks},
            generators={"count": count, "gpus": generator_gpus},
            cluster={"wait": wait},
            recovery={"max_restarts": max_restarts, "start_timeout": START_TIMEOUT, "progress_timeout": 10**6},
        )
        self.node_names = (f"new-{number}" for number in itertools.count())
        self.faults = 0
        self.wanted_count = None
        self.stop_requested = False
        self.cluster.run(seconds)

    def is_training(self):
        core = [self.cluster.actors["buffer"], *self.cluster.with_role("learner")]
        return all(actor.state.ready and not (actor.dead or actor.frozen or actor.returned) for actor in core)

    @rule(seconds=st.sampled_from([1, 5, 40]))
    def wait(self, seconds):
        self.cluster.run(seconds)

    @precondition(lambda self: not self.cluster.ended and self.is_training())
    @rule(seconds=pauses)
    def train_step(self, seconds):
        self.cluster.train_step()
        self.cluster.run(seconds)

    @rule(choice=choices, fault=st.sampled_from(["kill", "freeze", "raise"]), seconds=pauses)
    def harm_actor(self, choice, fault, seconds):
        placed = [actor for actor in self.cluster.actors.values() if actor.node]
        actor = placed[choice % len(placed)]
        if fault == "kill":
            actor.dead = True
        elif fault == "freeze":
            actor.frozen = True
        else:
            actor.returned = actor.returned or Exit("crash", RunError("an injected fault"))
        self.faults += 1
        self.cluster.run(seconds)

    @rule(seconds=pauses)
    def fail_server(self, seconds):
        self.cluster.failed_servers[SERVER] = "an injected fault"
        self.faults += 1
        self.cluster.run(seconds)

    @precondition(lambda self: self.cluster.nodes)
    @rule(choice=choices, seconds=pauses)
    def remove_node(self, choice, seconds):
        name = list(self.cluster.nodes)[choice % len(self.cluster.nodes)]
        self.faults += sum(actor.node == name for actor in self.cluster.actors.values())
        self.cluster.remove_node(name)
        self.cluster.run(seconds)

    @precondition(lambda self: len(self.cluster.nodes) < 4)
    @rule(gpus=st.integers(1, 2), seconds=pauses)
    def add_node(self, gpus, seconds):
        self.cluster.add_node(next(self.node_names), gpus)
        self.cluster.run(seconds)

    @precondition(lambda self: not self.cluster.ended)
    @rule(count=st.integers(1, 4), seconds=pauses)
    def scale(self, count, seconds):
        with contextlib.suppress(UserError):
            self.cluster.scale(count)
            self.wanted_count = count
        self.cluster.run(seconds)

    @precondition(lambda self: not self.cluster.ended and len(self.cluster.rows) > 1)
    @rule(seconds=pauses)
    def stop(self, seconds):
        self.stop_requested = True
        self.run_as_the_driver(seconds + 1)

    def run_as_the_driver(self, seconds):
        """The driver repeats a request to stop before each update."""
        for _ in range(seconds):
            if self.stop_requested and not self.cluster.ended:
                self.cluster.stop()
            self.cluster.run(1)

    @invariant()
    def the_supervisor_knows_exactly_the_live_actors(self):
        if not self.cluster.ended:
            assert sorted(member.name for member in self.cluster.supervisor.members) == sorted(self.cluster.actors)

    @invariant()
    def the_core_is_complete_and_from_one_restart(self):
        buffer = self.cluster.actors["buffer"]
        ranks = self.cluster.with_role("learner")
        assert [rank.rank for rank in ranks] == list(range(self.cluster.needs.ranks))
        for rank in ranks:
            assert rank.spec.restart_id == buffer.spec.restart_id
            assert rank.buffer is None or rank.buffer is buffer

    @invariant()
    def no_restart_id_or_generator_name_is_used_twice(self):
        started = self.cluster.decided(StartActor)
        restart_ids = [decision.spec.restart_id for decision in started if decision.role == "buffer"]
        names = [decision.spec.name for decision in started if decision.role == "generator"]
        assert len(set(restart_ids)) == len(restart_ids)
        assert len(set(names)) == len(names)

    @invariant()
    def at_most_one_engine_starts_on_a_node_with_shared_gpus(self):
        starting = Counter(
            generator.node
            for generator in self.cluster.with_role("generator")
            if generator.may_start_engine and not generator.state.ready and not generator.asked_to_stop
        )
        assert max(starting.values(), default=0) <= 1

    @invariant()
    def every_restart_has_a_fault(self):
        assert self.cluster.supervisor.restarts <= self.faults

    @invariant()
    def a_run_ends_only_for_a_reason(self):
        if self.cluster.supervisor.outcome is not None:
            assert self.cluster.supervisor.outcome == "stopped"
            assert self.stop_requested
        elif "no restart left" in str(self.cluster.error):
            assert self.faults > self.cluster.config.recovery.max_restarts
        elif self.cluster.error is not None:
            assert "no capacity" in str(self.cluster.error)

    def teardown(self):
        """Once the faults cease and there is capacity, the run recovers in full, or stops if it was asked to."""
        if self.cluster is None:
            return
        cluster = self.cluster
        cluster.add_node("spare", 6)
        self.run_as_the_driver(RECOVERY_SECONDS)
        self.every_restart_has_a_fault()
        self.a_run_ends_only_for_a_reason()
        if self.stop_requested:
            assert cluster.ended
        if cluster.ended:
            return
        assert self.is_training()
        serving = [generator for generator in cluster.with_role("generator") if generator.state.ready]
        assert serving
        assert all(generator.buffer is cluster.actors["buffer"] for generator in serving)
        assert not any(generator.dead or generator.frozen or generator.returned for generator in serving)
        assert set(cluster.actors["learner"].receivers) == {generator.spec.name for generator in serving}
        assert self.wanted_count in (None, len(serving))


TestSupervisedRun = SupervisedRun.TestCase
TestSupervisedRun.settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, stateful_step_count=25
)
