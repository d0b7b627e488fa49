"""The learner's loop: restore, then take a batch, step, publish and record, until the last step."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from rlray.buffer.messages import Batch, BufferClient, Cut
from rlray.config import Config
from rlray.data.arrow import group_rows, to_table
from rlray.data.tensors import from_tensordict
from rlray.errors import UserError
from rlray.learner.advantages import group_advantages
from rlray.learner.cuts import load_cut, save_cut
from rlray.learner.learner import Learner
from rlray.learner.metrics import batch_metrics
from rlray.learner.model import PolicyModel
from rlray.learner.publish import take_snapshot
from rlray.models.spec import ModelSpec
from rlray.store.checkpoints import branch_point
from rlray.store.run_folder import RunFolder
from rlray.weights.snapshot import Stamp, Transport

logger = logging.getLogger(__name__)
T = TypeVar("T")


class LearnerLoop:
    def __init__(
        self,
        config: Config,
        incarnation: int,
        buffer: BufferClient,
        transport: Transport,
        report: Callable[[dict[str, Any]], None],
    ) -> None:
        self._config, self._incarnation = config, incarnation
        self._buffer, self._transport, self._report = buffer, transport, report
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
        with self._thread, self._folder.writing():
            step = self.step = await self._restore()
            while step < self._config.train.steps and (batch := await self._collect(step + 1)):
                await self._train(batch)
                step = self.step = batch.step
                every, last = self._config.checkpoint.every, self._config.train.steps
                if step % every == 0 or step == last or step in self._evaluating:
                    await self._checkpoint(step)
            await self._checkpoint(step)
            await self._collect(None)
            if step < self._config.train.steps or self._evaluating:
                return False
            await self._do("saving the model", self._folder.export, step, self._folder.model)
            return True

    async def _do(self, activity: str, function: Callable[..., T], *args: Any) -> T:
        """Runs slow work beside the event loop, which stays free to answer heartbeats."""
        self.activity = activity
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    async def _restore(self) -> int:
        config, folder = self._config, self._folder
        spec = await self._do("finding the model", ModelSpec.from_config, config)
        own = await self._do("verifying the checkpoint", folder.checkpoints.newest_whole)
        source = own or (await self._do("verifying init_from", branch_point, config) if config.init_from else None)
        cut = await self._do("reading the ledger", load_cut, source.path) if source else Cut()
        if cut.step > config.train.steps:
            raise UserError(f"train.steps is {config.train.steps}, but the checkpoint is at step {cut.step}")
        self._evaluates = await self._buffer.restore(cut, source is not own)
        rows = await self._do("rolling back", folder.roll_back, cut.step)
        self._clock = time.monotonic() - max((row["elapsed"] for row in rows), default=0.0)
        self._scores = {row["step"]: row["reward"] for row in rows if row["kind"] == "eval"}
        if source:
            logger.info(
                "%s step %d", "Resuming from" if own else f"Branching from {source.path.parents[1]} at", cut.step
            )

        # An evaluation that was cut short is done again, on the weights that were kept for it.
        earlier = await self._do("verifying checkpoints", self._unevaluated, cut.step)
        for version, path in sorted((earlier if config.init_from else {0: spec.folder} | earlier).items()):
            if version < cut.step and version not in self._scores and self._evaluates:
                model = await self._do("loading the model", PolicyModel, dataclasses.replace(spec, folder=path))
                await self._publish(model, version, evaluate=True, probed=True)
                del model

        self._learner = await self._do("loading the model", Learner, config, spec, source and source.path)
        due = own is None or own.evaluated or cut.step == config.train.steps
        await self._publish(self._learner.model, cut.step, due and cut.step not in self._scores, probed=True)
        await self._checkpoint(cut.step)  # A branch gets its own, and from then on does not need its source.
        return cut.step

    def _unevaluated(self, step: int) -> dict[int, Path]:
        """The model of each checkpoint before `step` whose evaluation was begun and not recorded."""
        models = {}
        for kept in self._folder.checkpoints.all():
            if kept.step < step and kept.evaluated and kept.step not in self._scores:
                if damage := kept.damage():
                    logger.warning("Checkpoint %d is damaged (%s), so it is not evaluated.", kept.step, damage)
                else:
                    models[kept.step] = kept.path / "model"
        return models

    async def _collect(self, step: int | None) -> Batch | None:
        """Waits for the batch of `step`, or else for all evaluations. `stop` releases it; the supervisor times it."""
        began = time.monotonic()
        while not self._stopping and (step is not None or self._evaluating):
            delivery = await self._buffer.collect(step)
            self.activity = f"waiting for {delivery.awaited}"
            for evaluated in delivery.evaluations:
                for problem in evaluated.problems[:3]:
                    logger.warning("Left out of the evaluation: %s", problem)
                row = await self._do("recording an evaluation", self._record, evaluated.metrics())
                self._scores[evaluated.version] = row["reward"]
                self._evaluating.remove(evaluated.version)
                await self._do("removing old checkpoints", self._prune)
            if delivery.batch:
                self._waited = time.monotonic() - began
                return delivery.batch
        return None

    async def _train(self, batch: Batch) -> None:
        config, step, started = self._config, batch.step, time.time()
        groups, rejected = await self._do(
            "reading a batch",
            lambda: [[from_tensordict(result.group) for result in part] for part in (batch.results, batch.rejected)],
        )
        advantages = [group_advantages([play.reward for play in group.trajectories]) for group in groups]
        figures = await self._do(f"training step {step}", self._learner.step, groups, advantages)
        trained = time.time()
        evaluate = step % config.eval.every == 0 or step == config.train.steps
        await self._publish(self._learner.model, step, evaluate, probed=step % config.weights.probe_every == 0)
        times = {
            "started": started,
            "wait_seconds": self._waited,
            "train_seconds": trained - started,
            "publish_seconds": time.time() - trained,
        }

        def record() -> None:
            rows = [row for pair in zip(groups, advantages, strict=True) for row in group_rows(pair[0], step, pair[1])]
            self._folder.write_trajectories(step, to_table(rows + [r for g in rejected for r in group_rows(g)]))
            self._record(batch_metrics(step, groups, rejected) | figures | times)
            if config.checkpoint.snapshot_every and step % config.checkpoint.snapshot_every == 0:
                self._folder.write_snapshot(step, self._learner.save_model)

        for result in batch.rejected:
            logger.warning("Not trained: %s", result.problem)
        await self._do(f"recording step {step}", record)

    async def _publish(self, model: PolicyModel, version: int, evaluate: bool, probed: bool) -> None:
        arguments = (model, Stamp(self._incarnation, version), self._config.weights, self._transport, probed)
        snapshot = await self._do(f"publishing version {version}", take_snapshot, *arguments)
        await self._buffer.publish(snapshot, evaluate and self._evaluates)
        if evaluate and self._evaluates:
            self._evaluating.add(version)

    def _record(self, row: dict[str, Any]) -> dict[str, Any]:
        row = self._folder.append_metrics(row | {"elapsed": time.monotonic() - self._clock})
        self._report(row)
        return row

    async def _checkpoint(self, step: int) -> None:
        """Generators play on meanwhile: the cut is taken first, and the weights stand still until the next step."""
        if step == 0 or self._folder.checkpoints.path(step).exists():
            return
        cut = await self._buffer.cut()

        def fill(folder: Path) -> None:
            self._learner.save(folder)
            save_cut(cut, folder)

        await self._do(
            f"writing checkpoint {step}", self._folder.checkpoints.write, step, step in self._evaluating, fill
        )
        await self._do("removing old checkpoints", self._prune)

    def _prune(self) -> None:
        checkpoints, settings = self._folder.checkpoints, self._config.checkpoint
        steps = [checkpoint.step for checkpoint in checkpoints.all()]
        scored = [step for step in steps if step in self._scores and settings.keep_best]
        best = sorted(scored, key=lambda step: (self._scores[step], step))[-1:]
        for step in set(steps) - {*steps[-settings.keep :], *best, *self._evaluating}:
            checkpoints.remove(step)
