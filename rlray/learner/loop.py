"""The learner's loop: restore, then train each step's groups as they arrive, until the last step.

Every rank runs this loop. Rank 0 asks the buffer and the run's folder what to do next and broadcasts the answer, so
all ranks take the same branches. Publishing, recording and saving go on beside the next step, from staged copies.
"""

import asyncio
import gc
import logging
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rlray.algorithms.advantages import Estimator, alternating, make_estimator, needs_tokens
from rlray.buffer.messages import BatchPart, Delivery, Restored, SetMetrics, StepReport
from rlray.buffer.service import BufferService
from rlray.config import Config
from rlray.data.trajectory import Advantages
from rlray.learner.checkpoint import find_damage, intact, newest_intact
from rlray.learner.held_out import HeldOutLoss, tool_schemas
from rlray.learner.learner import Learner, Metrics
from rlray.learner.model_files import check_same_model
from rlray.learner.publisher import Publisher
from rlray.learner.ranks import Ranks
from rlray.learner.saver import Saver
from rlray.learner.shares import BufferTokens
from rlray.models.spec import ModelSpec, layers
from rlray.store.checkpoints import Checkpoint
from rlray.store.run_folder import RunFolder
from rlray.watchdog import note_progress
from rlray.weights.update import PolicyVersion, Sender

logger = logging.getLogger(__name__)
T = TypeVar("T")


class LearnerLoop:
    """One rank's run: it feeds the `Learner` from the buffer, and decides when to publish, evaluate and save."""

    # `run` and `_restore` set these.
    _event_loop: asyncio.AbstractEventLoop
    _learner: Learner
    _estimator: Estimator
    _has_eval_tasks: bool

    def __init__(
        self,
        config: Config,
        restart_id: int,
        buffer: BufferService,
        sender: Sender,
        ranks: Ranks | None = None,
        smoke: bool = False,
    ) -> None:
        """Only rank 0 uses its `sender`."""
        self._config = config
        self._restart_id = restart_id
        self._buffer = buffer
        self._ranks = ranks or Ranks()
        self._smoke = smoke
        self._folder = RunFolder(config.output)
        self._publisher = Publisher(config.weights, sender, buffer, self._wait)
        self._saver = Saver(self._folder, buffer, self._wait, self._ranks)
        self._evaluated: set[int] = set()
        """The weight versions that were published for evaluation."""
        self._checkpointed = 0
        """The step of the run's newest checkpoint, which may still be on its way to the disk. Version 0 needs none."""
        self._save_seconds = 0.0
        """How long the last step's checkpoint and snapshot held the learner."""
        self._record_seconds = 0.0
        """How long the last step's report waited for the writer."""
        self._held_out: HeldOutLoss | None = None
        self._stopping = False
        self.step: int | None = None
        """The last step done. None until the restore has ended."""
        self.activity = "loading the model"

    def stop(self) -> None:
        """On rank 0: has all ranks write a checkpoint and return. A step that still waits for groups is given up."""
        self._stopping = True

    async def run(self) -> bool:
        """Returns True if the run is complete, and False if it was stopped.

        The loop runs in a thread, so the event loop stays free to answer health checks.
        """
        self._event_loop = asyncio.get_running_loop()
        thread = ThreadPoolExecutor(1, thread_name_prefix="learner")
        running = self._event_loop.run_in_executor(thread, self._run)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:  # A thread cannot be cancelled, so it is stopped.
            self.stop()
            await asyncio.gather(running, return_exceptions=True)
            raise
        finally:
            thread.shutdown(wait=False)

    def _run(self) -> bool:
        try:
            self.step = self._restore()
            while self.step < self._config.train.steps and self._train(self.step + 1):
                self.step += 1
                self._save_if_due(self.step)
            return self._finish(self.step)
        finally:
            # Also after a failure, the steps that were trained get their records and their checkpoint if they can.
            self._publisher.close(self._config.recovery.stop_timeout)
            self._saver.close(self._config.recovery.stop_timeout)

    def _finish(self, step: int) -> bool:
        self._save(step, checkpoint=True)
        self.activity = f"writing checkpoint {step}"
        self._publisher.sending.result()
        self._saver.wait()
        self._wait_for_buffer(None)
        all_evaluated = self._ranks.from_rank_zero(lambda: self._wait(self._buffer.flush()))
        if step < self._config.train.steps or not all_evaluated:
            return False
        self.activity = "saving the model"
        self._saver.save_final_model(self._learner)
        return True

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        """Runs a call of the buffer on the event loop, and returns its result."""
        return asyncio.run_coroutine_threadsafe(call, self._event_loop).result()

    # One step.

    def _train(self, step: int) -> bool:
        """Trains one step, and starts publishing and recording it. Returns False if it was stopped first."""
        advantages: dict[int, Advantages] = {}
        part_starts = []
        train_seconds = 0.0
        began = time.monotonic()
        metrics = None
        while metrics is None:
            part = self._wait_for_buffer(step)
            if part is None:
                return False
            self.activity = f"training step {step}"
            part_starts.append(time.time())
            part_began = time.monotonic()
            metrics = self._learn(part, advantages)
            train_seconds += time.monotonic() - part_began

        times = {
            "started": part_starts[0],
            "finished": time.time(),
            "parts": len(part_starts),
            "wait_seconds": time.monotonic() - began - train_seconds,
            "train_seconds": train_seconds,
            "device": self._learner.model.spec.device,
        }
        self._publish_and_record(StepReport(step, advantages, metrics | times))
        return True

    def _wait_for_buffer(self, step: int | None) -> BatchPart | None:
        """Waits for more groups of `step` or, with None, for all evaluations to end.

        `stop` ends the wait, and the supervisor holds it to `recovery.progress_timeout`.
        """
        while True:
            self._publisher.tend()
            self._saver.check()
            delivery = self._ranks.from_rank_zero(self._poll_buffer, step)
            if delivery is None:
                return None
            if delivery.part or not delivery.awaited:
                return delivery.part
            self.activity = f"waiting for {delivery.awaited}"

    def _poll_buffer(self, step: int | None) -> Delivery | None:
        """Returns the buffer's answer, or None to stop."""
        if self._stopping:
            return None
        return self._wait(self._buffer.wait_for_evaluations() if step is None else self._buffer.next_groups(step))

    def _learn(self, part: BatchPart, advantages: dict[int, Advantages]) -> Metrics | None:
        """Trains some groups, and adds their advantages by group id. After a step's last, returns its metrics."""
        tokens = BufferTokens(part, self._buffer, self._wait)
        rewarded = self._learner.with_kl_in_rewards(part.groups, tokens)

        def estimate() -> list[Advantages]:
            if needs_tokens(self._config.loss):
                return [self._estimator(tokens.with_tokens(group)) for group in rewarded]
            return [self._estimator(group) for group in rewarded]

        # A user's estimator may keep state or use random numbers, so one rank runs it for all.
        estimated = self._ranks.from_rank_zero(estimate)
        advantages.update(zip((group.id for group in part.groups), estimated, strict=True))
        if part.is_last:
            return self._learner.step(part.groups, estimated, part.step, tokens)
        self._learner.accumulate(part.groups, estimated, part.step, tokens)
        return None

    def _publish_and_record(self, report: StepReport) -> None:
        config = self._config
        step = report.step
        self.activity = f"publishing version {step}"
        began = time.monotonic()
        if self._ranks.rank == 0:
            self._wait(self._buffer.finish_step(step, report.metrics["train_seconds"]))
        self._publisher.sending.result()
        # The publisher's job ends with the report, so that much of the wait for it was for the disk.
        disk_seconds = min(self._record_seconds, time.monotonic() - began)
        evaluate = self._will_evaluate(step, due=step % config.eval.every == 0 or step == config.train.steps)
        losses = self._stage(self._learner, step, evaluate, probed=step % config.weights.probe_every == 0)
        report.metrics["publish_seconds"] = time.monotonic() - began - disk_seconds
        # This step is not saved yet, so the time is that of the checkpoint and the records of the step before.
        report.metrics["save_seconds"] = self._save_seconds + disk_seconds

        def record(transport_metrics: dict[str, Any]) -> None:
            report.metrics.update(transport_metrics)
            sent = time.monotonic()
            self._wait(self._buffer.record_step(report))
            self._record_seconds = time.monotonic() - sent

        self._publisher.send(evaluate, losses, record)

    def _stage(self, learner: Learner, number: int, evaluate: bool, probed: bool = True) -> SetMetrics:
        """Prepares a version for sending. Returns what the learner adds to its evaluation."""
        self.activity = f"publishing version {number}"
        version = PolicyVersion(self._restart_id, number)
        if not self._config.imitates or (evaluate and self._config.needs_engine):
            self._publisher.stage(learner, version, probed)
        else:
            self._publisher.stage_without_weights(learner, version)
        if not evaluate or self._held_out is None:
            return {}
        self.activity = f"measuring the held-out loss of version {number}"
        return self._held_out.measure(learner)

    def _will_evaluate(self, number: int, due: bool) -> bool:
        """Whether a version is to be evaluated. If so it is noted, since that step then needs a checkpoint."""
        if due and self._has_eval_tasks:
            self._evaluated.add(number)
        return number in self._evaluated

    # Saving.

    def _save_if_due(self, step: int) -> None:
        settings = self._config.checkpoint
        began = time.monotonic()
        self._save(
            step,
            checkpoint=step % settings.every == 0 or step in self._evaluated,
            snapshot=settings.snapshot_every is not None and step % settings.snapshot_every == 0,
        )
        self._save_seconds = time.monotonic() - began

    def _save(self, step: int, checkpoint: bool, snapshot: bool = False) -> None:
        """Starts writing a step's snapshot, and its checkpoint unless that exists."""
        checkpoint = checkpoint and step != self._checkpointed
        if not checkpoint and not snapshot:
            return
        if checkpoint:
            self._checkpointed = step
        self.activity = f"saving step {step}"
        self._saver.save_step(
            self._learner,
            step,
            snapshot=snapshot,
            checkpoint=checkpoint,
            evaluated=step in self._evaluated,
            reported=self._publisher.sending,
        )

    # Restoring.

    def _restore(self) -> int:
        """Loads the newest intact checkpoint, or `init_from`, or the model, and publishes it. Returns its step."""
        config = self._config
        self.activity = "loading the advantage"
        estimator = make_estimator(config.loss)
        self._estimator = alternating if self._smoke else estimator
        self.activity = "finding the model"
        spec = ModelSpec.from_config(config)
        check_same_model(config.model, spec.folder, self._ranks)
        if spec.start.folder:
            check_same_model(config.model, spec.start.folder, self._ranks)

        self.activity = "verifying the checkpoint"
        self._ranks.from_rank_zero(self._folder.begin_writing)
        source = newest_intact(self._folder.checkpoints, self._ranks)
        is_own = source is not None
        if not is_own and config.init_from:
            run, branch_step = config.branch
            source = intact(RunFolder(run).checkpoints, branch_step, self._ranks)
        self.activity = "rolling back"
        restored = self._ranks.from_rank_zero(self._roll_back, source, is_own)
        step = restored.step
        self._checkpointed = step if is_own else 0
        self._has_eval_tasks = restored.has_eval_tasks
        if restored.held_out_demonstrations:
            tools = self._ranks.from_rank_zero(lambda: self._wait(tool_schemas(config)))
            self._held_out = HeldOutLoss(config, spec, restored.held_out_demonstrations, tools, self._ranks)
        if restored.has_eval_tasks:
            self._repeat_unfinished_evaluations(spec, restored)

        self._learner = self._load(spec, source)
        is_first_version = not is_own  # Of a new run or of a branch.
        due = is_first_version or step == config.train.steps or (source is not None and source.evaluated)
        evaluate = self._will_evaluate(step, due and step not in restored.evaluated)
        self._publisher.send(evaluate, self._stage(self._learner, step, evaluate))
        self._save(step, checkpoint=True)  # A branch gets its own, and from then on does not need its source.
        self._publisher.sending.result()
        self._saver.wait()
        if self._ranks.rank == 0:
            self._wait(self._buffer.checkpoint_saved(step))
        return step

    def _roll_back(self, source: Checkpoint | None, is_own: bool) -> Restored:
        """Has the buffer go back to the checkpoint to start from, which is the run's own or that of `init_from`."""
        location = source.location if source else None
        is_branch = source is not None and not is_own
        restored = self._wait(self._buffer.restore(location, is_branch, self._folder.claim))
        if is_own:
            logger.info("Resuming from step %d", restored.step)
        elif source:
            logger.info("Branching from %s at step %d", self._config.branch[0], restored.step)
        return restored

    def _repeat_unfinished_evaluations(self, spec: ModelSpec, restored: Restored) -> None:
        """Publishes each earlier version whose evaluation was cut short, from the checkpoint that was kept for it."""
        sources: list[Checkpoint | None] = []
        if restored.step and not self._config.init_from and 0 not in restored.evaluated:
            sources.append(None)  # Version 0 is the model itself.
        sources += self._unevaluated_checkpoints(restored)
        for source in sources:
            losses = self._stage(self._load(spec, source), source.step if source else 0, evaluate=True)
            self._publisher.send(evaluate=True, losses=losses)
            gc.collect()  # FSDP's hooks keep the model in a reference cycle.

    def _unevaluated_checkpoints(self, restored: Restored) -> list[Checkpoint]:
        def list_unevaluated() -> list[Checkpoint]:
            return [
                checkpoint
                for checkpoint in self._folder.checkpoints.all()
                if checkpoint.step < restored.step
                and checkpoint.evaluated
                and checkpoint.step not in restored.evaluated
            ]

        found = []
        for checkpoint in self._ranks.from_rank_zero(list_unevaluated):
            damage = find_damage(checkpoint, self._ranks)
            if not damage:
                found.append(checkpoint)
            elif self._ranks.rank == 0:
                logger.warning("Checkpoint %d is damaged (%s), so it is not evaluated.", checkpoint.step, damage)
        return found

    def _load(self, spec: ModelSpec, checkpoint: Checkpoint | None) -> Learner:
        self.activity = "loading the model"
        learner = Learner(self._config, spec, checkpoint.location if checkpoint else None, self._ranks)
        # A stop has to wait for the groups that are being trained, and long episodes take minutes.
        for layer in layers(learner.model.module)[:1]:
            layer.register_forward_hook(lambda *_: note_progress())
        return learner
