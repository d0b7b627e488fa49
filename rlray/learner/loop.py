"""The learner's loop: restore, then take a batch, step, publish and record, until the last step."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rlray.algorithms.advantages import Estimator, alternating, make_estimator
from rlray.buffer.messages import Batch, BufferClient, BufferState
from rlray.buffer.results import group_of
from rlray.config import Config
from rlray.data.arrow import group_rows, to_table
from rlray.data.trajectory import Advantages, Group
from rlray.errors import UserError
from rlray.learner.cuts import load_cut, save_cut
from rlray.learner.learner import Figures, Learner
from rlray.learner.metrics import batch_metrics, wait_metrics
from rlray.learner.probe import make_probe
from rlray.learner.ranks import Ranks
from rlray.learner.uses import record_uses, roll_back_uses
from rlray.models.spec import ModelSpec
from rlray.store.checkpoints import Checkpoint, Checksums, add_files, step_name
from rlray.store.location import Location
from rlray.store.run_folder import RunFolder
from rlray.weights.update import PolicyVersion, Sender, Sent, WeightUpdate

logger = logging.getLogger(__name__)
T = TypeVar("T")


class LearnerLoop:
    # `_restore` sets these.
    _learner: Learner
    _estimate: Estimator
    _evaluates: bool
    """Whether the run has held-out tasks."""
    _scores: dict[int, float]
    """The reward of each evaluated version."""
    _restored: int
    """The step that this start began from."""
    _version: int
    """The last one published."""
    _clock: float
    """The monotonic time at which `elapsed` would have been 0."""

    def __init__(
        self,
        config: Config,
        restart_id: int,
        buffer: BufferClient,
        sender: Sender,
        report: Callable[[dict[str, Any]], None],
        team: Ranks | None = None,
        smoke: bool = False,
    ) -> None:
        self._config, self._restart_id = config, restart_id
        self._buffer, self._sender, self._report = buffer, sender, report
        self._team, self._smoke = team, smoke
        self._folder = RunFolder(config.output)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="learner")
        self._evaluating: set[int] = set()
        self._stopping = False
        self.step: int | None = None
        """The last step done. None until the restore has ended."""
        self.activity = "loading the model"

    def stop(self) -> None:
        """Has `run` write a checkpoint and return, after the step that is under way."""
        self._stopping = True

    async def run(self) -> bool:
        """Says whether the run is complete."""
        with self._thread:
            step = self.step = self._restored = await self._restore()
            while step < self._config.train.steps:
                began = time.monotonic()
                if (batch := await self._collect(step + 1)) is None:
                    break
                await self._train(batch, waited=time.monotonic() - began)
                step = self.step = batch.step
                every, last = self._config.checkpoint.every, self._config.train.steps
                if step % every == 0 or step == last or step in self._evaluating:
                    await self._checkpoint(step)
            await self._checkpoint(step)
            await self._collect(None)
            if step < self._config.train.steps or self._evaluating:
                return False
            await self._write("saving the model", self._save_model, self._folder.model)
            return True

    async def _do(self, activity: str, function: Callable[..., T], *args: Any) -> T:
        """Runs slow work beside the event loop, which stays free to answer heartbeats."""
        self.activity = activity
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    async def _write(self, activity: str, function: Callable[..., T], *args: Any) -> T:
        await self._do(activity, self._folder.confirm_writing)
        return await self._do(activity, function, *args)

    async def _restore(self) -> int:
        config, folder = self._config, self._folder
        estimator = await self._do("loading the advantage", make_estimator, config.loss)
        self._estimate = alternating if self._smoke else estimator
        spec = await self._do("finding the model", ModelSpec.from_config, config)
        await self._do("taking over the run", folder.begin_writing)
        own = await self._do("verifying the checkpoint", folder.checkpoints.newest_whole)
        source = own
        if own is None and config.init_from:
            run, step = config.branch
            source = await self._do("verifying init_from", RunFolder(run).checkpoints.whole, step)
        cut = await self._do("reading the ledger", load_cut, source.path) if source else BufferState()
        if cut.step > config.train.steps:
            raise UserError(f"train.steps is {config.train.steps}, but the checkpoint is at step {cut.step}")
        self._evaluates = await self._buffer.restore(cut, source is not own)
        rows = await self._write("rolling back", folder.roll_back, cut.step)
        await self._write("rolling back", roll_back_uses, folder, config.train, cut.step)
        self._clock = time.monotonic() - max((row["elapsed"] for row in rows), default=0.0)
        self._scores = {row["step"]: row["reward"] for row in rows if row["kind"] == "eval"}
        if source:
            logger.info("%s step %d", "Resuming from" if own else f"Branching from {config.branch[0]} at", cut.step)

        # An evaluation that was cut short is done again, on the weights that were kept for it.
        if self._evaluates and cut.step and not config.init_from and 0 not in self._scores:
            await self._evaluate_again(spec, None)
        for kept in await self._do("verifying checkpoints", self._unevaluated, cut.step) if self._evaluates else ():
            await self._evaluate_again(spec, kept)

        self._learner = await self._do("loading the model", Learner, config, spec, source and source.path, self._team)
        due = own is None or own.evaluated or cut.step == config.train.steps
        await self._publish(self._learner, cut.step, due and cut.step not in self._scores, probed=True)
        await self._checkpoint(cut.step)  # A branch gets its own, and from then on does not need its source.
        return cut.step

    async def _evaluate_again(self, spec: ModelSpec, kept: Checkpoint | None) -> None:
        learner = await self._do("loading the model", Learner, self._config, spec, kept and kept.path, self._team)
        await self._publish(learner, kept.step if kept else 0, evaluate=True, probed=True)
        del learner
        gc.collect()

    def _unevaluated(self, step: int) -> list[Checkpoint]:
        """The checkpoints before `step` whose evaluation was begun and not recorded."""
        found = []
        for kept in self._folder.checkpoints.all():
            if kept.step < step and kept.evaluated and kept.step not in self._scores:
                if damage := kept.damage():
                    logger.warning("Checkpoint %d is damaged (%s), so it is not evaluated.", kept.step, damage)
                else:
                    found.append(kept)
        return found

    async def _collect(self, step: int | None) -> Batch | None:
        """Waits for the batch of `step`, or else for all evaluations. `stop` releases it; the supervisor times it."""
        while not self._stopping and (step is not None or self._evaluating):
            delivery = await self._buffer.collect(step)
            self.activity = f"waiting for {delivery.awaited}"
            for evaluated in delivery.evaluations:
                await self._write("recording an evaluation", self._record, evaluated)
                self._scores[evaluated["step"]] = evaluated["reward"]
                self._evaluating.remove(evaluated["step"])
                await self._do("removing old checkpoints", self._prune)
            if self._sender.missed_someone():
                await self._publish(self._learner, self._version, evaluate=False, probed=True, lasting=True)
            if delivery.batch:
                return delivery.batch
        return None

    async def _train(self, batch: Batch, waited: float) -> None:
        config, step, started = self._config, batch.step, time.time()
        groups, rejected = await self._do(
            "reading a batch",
            lambda: [[group_of(result) for result in part] for part in (batch.results, batch.rejected)],
        )
        advantages, figures = await self._do(f"training step {step}", self._learn, groups, step)
        trained = time.time()
        evaluate = step % config.eval.every == 0 or step == config.train.steps
        sent = await self._publish(self._learner, step, evaluate, probed=step % config.weights.probe_every == 0)
        times = {
            "started": started,
            "wait_seconds": waited,
            "train_seconds": trained - started,
            "publish_seconds": time.time() - trained,
            "weight_transport": sent.transport,
            "weight_bytes": sent.size,
        }

        def record() -> None:
            replayed = [result for result in batch.results if result.steps[0] < step]
            seen = {result.group_id for result in replayed}
            fresh = [pair for pair in zip(groups, advantages, strict=True) if pair[0].id not in seen]
            rows = [row for group, values in fresh for row in group_rows(group, step, values)]
            rows += [row for group in rejected for row in group_rows(group, filtered=True)]
            self._folder.write_trajectories(step, to_table(rows))
            record_uses(self._folder, replayed)
            # The first wait is for the generators to start, which says nothing about the run's pace.
            played = [*(group for group, _ in fresh), *rejected] if step > self._restored + 1 else []
            self._record(batch_metrics(step, groups, rejected, seen) | figures | times | wait_metrics(waited, played))
            if config.checkpoint.snapshot_every and step % config.checkpoint.snapshot_every == 0:
                self._save_model(self._folder.snapshots / step_name(step))

        for result in batch.rejected:
            if result.problem is not None:
                logger.warning("Not trained: %s", result.problem)
        await self._write(f"recording step {step}", record)

    def _learn(self, groups: list[Group], step: int) -> tuple[list[Advantages], Figures]:
        rewarded, kl = self._learner.with_kl_in_rewards(groups)
        advantages = [self._estimate(group) for group in rewarded]
        return advantages, self._learner.step(groups, advantages, step) | kl

    async def _publish(
        self, learner: Learner, version: int, evaluate: bool, probed: bool, lasting: bool = False
    ) -> Sent:
        """An evaluated version is sent as a lasting one, for any generator that joins in or takes over."""
        activity, stamp = f"publishing version {version}", PolicyVersion(self._restart_id, version)
        evaluate = evaluate and self._evaluates
        sent = await self._do(activity, self._sender.send, stamp, learner.weights(), lasting or evaluate)
        probe = await self._do(activity, make_probe, learner, version, self._config.weights) if probed else None
        await self._buffer.publish(WeightUpdate(stamp, sent.refs, probe), evaluate)
        self._version = version
        if evaluate:
            self._evaluating.add(version)
        return sent

    def _save_model(self, folder: Location) -> None:
        with folder.draft() as draft:
            self._learner.save_model(draft)

    def _record(self, row: dict[str, Any]) -> None:
        self._report(self._folder.append_metrics(row | {"elapsed": time.monotonic() - self._clock}))

    async def _checkpoint(self, step: int) -> None:
        """Generators play on meanwhile: the cut is taken first, and the weights stand still until the next step."""
        checkpoints = self._folder.checkpoints
        if step == 0 or step in await self._do("listing checkpoints", checkpoints.steps):
            return
        cut = await self._buffer.cut()

        def fill(folder: Location) -> Checksums:
            files = self._learner.save(folder) | add_files(folder, lambda local: save_cut(cut, local))
            self._folder.confirm_writing()
            return files

        await self._write(f"writing checkpoint {step}", checkpoints.write, step, step in self._evaluating, fill)
        await self._do("removing old checkpoints", self._prune)

    def _prune(self) -> None:
        self._folder.confirm_writing()
        checkpoints, settings = self._folder.checkpoints, self._config.checkpoint
        steps = checkpoints.steps()
        scored = [step for step in steps if step in self._scores and settings.keep_best]
        best = sorted(scored, key=lambda step: (self._scores[step], step))[-1:]
        for step in set(steps) - {*steps[-settings.keep :], *best, *self._evaluating}:
            checkpoints.remove(step)
