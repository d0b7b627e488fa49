"""Writes a run's records: trajectories, metrics and the ledger. It also removes old checkpoints.

It runs in the buffer's process, which is the only one that has all tokens of a batch.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import pyarrow as pa

from rlray.buffer import checkpoint
from rlray.buffer.evaluation import Evaluation
from rlray.buffer.messages import Batch, BufferState, StepReport
from rlray.buffer.metrics import batch_metrics, fresh_groups, limit_metrics, wait_metrics
from rlray.config import Config
from rlray.data.arrow import SCHEMA, TEACHER_SCHEMA, from_parquet, group_rows, schema_of, to_parquet, to_tables
from rlray.store.checkpoints import Checksums, add_files
from rlray.store.location import Location
from rlray.store.metrics_file import Score, best_step, evaluation_scores
from rlray.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


class RunWriter:
    """Its methods block, and are called one at a time. `open` comes first, and then `roll_back`."""

    def __init__(self, config: Config, report: Callable[[dict[str, Any]], None]) -> None:
        """`report` gets each row of metrics.jsonl once it is written."""
        self._config = config
        self._report = report
        self._schema = TEACHER_SCHEMA if config.teacher.is_set else SCHEMA
        self._folder = RunFolder(config.output)
        self._first_step = 1
        """The first step after the restore."""
        self._started = time.monotonic()
        """The time at which the `elapsed` metric would have been 0. That counts running time across resumes."""
        self._send_seconds = 0.0
        """How long the last recorded version took to send."""
        self._eval_scores: dict[int, Score] = {}
        """By weight version."""

    def open(self, claim: str) -> None:
        """Begins to write under the learner's claim. Raises a UserError if this process cannot use the folder."""
        self._folder = RunFolder(self._config.output, claim)
        self._folder.join_writing()

    def settings_changed_since(self, step: int) -> bool:
        """Whether the checkpoint of `step` may have been written under other settings than the run has now."""
        return any(change.step >= step for change in self._folder.changes.all())

    def roll_back(self, step: int) -> frozenset[int]:
        """Moves aside all that was recorded after `step`. Returns the versions whose evaluation is still recorded."""
        self._folder.confirm_writing()
        rows = self._folder.roll_back(step)
        self._forget_replays_after(step)
        self._first_step = step + 1
        self._started = time.monotonic() - max((row["elapsed"] for row in rows), default=0.0)
        self._eval_scores = evaluation_scores(rows)
        return frozenset(self._eval_scores)

    def record_step(self, batch: Batch, report: StepReport) -> None:
        """Writes a step's file of trajectories, and then its row of metrics."""
        for result in batch.rejected:
            if result.problem is not None:
                logger.warning("Not trained: %s", result.problem)
        self._folder.confirm_writing()
        tables = to_tables(_trajectory_rows(batch, report), self._schema)
        self._folder.trajectories(batch.step).write(to_parquet(tables, self._schema))
        self._record_replays(batch)

        row = batch_metrics(batch) | limit_metrics(batch, self._config.sampling.max_tokens) | report.metrics
        if not self._config.has_reward:
            row["reward"] = None
        if not self._config.loss.compares_rewards:
            row["flat_share"] = None
        # The first wait is for the generators to start, which says nothing about the run's pace.
        if batch.step > self._first_step:
            row |= wait_metrics(row["wait_seconds"], fresh_groups(batch), self._send_seconds)
        self._send_seconds = row.get("send_seconds", 0.0)
        self._append_metrics(row)

    def record_evaluation(self, evaluation: Evaluation, evaluating: Collection[int]) -> None:
        """Writes an evaluation's conversations, and then its row of metrics."""
        self._folder.confirm_writing()
        if evaluation.has_episodes:
            self._folder.evaluations(evaluation.version).write(evaluation.conversations())
        row = evaluation.metrics()
        self._eval_scores |= evaluation_scores([row])
        self._folder.metrics_file.index_evaluations(self._eval_scores)
        self._append_metrics(row)
        self.prune_checkpoints(evaluating)

    def save_state(self, state: BufferState, folder: Location) -> Checksums:
        return add_files(folder, lambda local: checkpoint.save_state(state, local, self._schema))

    def prune_checkpoints(self, evaluating: Collection[int]) -> None:
        """Removes all checkpoints but the newest, the best, and those of the versions in `evaluating`."""
        self._folder.confirm_writing()
        settings = self._config.checkpoint
        steps = self._folder.checkpoints.steps()
        keep = {*steps[-settings.keep :], *evaluating}
        evaluated = [step for step in steps if step in self._eval_scores]
        if settings.keep_best and evaluated:
            keep.add(best_step(self._eval_scores, evaluated))
        for step in set(steps) - keep:
            self._folder.checkpoints.remove(step)

    def _append_metrics(self, row: dict[str, Any]) -> None:
        elapsed = time.monotonic() - self._started
        self._report(self._folder.append_metrics(row | {"elapsed": elapsed}))

    def _record_replays(self, batch: Batch) -> None:
        """Updates the `steps` column of replayed episodes, whose only row is in the file of their first step."""
        uses = {result.group_id: list(result.steps) for result in batch.results if result.replayed}

        def updated(group_id: int, steps: list[int]) -> list[int]:
            was_trained = bool(steps)
            return uses.get(group_id, steps) if was_trained else steps

        for first_step in sorted({steps[0] for steps in uses.values()}):
            self._rewrite_steps(first_step, updated)

    def _forget_replays_after(self, step: int) -> None:
        """Removes later steps from the `steps` column. Only groups within the staleness bound can have any."""
        train = self._config.train
        if train.max_uses == 1:
            return
        earlier_bounds = [change.old for change in self._folder.changes.all() if change.key == "train.max_staleness"]
        bound = max([train.max_staleness, *earlier_bounds])
        for first_step in range(max(1, step + 1 - bound), step + 1):
            self._rewrite_steps(first_step, lambda _, steps: [use for use in steps if use <= step])

    def _rewrite_steps(self, step: int, change: Callable[[int, list[int]], list[int]]) -> None:
        file = self._folder.trajectories(step)
        data = file.read()
        if data is None:  # A branch has no files from before its start, and a user may remove old ones.
            return

        def changed(table: pa.Table) -> pa.Table:
            steps = list(map(change, table["group_id"].to_pylist(), table["steps"].to_pylist()))
            field = table.schema.field("steps")
            return table.set_column(table.schema.get_field_index("steps"), field, pa.array(steps, field.type))

        file.write(to_parquet(map(changed, from_parquet(data)), schema_of(data)))


def _trajectory_rows(batch: Batch, report: StepReport) -> Iterator[dict[str, Any]]:
    for result in batch.results:
        if not result.replayed:
            yield from group_rows(result.packed, batch.step, report.advantages[result.group_id])
    for result in batch.rejected:
        yield from group_rows(result.packed, filtered=True)
