# mypy: ignore-errors
"""The first release's buffer and learner, with the same parts taken out as in `current.py`.

It is written against that release's modules and names, so it runs only through `python -m benchmarks.tokens`.
"""

import time
from collections import Counter
from types import SimpleNamespace

from rlray.buffer.results import training_result
from rlray.envs.factory import RunTasks
from rlray.learner.advantages import make_estimator
from rlray.learner.loss import Loss
from rlray.learner.team import Team, on_every_rank
from rlray.weights.meeting import Meeting
from rlray.weights.snapshot import Snapshot, Stamp

from benchmarks.tokens import harness
from benchmarks.tokens.workload import MEASURED_STEP, WARM_UP_STEP
from rlray.buffer.buffer import Buffer
from rlray.buffer.messages import CheckIn, Cut
from rlray.buffer.service import BufferService
from rlray.learner.learner import Learner
from rlray.learner.loop import LearnerLoop
from rlray.learner.model import PolicyModel


class PackingOnlyModel(PolicyModel):
    """Builds micro-batches as the real model does, and has no weights."""

    def __init__(self):
        self.module = SimpleNamespace(device="cpu")
        self.shares_prefixes = True


class ModelFreeLearner(Learner):
    """Does all of a step except the forward pass, the loss, the backward pass and the optimizer."""

    def __init__(self, config, team):
        self._config = config
        self._loss = Loss(config.loss)
        self._reference = None
        self._hands = None
        self._skipped_in_a_row = 0
        self.updates = 0
        self.team = team
        self.model = PackingOnlyModel()

    @on_every_rank
    def _backward(self):
        sums = Counter()
        for tree, real in self._trees():
            if real:
                sums.update(trained_tokens=len(tree.trained), computed_tokens=len(tree.token_ids))
        return self.team.collect(sums)

    def _update(self, rate):
        return 0.0


class MeasuredLoop(LearnerLoop):
    """Rank 0's loop for the two steps. It announces weight versions without sending weights."""

    def __init__(self, config, buffer, learner, meter):
        sender = SimpleNamespace(missed_someone=lambda: False)
        super().__init__(config, 0, buffer, sender, report=lambda row: None, team=learner.team)
        self._learner = learner
        self._estimate = make_estimator(config.loss)
        self._restored = 0
        self._clock = time.monotonic()
        self._meter = meter

    async def run(self):
        self._folder.begin_writing()
        await self._buffer.restore(Cut(), False)
        await self._publish(self._learner, 0)
        await self._train(await self._collect(WARM_UP_STEP), waited=0.0)
        self._meter.start()
        await self._train(await self._collect(MEASURED_STEP), waited=0.0)
        self._meter.stop()

    async def _publish(self, learner, version, *arguments, **options):
        await self._buffer.publish(Snapshot(Stamp(0, version), None), False)
        return SimpleNamespace(transport="none", size=0)


def make_service(config):
    return BufferService(Buffer(config, RunTasks(config).training, {}, 0), [])


async def heartbeat(buffer, version, results):
    orders, _ = await buffer.check_in(CheckIn("generator", Stamp(0, version), None, frozenset(), room=1), results)
    return {lease.id: lease.draw for lease in orders.leases}


async def run_rank(config, rank, size, rendezvous, buffer, meter):
    team = Team()
    if size > 1:
        team = Team.join(rank, size, harness.HOST, rendezvous.address, harness.TIMEOUT)
    learner = ModelFreeLearner(config, team)
    if rank == 0:
        await MeasuredLoop(config, buffer, learner, meter).run()
        return

    def follow_one_step():
        """In the release, rank 0 sends the other ranks each method's name. Without a model a step has one."""
        method, arguments, options = team.share()
        getattr(learner, method)(*arguments, **options)

    follow_one_step()
    meter.start()
    follow_one_step()
    meter.stop()


if __name__ == "__main__":
    harness.main(harness.Version(training_result, make_service, heartbeat, Meeting, run_rank))
