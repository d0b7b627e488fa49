"""The buffer's service with its real writer. The test itself stands in for the generator and the learner."""

import asyncio
import threading

import pytest

from rlray import RunError, UserError
from rlray.buffer.buffer import Buffer
from rlray.buffer.evaluation import evaluation_result
from rlray.buffer.messages import Heartbeat, Result, StepReport, training_result
from rlray.buffer.service import BufferService
from rlray.buffer.writer import RunWriter
from rlray.data.packed import unpack_segments
from rlray.store import run_folder
from rlray.store.run_folder import RunFolder
from rlray.tasks.seeds import SeededTasks
from rlray.weights.update import PolicyVersion, WeightUpdate
from tests import runs
from tests.groups import make_group

REPORT = StepReport([[1.0, -1.0], [1.0, -1.0]], {"wait_seconds": 0.0})


class Run:
    def __init__(self, config):
        self.config = config
        self.folder = RunFolder(config.output)
        self.rows = []
        self.disk_is_free = threading.Event()
        """An injected fault: while it is clear, the writer hangs after each row."""
        self.disk_is_free.set()
        tasks = SeededTasks(0)
        buffer = Buffer(config, tasks, {"": tasks.held_out(1)}, restart_id=1)
        self.service = BufferService(buffer, (), RunWriter(config, self._report))

    def _report(self, row):
        self.rows.append((row["kind"], row["step"]))
        assert self.disk_is_free.wait(60)

    async def publish(self, version, evaluate=False):
        await self.service.publish(WeightUpdate(PolicyVersion(1, version), []), evaluate)

    async def lease(self, version):
        assignment, _ = await self.service.heartbeat(self._heartbeat(version, [], capacity=99), {})
        return assignment.leases

    async def finish(self, version, leases, still_held=()):
        results = {}
        for lease in leases:
            group = make_group(lease.group_id, [1, 0], version=version)
            results[lease.id] = evaluation_result(group) if lease.evaluation else training_result(group)
        await self.service.heartbeat(self._heartbeat(version, still_held), results)

    async def take_batch(self, step):
        await self.publish(step - 1)
        await self.finish(step - 1, await self.lease(step - 1))
        return (await self.service.next_batch(step)).batch

    def _heartbeat(self, version, held, capacity=0):
        lease_ids = frozenset(lease.id for lease in held)
        return Heartbeat("generator", PolicyVersion(1, version), None, lease_ids, capacity)


@pytest.fixture
async def run(configure):
    run = Run(configure(train={"group_size": 2, "max_staleness": 0}))
    run.folder.begin_writing()
    await run.service.restore(None, False, run.folder.claim)
    yield run
    run.disk_is_free.set()
    run.service.close()


async def test_the_learner_gets_a_summary_and_then_only_the_tokens_that_it_asks_for(run):
    batch = await run.take_batch(1)
    assert [group.rewards for group in batch.groups] == [[1, 0], [1, 0]]
    for group in batch.groups:
        assert all(not episode.segments and not episode.history for episode in group.trajectories)
    (packed,) = await run.service.tokens([(1, 0)])
    assert unpack_segments(packed) == make_group(1, [1, 0]).trajectories[0].segments


async def test_an_evaluation_is_recorded_while_the_learner_is_busy_with_a_step(run):
    await run.publish(0, evaluate=True)
    evaluation, *training = await run.lease(0)
    await run.finish(0, training, still_held=[evaluation])
    assert (await run.service.next_batch(1)).batch
    await run.finish(0, [evaluation])
    await asyncio.to_thread(runs.wait_for, lambda: run.rows, 60)
    assert run.rows == [("eval", 0)]


async def test_an_evaluation_that_ends_at_once_is_still_recorded_after_its_step(run):
    await run.take_batch(1)
    await run.publish(1, evaluate=True)
    evaluation, *_ = await run.lease(1)
    await run.finish(1, [evaluation])
    await run.service.record_step(REPORT)
    assert not await run.service.flush()
    assert not (await run.service.wait_for_evaluations()).awaited
    assert await run.service.flush()
    assert run.rows == [("train", 1), ("eval", 1)]


async def test_a_slow_disk_holds_the_learner_up_only_at_the_next_record_or_checkpoint(run):
    run.disk_is_free.clear()
    await run.take_batch(1)
    await run.service.record_step(REPORT)
    assert await run.take_batch(2)
    waiting = [
        asyncio.create_task(run.service.record_step(REPORT)),
        asyncio.create_task(run.service.save_state(run.folder.root / "draft")),
    ]
    done, _ = await asyncio.wait(waiting, timeout=0.2)
    assert not done
    run.disk_is_free.set()
    await asyncio.gather(*waiting)
    await run.service.flush()
    assert run.rows == [("train", 1), ("train", 2)]


async def test_after_a_failed_record_no_checkpoint_is_written_and_the_learner_gets_the_error(run):
    await run.take_batch(1)
    RunFolder(run.config.output).begin_writing()
    await run.service.record_step(REPORT)
    with pytest.raises(RunError, match="Another learner has taken over"):
        await run.service.save_state(run.folder.root / "draft")
    with pytest.raises(RunError, match="Another learner has taken over"):
        await run.service.next_batch(2)
    assert run.rows == []
    assert not (run.config.output / "draft").exists()


async def test_a_step_that_was_trained_is_recorded_even_if_later_results_end_the_run(run):
    await run.take_batch(1)
    await run.publish(1)
    lease, _ = await run.lease(1)
    too_old = Result(lease.group_id, None, (0, 0))
    await run.service.heartbeat(Heartbeat("generator", None, None, frozenset(), 0), {lease.id: too_old})
    await run.service.record_step(REPORT)
    await run.service.flush()
    assert run.rows == [("train", 1)]
    with pytest.raises(RunError, match="too old"):
        await run.service.next_batch(2)


async def test_the_service_says_when_records_are_left_to_write(run):
    await run.take_batch(1)
    assert not run.service.is_writing
    run.disk_is_free.clear()
    await run.service.record_step(REPORT)
    assert run.service.is_writing
    run.disk_is_free.set()
    await run.service.flush()
    assert not run.service.is_writing


async def test_the_writer_waits_for_a_file_system_that_shows_the_learners_claim_late(configure):
    run = Run(configure())
    RunFolder(run.config.output).begin_writing()  # The claim of the learner before the rollback.
    restoring = asyncio.create_task(run.service.restore(None, False, run.folder.claim))
    done, _ = await asyncio.wait([restoring], timeout=0.2)
    assert not done
    run.folder.begin_writing()
    assert (await restoring).step == 0


async def test_a_buffer_that_cannot_use_the_folder_says_so(configure, monkeypatch):
    monkeypatch.setattr(run_folder, "SHARING_SECONDS", 0)
    run = Run(configure())
    with pytest.raises(UserError, match="output: the buffer, on the driver's node, does not see the learner's"):
        await run.service.restore(None, False, run.folder.claim)
