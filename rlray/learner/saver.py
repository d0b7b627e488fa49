"""Writes checkpoints, snapshots and the final model from staged copies, while the learner trains the next step."""

import contextlib
from concurrent.futures import Future

from rlray.buffer.service import BufferService
from rlray.learner.background import Background
from rlray.learner.checkpoint import StagedFiles
from rlray.learner.learner import Learner
from rlray.learner.ranks import Ranks
from rlray.learner.shares import Wait
from rlray.store.checkpoints import Checksums, step_name
from rlray.store.location import Location
from rlray.store.run_folder import RunFolder


class Saver:
    """All ranks call the same methods, and each writes its own files. A save first waits for the one before.

    While it is written, a checkpoint takes 12 bytes of host memory for each trained weight and a snapshot 4, divided
    among the ranks.
    """

    def __init__(self, folder: RunFolder, buffer: BufferService, wait: Wait, ranks: Ranks) -> None:
        self._folder = folder
        self._buffer = buffer
        self._wait = wait
        self._ranks = ranks.background
        self._background = Background("saver")

    def save_step(
        self, learner: Learner, step: int, *, snapshot: bool, checkpoint: bool, evaluated: bool, reported: Future[None]
    ) -> None:
        """Stages a step's snapshot, its checkpoint or both, and starts writing them.

        The checkpoint counts only once the snapshot is written, and the step has been `reported` and recorded.
        """
        self._background.wait()
        model_files = learner.stage_model() if snapshot else None
        checkpoint_files = learner.stage_checkpoint() if checkpoint else None
        if checkpoint and self._ranks.rank == 0:
            self._wait(self._buffer.stage_state())

        def write() -> None:
            if model_files:
                self._write_model(model_files, self._folder.snapshots / step_name(step))
            if checkpoint_files:
                self._write_checkpoint(checkpoint_files, step, evaluated, reported)

        self._background.start(write)

    def save_final_model(self, learner: Learner) -> None:
        """Writes `model/`, and returns when it is complete."""
        self._background.wait()
        self._write_model(learner.stage_model(), self._folder.model)

    def check(self) -> None:
        """Raises if a save has failed."""
        self._background.check()

    def wait(self) -> None:
        self._background.wait()

    def close(self, timeout: float) -> None:
        self._background.close(timeout)

    def _write_checkpoint(self, files: StagedFiles, step: int, evaluated: bool, reported: Future[None]) -> None:
        if self._ranks.rank > 0:
            files.add_to_checkpoint(self._ranks.broadcast())
            return

        def fill(draft: Location) -> Checksums:
            checksums = files.add_to_checkpoint(self._ranks.broadcast(draft))
            reported.result()
            checksums |= self._wait(self._buffer.save_state(draft))
            self._folder.confirm_writing()
            return checksums

        self._folder.confirm_writing()
        self._folder.checkpoints.write(step, evaluated, fill)
        self._wait(self._buffer.checkpoint_saved(step))

    def _write_model(self, files: StagedFiles, folder: Location) -> None:
        with contextlib.ExitStack() as stack:
            draft = None
            if self._ranks.rank == 0:
                self._folder.confirm_writing()
                draft = stack.enter_context(folder.draft())
            files.write(self._ranks.broadcast(draft))
