"""This checkout's buffer and learner, with the model and the weight transport taken out."""

from collections import Counter
from types import SimpleNamespace
from typing import Any

from benchmarks.tokens import harness
from benchmarks.tokens.workload import MEASURED_STEP, WARM_UP_STEP
from rlray import Config
from rlray.algorithms.advantages import make_estimator
from rlray.algorithms.loss import Loss
from rlray.buffer.buffer import Buffer
from rlray.buffer.messages import Heartbeat, LeaseId, Result, StepReport, training_result
from rlray.buffer.service import BufferService
from rlray.buffer.writer import RunWriter
from rlray.envs.tasks import RunTasks
from rlray.learner.learner import Learner
from rlray.learner.loop import LearnerLoop
from rlray.learner.model import PolicyModel
from rlray.learner.packing import Tree
from rlray.learner.ranks import Ranks
from rlray.weights.rendezvous import Rendezvous
from rlray.weights.update import PolicyVersion, WeightUpdate


class PackingOnlyModel(PolicyModel):
    """Builds micro-batches as the real model does, and has no weights."""

    def __init__(self) -> None:
        self.module = SimpleNamespace(device="cpu")
        self.spec = SimpleNamespace(device="cpu")  # type: ignore[assignment]
        self.shares_prefixes = True


class ModelFreeLearner(Learner):
    """Does all of a step except the forward pass, the loss, the backward pass and the optimizer."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self._config = config
        self._loss = Loss(config.loss)
        self._sums = Counter()
        self._reference = None
        self.ranks = ranks
        self.model = PackingOnlyModel()

    @property
    def updates(self) -> int:
        return 0

    def _backward_tree(self, tree: Tree, is_padding: bool) -> dict[str, float]:
        if is_padding:
            return {}
        return {"trained_tokens": len(tree.trained), "computed_tokens": len(tree.token_ids)}

    def _update(self, rate: float, denominator: int) -> float:
        return 0.0


class MeasuredLoop(LearnerLoop):
    """Trains the two steps. It announces weight versions without sending weights, and writes no checkpoint."""

    def __init__(self, config: Config, buffer: BufferService, ranks: Ranks, meter: harness.Meter) -> None:
        sender: Any = SimpleNamespace(missed_someone=lambda: False)
        super().__init__(config, 0, buffer, sender, ranks)
        self._learner = ModelFreeLearner(config, ranks)
        self._estimator = make_estimator(config.loss)
        self._meter = meter

    def _run(self) -> bool:
        self._ranks.from_rank_zero(self._folder.begin_writing)
        self._ranks.from_rank_zero(self._roll_back, None, False)
        self._announce(0)
        self._train(WARM_UP_STEP)
        self._meter.start()
        self._train(MEASURED_STEP)
        self._meter.stop()
        return True

    def _publish_and_record(self, report: StepReport) -> None:
        if self._ranks.rank == 0:
            self._wait(self._buffer.finish_step(report.step, report.metrics["train_seconds"]))
            self._wait(self._buffer.record_step(report))
            self._wait(self._buffer.flush())
        self._announce(report.step)

    def _announce(self, number: int) -> None:
        if self._ranks.rank == 0:
            self._wait(self._buffer.publish(WeightUpdate(PolicyVersion(0, number), None), False))


def make_service(config: Config) -> BufferService:
    buffer = Buffer(config, RunTasks(config).training, {}, 0)
    return BufferService(buffer, [], RunWriter(config, report=lambda row: None))


async def heartbeat(buffer: BufferService, version: int, results: dict[LeaseId, Result]) -> dict[LeaseId, int]:
    state = Heartbeat("generator", PolicyVersion(0, version), None, frozenset(), capacity=1)
    assignment, _ = await buffer.heartbeat(state, results)
    return {lease.id: lease.group_id for lease in assignment.leases}


async def run_rank(
    config: Config, rank: int, size: int, rendezvous: Rendezvous, buffer: BufferService, meter: harness.Meter
) -> None:
    ranks = Ranks()
    if size > 1:
        ranks = Ranks.join(rank, size, harness.HOST, rendezvous.address, harness.TIMEOUT)
    await MeasuredLoop(config, buffer, ranks, meter).run()


if __name__ == "__main__":
    harness.main(harness.Version(training_result, make_service, heartbeat, Rendezvous, run_rank))
