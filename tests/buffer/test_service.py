"""The buffer's service with its real writer. The test itself stands in for the generator and the learner."""

import asyncio
import threading

import pytest

from rlray import RunError, UserError
from rlray.buffer.buffer import Buffer
from rlray.buffer.checkpoint import load_state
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


def report(step):
    group_ids = (2 * step - 2, 2 * step - 1)
    return StepReport(step, {group_id: [1.0, -1.0] for group_id in group_ids}, {"wait_seconds": 0.0})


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
        return (await self.service.next_groups(step)).part

    async def train(self, step):
        assert (await self.take_batch(step)).is_last
        await self.service.finish_step(step, 1.0)

    def _heartbeat(self, version, held, capacity=0):
        lease_ids = frozenset(lease.id for lease in held)
        return Heartbeat("generator", PolicyVersion(1, version), None, lease_ids, capacity)


@pytest.fixture
async def run(configure):
    run = Run(configure(train={"group_size": 2, "max_staleness": 0}))
    run.folder.begin_writing()
    await run.service.restore(None, False, run.folder.claim)
    await run.service.checkpoint_saved(0)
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


async def test_groups_are_delivered_once_as_they_finish_and_stay_in_a_checkpoint_until_their_step_is_trained(run):
    await run.publish(0)
    first, second = await run.lease(0)
    await run.finish(0, [second], still_held=[first])
    part = (await run.service.next_groups(1)).part
    assert ([group.id for group in part.groups], part.is_last) == ([1], False)
    assert [result.group_id for result in run.service.buffer.state().results] == [1]
    await run.finish(0, [first])
    part = (await run.service.next_groups(1)).part
    assert ([group.id for group in part.groups], part.is_last) == ([0], True)


async def test_a_checkpoint_has_the_ledger_of_its_own_step_however_late_it_is_written(run):
    await run.train(1)
    await run.service.stage_state()
    await run.train(2)
    await run.service.save_state(run.folder.root / "draft")
    state = load_state(run.folder.root / "draft")
    assert (state.step, state.cursor) == (1, 2)


async def test_an_evaluation_is_recorded_while_the_learner_is_busy_with_a_step(run):
    await run.publish(0, evaluate=True)
    evaluation, *training = await run.lease(0)
    await run.finish(0, training, still_held=[evaluation])
    assert (await run.service.next_groups(1)).part
    await run.finish(0, [evaluation])
    await asyncio.to_thread(runs.wait_for, lambda: run.rows, 60)
    assert run.rows == [("eval", 0)]


async def test_an_evaluation_that_ends_at_once_is_still_recorded_after_its_step_and_its_checkpoint(run):
    await run.train(1)
    await run.publish(1, evaluate=True)
    evaluation, *_ = await run.lease(1)
    await run.finish(1, [evaluation])
    await run.service.record_step(report(1))
    assert not await run.service.flush()
    await run.service.checkpoint_saved(1)
    assert not (await run.service.wait_for_evaluations()).awaited
    assert await run.service.flush()
    assert run.rows == [("train", 1), ("eval", 1)]


async def test_no_checkpoint_is_pruned_while_a_restore_may_still_want_to_evaluate_it(configure):
    run = Run(configure(train={"group_size": 2}))
    run.folder.begin_writing()
    await run.service.restore(None, False, run.folder.claim)
    await run.publish(0, evaluate=True)
    await run.finish(0, await run.lease(0))
    assert not await run.service.flush()  # Recording an evaluation prunes.
    await run.service.checkpoint_saved(0)
    assert run.rows == [("eval", 0)]


async def test_a_slow_disk_holds_the_learner_up_only_at_the_next_record_or_checkpoint(run):
    run.disk_is_free.clear()
    await run.train(1)
    await run.service.record_step(report(1))
    await run.train(2)
    waiting = [
        asyncio.create_task(run.service.record_step(report(2))),
        asyncio.create_task(run.service.save_state(run.folder.root / "draft")),
    ]
    done, _ = await asyncio.wait(waiting, timeout=0.2)
    assert not done
    run.disk_is_free.set()
    await asyncio.gather(*waiting)
    await run.service.flush()
    assert run.rows == [("train", 1), ("train", 2)]


async def test_after_a_failed_record_no_checkpoint_is_written_and_the_learner_gets_the_error(run):
    await run.train(1)
    RunFolder(run.config.output).begin_writing()
    await run.service.record_step(report(1))
    with pytest.raises(RunError, match="Another learner has taken over"):
        await run.service.save_state(run.folder.root / "draft")
    with pytest.raises(RunError, match="Another learner has taken over"):
        await run.service.next_groups(2)
    assert run.rows == []
    assert not (run.config.output / "draft").exists()


async def test_a_step_that_was_trained_is_recorded_even_if_later_results_end_the_run(run):
    await run.train(1)
    await run.publish(1)
    lease, _ = await run.lease(1)
    too_old = Result(lease.group_id, None, (0, 0))
    await run.service.heartbeat(Heartbeat("generator", None, None, frozenset(), 0), {lease.id: too_old})
    await run.service.record_step(report(1))
    await run.service.flush()
    assert run.rows == [("train", 1)]
    with pytest.raises(RunError, match="too old"):
        await run.service.next_groups(2)


async def test_the_service_says_when_records_are_left_to_write(run):
    await run.train(1)
    assert not run.service.is_writing
    run.disk_is_free.clear()
    await run.service.record_step(report(1))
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
