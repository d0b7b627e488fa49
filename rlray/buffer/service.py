"""The buffer's interface: every call that a generator, a learner rank or the supervisor can make."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rlray.buffer.buffer import Buffer
from rlray.buffer.checkpoint import load_state
from rlray.buffer.evaluation import Evaluation
from rlray.buffer.messages import (
    Assignment,
    Batch,
    BatchPart,
    BufferState,
    Delivery,
    Heartbeat,
    LeaseId,
    Restored,
    Result,
    SetMetrics,
    StepReport,
)
from rlray.buffer.writer import RunWriter
from rlray.data.packed import PackedGroup, PackedSegments
from rlray.data.task import PreflightTask, Task
from rlray.errors import RunError
from rlray.store.checkpoints import Checksums
from rlray.store.location import Location
from rlray.watchdog import note_progress
from rlray.weights.update import WeightUpdate

# The most seconds for which a call waits for a change. The caller then asks again.
LONG_POLL = 1.0


class BufferService:
    """Adds a clock, waiting and a writer thread to the `Buffer` state machine.

    Other actors call these same methods through `cluster.links.BufferLink`, and may then get a DisconnectedError.
    """

    def __init__(
        self,
        buffer: Buffer,
        preflight_tasks: Iterable[PreflightTask],
        writer: RunWriter,
        held_out_demonstrations: dict[str, list[Task]] | None = None,
    ) -> None:
        self._held_out_demonstrations = held_out_demonstrations or {}
        self.buffer = buffer
        self._preflight_tasks = list(preflight_tasks)
        self._writer = writer
        self._writer_thread = ThreadPoolExecutor(1, thread_name_prefix="writer")
        # Two signals, or each result would wake every generator.
        self._for_generators = _Signal()
        self._for_learner = _Signal()
        self._run_failure: RunError | None = None
        """Why the results show that the run cannot go on. The learner gets it when it next waits."""
        self._write_failure: Exception | None = None
        """What the writer has raised. The learner also gets it when it next has something written."""
        self._last_write: asyncio.Future[Any] | None = None
        self._delivered: dict[int, PackedGroup] = {}
        """By group id, the groups that the learner is training."""
        self._unreported: dict[int, Batch] = {}
        """By step, the batches that have been trained and whose report has not come yet."""
        self._staged_state = BufferState()
        self._checkpointed = -1
        """The step of the newest complete checkpoint. Evaluations up to it may be recorded."""

    # Calls of the generators and the supervisor.

    async def preflight_tasks(self) -> list[PreflightTask]:
        """The tasks to check before training."""
        return self._preflight_tasks

    async def heartbeat(self, heartbeat: Heartbeat, results: dict[LeaseId, Result]) -> tuple[Assignment, int]:
        """Accepts a generator's results. Returns its assignment, and the revision to pass to `wait_for_change`."""
        revision = self.buffer.revision
        cleared = self.buffer.suspects.cleared
        now = time.monotonic()
        for lease_id, result in results.items():
            try:
                self.buffer.submit(lease_id, result, now)
            except RunError as error:  # It concerns the run and not this generator.
                self._run_failure = self._run_failure or error
        if self.buffer.suspects.cleared != cleared:
            note_progress()  # Suspects run one after the other, so their step may take much longer than others.
        if results:
            self._record_evaluations()
            self._for_learner.notify()
        assignment = self.buffer.heartbeat(heartbeat, now)
        self.buffer.expire(now)
        if self.buffer.revision != revision:
            self._for_generators.notify()
        return assignment, self.buffer.revision

    async def wait_for_change(self, revision: int) -> None:
        """Returns when there may be a new assignment, or after a long poll."""
        await self._for_generators.wait_until(lambda: self.buffer.revision != revision, LONG_POLL)

    async def dismiss(self, generator: str, cause_of_death: str | None = None) -> None:
        """Offers the leases of a generator that is gone to the others."""
        try:
            self.buffer.dismiss(generator, cause_of_death)
        except RunError as error:
            self._run_failure = self._run_failure or error
            self._for_learner.notify()
        self._for_generators.notify()

    # Calls of the learner.

    async def restore(self, checkpoint: Location | None, branch: bool, claim: str) -> Restored:
        """Goes back to a checkpoint, or to the start, and moves the run's later records aside.

        `claim` is the learner's claim on the run's folder, under which the writer writes too.
        """
        await self._write(self._writer.open, claim)
        state = await asyncio.to_thread(load_state, checkpoint) if checkpoint else BufferState()
        settings_changed = await self._write(self._writer.settings_changed_since, state.step)
        self.buffer.restore(state, branch, settings_changed)
        evaluated = await self._write(self._writer.roll_back, state.step)
        has_eval_tasks = bool(self.buffer.held_out or self._held_out_demonstrations)
        return Restored(state.step, has_eval_tasks, evaluated, self._held_out_demonstrations)

    async def publish(self, update: WeightUpdate, evaluate: bool, losses: SetMetrics | None = None) -> None:
        """Announces a weight version to the generators. `losses` are the learner's part of its evaluation."""
        self.buffer.publish(update, evaluate, losses)
        self._for_generators.notify()

    async def next_groups(self, step: int) -> Delivery:
        """Waits a little for groups of `step` that the learner has not been given yet."""
        buffer = self.buffer
        await self._wait_as_learner(buffer.has_part, LONG_POLL)
        await self._wait_as_learner(buffer.has_batch, min(LONG_POLL, buffer.gather_until - time.monotonic()))
        self._delivered = {result.group_id: result.packed for result in buffer.deliver(time.monotonic())}
        if not self._delivered:
            return Delivery(None, buffer.awaited(step))
        groups = [packed.summary for packed in self._delivered.values()]
        counts = {group_id: packed.counts for group_id, packed in self._delivered.items()}
        return Delivery(BatchPart(step, groups, counts, is_last=buffer.has_batch()), buffer.awaited(None))

    async def tokens(self, episodes: Sequence[tuple[int, int]]) -> list[PackedSegments]:
        """The packed segments of some episodes of the last delivery, each given as its group id and its index."""
        return [self._delivered[group_id].tokens[index] for group_id, index in episodes]

    async def group(self, group_id: int) -> PackedGroup:
        """One group of the last delivery, with its tokens and messages."""
        return self._delivered[group_id]

    async def finish_step(self, step: int, train_seconds: float) -> None:
        """Closes a step that has been trained, so that the learner can go on to the next."""
        self._unreported[step] = self.buffer.finish_step(step, train_seconds, time.monotonic())
        self._delivered = {}

    async def record_step(self, report: StepReport) -> None:
        """Has a finished step recorded in the background.

        It first waits for the step before, so at most one batch waits for the disk.
        """
        await self.flush()
        self._write_later(self._writer.record_step, self._unreported.pop(report.step), report)

    async def stage_state(self) -> None:
        """Keeps the ledger as it is after the last finished step, for `save_state`."""
        self._staged_state = self.buffer.state()

    async def save_state(self, checkpoint: Location) -> Checksums:
        """Adds the staged ledger to a checkpoint that is being written, once all reported steps are recorded."""
        state = self._staged_state
        self._staged_state = BufferState()  # Its groups would otherwise stay in memory until the next checkpoint.
        return await self._write(self._writer.save_state, state, checkpoint)

    async def checkpoint_saved(self, step: int) -> None:
        """Has the evaluations up to `step` recorded as they end, and the checkpoints that are not needed removed.

        After a restore, the learner calls it once it has published every version that is still to be evaluated.
        """
        self._checkpointed = step
        self._record_evaluations()
        await self._write(self._writer.prune_checkpoints, self.buffer.evaluating)

    async def wait_for_evaluations(self) -> Delivery:
        """Waits up to a long poll for all evaluations to end."""
        await self._wait_as_learner(lambda: not self.buffer.evaluating, LONG_POLL)
        return Delivery(None, self.buffer.awaited(None))

    async def flush(self) -> bool:
        """Waits for the writer. Returns whether every evaluation that was begun is now recorded."""
        all_evaluated = not self.buffer.evaluating
        await self._write(lambda: None)
        return all_evaluated

    # Calls within the buffer's own process.

    async def evaluate(self, update: WeightUpdate) -> Evaluation:
        """For a run without a learner: evaluates one weight version, and returns that without recording it."""
        await self.publish(update, evaluate=True)
        while True:
            self._raise_failure()
            for evaluation in self.buffer.take_evaluations():
                return evaluation
            await self._for_learner.wait()

    @property
    def is_writing(self) -> bool:
        """Whether the writer has records left to write."""
        return self._last_write is not None and not self._last_write.done()

    def close(self) -> None:
        """Waits for the writer's thread to end."""
        self._writer_thread.shutdown()

    async def _wait_as_learner(self, condition: Callable[[], bool], seconds: float) -> None:
        await self._for_learner.wait_until(lambda: self._failure is not None or condition(), seconds)
        self._raise_failure()

    def _record_evaluations(self) -> None:
        """Has finished evaluations recorded, each after its own step's row and checkpoint."""
        if self._failure is not None:
            return
        unrecorded = self.buffer.evaluating
        for evaluation in self.buffer.take_evaluations(self._checkpointed):
            unrecorded = unrecorded - {evaluation.version}
            self._write_later(self._writer.record_evaluation, evaluation, unrecorded)

    @property
    def _failure(self) -> Exception | None:
        return self._write_failure or self._run_failure

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    async def _write(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a function in the writer's thread, after all earlier writes, and returns its result."""
        result = await self._write_later(function, *arguments)
        if self._write_failure is not None:
            raise self._write_failure
        return result

    def _write_later(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        """Queues a function for the writer's thread. Once one has failed no later one runs, so records have no gap."""

        def write() -> Any:
            if self._write_failure is not None:
                return None
            try:
                return function(*arguments)
            except Exception as error:  # noqa: BLE001 - The learner raises it, and the supervisor judges it.
                self._write_failure = error
                return None

        future = asyncio.get_running_loop().run_in_executor(self._writer_thread, write)
        future.add_done_callback(lambda _: self._for_learner.notify())
        self._last_write = future
        return future


class _Signal:
    """Lets coroutines wait until they are notified."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()

    async def wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        """Tests the condition at each notification, and gives up after `seconds`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self.wait()
