"""A run's folder: who may write to it, and what it holds."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from filelock import FileLock, Timeout

from rlray.config import Config
from rlray.config.rules import changed_meaning
from rlray.errors import RunError, UserError
from rlray.store.checkpoints import Checkpoints, by_step, step_name
from rlray.store.files import discard, reporting_full_disk, staged, write_text
from rlray.store.status import StatusBoard

if TYPE_CHECKING:
    import pyarrow as pa

_HEADER = "# An rlray run, format 1. These are its resolved settings.\n"
# What `rlray eval`, or a start that failed early, leaves behind.
_HARMLESS = {".driver.lock", ".tmp", "logs", "evals.jsonl"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.status = Checkpoints(path), StatusBoard(path)
        self.model, self.logs = path / "model", path / "logs"
        self._config, self._metrics, self._scratch = path / "config.yaml", path / "metrics.jsonl", path / ".tmp"

    @property
    def is_run(self) -> bool:
        return self._config.is_file() and self._config.read_bytes().startswith(b"# An rlray run")

    def create(self) -> None:
        """Makes the folder, unless it holds something else than a run."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self.is_run and (foreign := {entry.name for entry in self.path.iterdir()} - _HARMLESS):
                raise UserError(f"output: {self.path} is no rlray run but holds {min(foreign)}. Choose another folder.")
            self.logs.mkdir(exist_ok=True)
        except OSError as error:
            raise UserError(f"output: cannot write to {self.path}: {error.strerror}") from None

    @contextlib.contextmanager
    def driving(self, config: Config) -> Iterator[StatusBoard]:
        """Claims the folder for one driver, as a new run or as the continuation of the same one."""
        self.create()
        with self.status.exclusive():
            newest = max((checkpoint.step for checkpoint in self.checkpoints.all()), default=0)
            if self.model.exists() and not newest:
                raise UserError(f"output: {self.path} is a finished run without checkpoints. Choose another folder.")
            if config.init_from and not newest:
                _check_branch(config)
            if newest or any(row["kind"] == "train" for row in self.metrics()):
                self._check_continues(config, newest)
            else:
                self._metrics.unlink(missing_ok=True)
            write_text(self._config, _HEADER + yaml.safe_dump(config.to_dict(), sort_keys=False))
            with self.status.showing(newest):
                yield self.status

    def _check_continues(self, config: Config, newest: int) -> None:
        if changes := changed_meaning(self.saved_config(), config):
            raise UserError(
                f"{self.path} holds a run with other settings:\n  " + "\n  ".join(changes) + "\n"
                "Choose another output. To carry on from one of its checkpoints there, set init_from=RUN@STEP."
            )
        if config.train.steps < newest:
            raise UserError(f"train.steps is {config.train.steps}, but {self.path} has a checkpoint of step {newest}")

    def saved_config(self) -> dict[str, Any]:
        return dict(yaml.safe_load(self._config.read_bytes()))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Claims the results for one learner. A predecessor that was killed a moment ago may still hold them."""
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.path / ".learner.lock", timeout=60))
            except Timeout:
                raise RunError(f"An earlier learner has not let go of {self.path} in 60 s") from None
            yield

    def roll_back(self, step: int) -> list[dict[str, Any]]:
        """Removes all that was written after `step`, and gives the metrics that remain."""
        for leftover in self._scratch.glob(".*"):
            if leftover.is_dir():
                shutil.rmtree(leftover)
        for later in (path for number, path in by_step(self.path / "trajectories").items() if number > step):
            later.unlink()
        for later in (path for number, path in by_step(self.path / "snapshots").items() if number > step):
            discard(later, self._scratch)
        rows = [row for row in self.metrics() if row["step"] <= step]
        write_text(self._metrics, "".join(json.dumps(row) + "\n" for row in rows))
        return rows

    def metrics(self) -> list[dict[str, Any]]:
        """A last line that a crash cut short is left out."""
        text = self._metrics.read_text() if self._metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1] if line]

    def append_metrics(self, row: dict[str, Any], name: str = "metrics.jsonl") -> dict[str, Any]:
        """Gives the row as written. JSON has no NaN, so such a figure becomes null."""
        row = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
        with reporting_full_disk(self.path / name), (self.path / name).open("a") as file:
            print(json.dumps(row), file=file, flush=True)
            os.fsync(file.fileno())
        return row

    def write_trajectories(self, step: int, table: "pa.Table") -> None:
        import pyarrow.parquet as pq  # Slow to import, and `rlray status` has no use for it.

        with staged(self.path / "trajectories" / f"{step_name(step)}.parquet", self._scratch) as path:
            pq.write_table(table, path, compression="zstd")

    def write_snapshot(self, step: int, save: Callable[[Path], None]) -> None:
        with staged(self.path / "snapshots" / step_name(step), self._scratch) as path:
            save(path)

    def export(self, step: int | None, target: Path) -> int:
        """Copies a checkpoint's model, by default the newest, and gives its step."""
        checkpoint = self.checkpoints.whole(step)
        with staged(target, self._scratch if target == self.model else target.parent) as path:
            shutil.copytree(checkpoint.path / "model", path)
        return checkpoint.step


def _check_branch(config: Config) -> None:
    """A branch takes its weights from the checkpoint, but its tokenizer and its engines from `model`."""
    source = RunFolder(Path(str(config.init_from).rpartition("@")[0]))
    if not source.is_run:
        raise UserError(f"init_from: {source.path} is no rlray run")
    if (model := source.saved_config()["model"]) != config.model:
        raise UserError(f"init_from: {source.path} was trained from {model}, so model must be the same")
