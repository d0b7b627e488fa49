"""The learner's loop: restore, then take a batch, train, publish and record, until the last step.

Every rank runs this loop. Rank 0 asks the buffer and the run's folder what to do next and broadcasts the answer, so
all ranks take the same branches. Each rank fetches its own tokens and writes its own part of a checkpoint.
"""

import asyncio
import contextlib
import gc
import logging
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rlray.algorithms.advantages import Estimator, alternating, make_estimator, needs_tokens
from rlray.buffer.messages import BatchSummary, Delivery, Restored, StepReport
from rlray.buffer.service import BufferService
from rlray.config import Config
from rlray.data.trajectory import Advantages
from rlray.learner.checkpoint import find_damage, intact, newest_intact
from rlray.learner.learner import Learner, Metrics
from rlray.learner.model_files import check_same_model
from rlray.learner.publisher import make_probe, send_weights
from rlray.learner.ranks import Ranks
from rlray.learner.shares import BufferTokens
from rlray.models.spec import ModelSpec
from rlray.store.checkpoints import Checkpoint, Checksums, step_name
from rlray.store.location import Location
from rlray.store.run_folder import RunFolder
from rlray.weights.update import PolicyVersion, Sender, WeightUpdate

logger = logging.getLogger(__name__)
T = TypeVar("T")


class LearnerLoop:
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
        self._sender = sender
        self._ranks = ranks or Ranks()
        self._smoke = smoke
        self._folder = RunFolder(config.output)
        self._evaluated: set[int] = set()
        """The weight versions that were published for evaluation."""
        self._checkpointed = 0
        """The step of the run's newest checkpoint. Version 0 needs none."""
        self._stopping = False
        self.step: int | None = None
        """The last step done. None until the restore has ended."""
        self.activity = "loading the model"

    def stop(self) -> None:
        """On rank 0: has all ranks finish the current step, write a checkpoint and return."""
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
        last_step = self._config.train.steps
        step = self.step = self._restore()
        while step < last_step:
            began = time.monotonic()
            batch = self._wait_for_buffer(step + 1)
            if batch is None:
                break
            self._train(batch, waited=time.monotonic() - began)
            step = self.step = batch.step
            if step % self._config.checkpoint.every == 0 or step in self._evaluated:
                self._checkpoint(step)
        self._checkpoint(step)
        self._wait_for_buffer(None)
        all_evaluated = self._ranks.from_rank_zero(lambda: self._wait(self._buffer.flush()))
        if step < last_step or not all_evaluated:
            return False
        self.activity = "saving the model"
        self._save_model(self._folder.model)
        return True

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        """Runs a call of the buffer on the event loop, and returns its result."""
        return asyncio.run_coroutine_threadsafe(call, self._event_loop).result()

    # One step.

    def _wait_for_buffer(self, step: int | None) -> BatchSummary | None:
        """Waits for the batch of `step` or, with None, for all evaluations to end.

        `stop` ends the wait, and the supervisor holds it to `recovery.progress_timeout`.
        """
        while True:
            delivery, resend = self._ranks.from_rank_zero(self._poll_buffer, step)
            if delivery is None:
                return None
            if resend:
                assert self.step is not None
                self._publish(self._learner, self.step, lasting=True)
            if delivery.batch or not delivery.awaited:
                return delivery.batch
            self.activity = f"waiting for {delivery.awaited}"

    def _poll_buffer(self, step: int | None) -> tuple[Delivery | None, bool]:
        """Returns the buffer's answer, or None to stop, and whether a generator has missed the last weights."""
        if self._stopping:
            return None, False
        call = self._buffer.wait_for_evaluations() if step is None else self._buffer.next_batch(step)
        return self._wait(call), self._sender.missed_someone()

    def _train(self, batch: BatchSummary, waited: float) -> None:
        config = self._config
        step = batch.step
        started = time.time()
        self.activity = f"training step {step}"
        advantages, metrics = self._learn(batch)
        trained = time.time()

        evaluate = step % config.eval.every == 0 or step == config.train.steps
        transport = self._publish(self._learner, step, evaluate, probed=step % config.weights.probe_every == 0)
        times = {
            "started": started,
            "wait_seconds": waited,
            "train_seconds": trained - started,
            "publish_seconds": time.time() - trained,
        }

        self.activity = f"recording step {step}"
        if self._ranks.rank == 0:
            self._wait(self._buffer.record_step(StepReport(advantages, metrics | times | transport)))
        if config.checkpoint.snapshot_every and step % config.checkpoint.snapshot_every == 0:
            self._save_model(self._folder.snapshots / step_name(step))

    def _learn(self, batch: BatchSummary) -> tuple[list[Advantages], Metrics]:
        tokens = BufferTokens(batch, self._buffer, self._wait)
        rewarded, kl = self._learner.with_kl_in_rewards(batch.groups, tokens)

        def estimate() -> list[Advantages]:
            if needs_tokens(self._config.loss):
                return [self._estimator(tokens.with_tokens(group)) for group in rewarded]
            return [self._estimator(group) for group in rewarded]

        # A user's estimator may keep state or use random numbers, so one rank runs it for all.
        advantages = self._ranks.from_rank_zero(estimate)
        return advantages, self._learner.step(batch.groups, advantages, batch.step, tokens) | kl

    def _publish(
        self, learner: Learner, number: int, evaluate: bool = False, probed: bool = True, lasting: bool = False
    ) -> dict[str, Any]:
        """Sends the weights and announces them through the buffer. On rank 0, returns the transport's metrics.

        Lasting weights stay available to generators that come later, as those of an evaluation must.
        """
        self.activity = f"publishing version {number}"
        version = PolicyVersion(self._restart_id, number)
        evaluate = evaluate and self._has_eval_tasks
        if evaluate:
            self._evaluated.add(number)
        sent = send_weights(learner, self._sender, version, lasting or evaluate)
        probe = make_probe(learner, number, self._config.weights) if probed else None
        if sent is None:
            return {}
        self._wait(self._buffer.publish(WeightUpdate(version, sent.refs, probe), evaluate))
        return {"weight_transport": sent.transport, "weight_bytes": sent.size}

    # Saving.

    def _checkpoint(self, step: int) -> None:
        """Writes a step's checkpoint, unless it exists. Generators keep running meanwhile."""
        if step == self._checkpointed:
            return
        self._checkpointed = step
        self.activity = f"writing checkpoint {step}"
        if self._ranks.rank > 0:
            self._learner.save(self._ranks.broadcast())
            return

        def fill(draft: Location) -> Checksums:
            files = self._learner.save(self._ranks.broadcast(draft))
            files |= self._wait(self._buffer.save_state(draft))
            self._folder.confirm_writing()
            return files

        self._folder.confirm_writing()
        self._folder.checkpoints.write(step, step in self._evaluated, fill)
        self._wait(self._buffer.checkpoint_saved())

    def _save_model(self, folder: Location) -> None:
        with contextlib.ExitStack() as stack:
            draft = None
            if self._ranks.rank == 0:
                self._folder.confirm_writing()
                draft = stack.enter_context(folder.draft())
            self._learner.save_model(self._ranks.broadcast(draft))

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
        if restored.has_eval_tasks:
            self._repeat_unfinished_evaluations(spec, restored)

        self._learner = self._load(spec, source)
        due = source is None or not is_own or step == config.train.steps or source.evaluated
        self._publish(self._learner, step, evaluate=due and step not in restored.evaluated)
        self._checkpoint(step)  # A branch gets its own, and from then on does not need its source.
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
            self._publish(self._load(spec, source), source.step if source else 0, evaluate=True)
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
        return Learner(self._config, spec, checkpoint.location if checkpoint else None, self._ranks)
