"""A run's folder: who may write to it, and what it holds."""

import contextlib
import json
import math
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from rlray.config import Config, LoraConfig
from rlray.config.resume import KEPT_SETTINGS, changed_meaning, same_location
from rlray.config.yaml_text import parse_yaml
from rlray.errors import RunError, UserError
from rlray.store.checkpoints import Checkpoints, by_step, step_name
from rlray.store.disk import Disk
from rlray.store.location import Location
from rlray.store.status import StatusBoard

if TYPE_CHECKING:
    import pyarrow as pa

_HEADER = "# An rlray run, format 1. These are its resolved settings.\n"
SMOKE = ".smoke"
# What `rlray eval`, `rlray check`, or a start that failed early, leaves behind.
_HARMLESS = {".driver.lock", ".tmp", SMOKE, "logs", "evals.jsonl"}
# A network file system may take a moment to show another machine's write.
SHARING_SECONDS = 10


class RunFolder:
    def __init__(self, place: Path | str, claim: str | None = None) -> None:
        self.root = root = _locate(place)
        self.model, self.snapshots = root / "model", root / "snapshots"
        self.claim = claim or uuid.uuid4().hex
        """Tells this object's `driving` or `writing` from any other."""
        self.checkpoints, self.status = Checkpoints(root), StatusBoard(root, self.claim)

    def __str__(self) -> str:
        return str(self.root)

    @property
    def is_run(self) -> bool:
        return ((self.root / "config.yaml").read() or b"").startswith(b"# An rlray run")

    def create(self) -> None:
        """Makes the folder, unless it holds something else than a run."""
        with self._as_the_users_error():
            self._check_ours()
            self._try_writing()

    def check(self, config: Config) -> int:
        """Refuses what `driving` would, but makes no folder. Gives the step that the run would resume from."""
        with self._as_the_users_error():
            self._check_ours()
            if isinstance(root := self.root, Disk):
                tempfile.TemporaryFile(dir=next(p for p in (root.path, *root.path.parents) if p.exists())).close()
            else:
                self._try_writing()
            return self._check_settings(config)

    @contextlib.contextmanager
    def _as_the_users_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"output: cannot write to {self}: {error.strerror or error}") from None

    def _check_ours(self) -> None:
        if not self.is_run and (foreign := set(self.root.names()) - _HARMLESS):
            raise UserError(f"output: {self} is no rlray run but holds {min(foreign)}. Choose another folder.")

    @contextlib.contextmanager
    def logs(self) -> Iterator[Path]:
        """A folder on this machine for log files. A bucket gets them when the block ends, however it does."""
        logs = self.root / "logs"
        if isinstance(logs, Disk):
            logs.path.mkdir(exist_ok=True)
            yield logs.path
            return
        stack = contextlib.ExitStack()
        try:
            yield stack.enter_context(logs.receiving())
        finally:
            with contextlib.suppress(OSError):
                stack.close()

    @contextlib.contextmanager
    def driving(self, config: Config) -> Iterator[StatusBoard]:
        """Claims the folder for one driver, as a new run or as the continuation of the same one."""
        self.create()
        with self.status.exclusive():
            newest = self._check_settings(config)
            if not newest and not self._has_trained():
                (self.root / "metrics.jsonl").remove()
            before = {name: (self.root / name).read() for name in ("config.yaml", KEPT_SETTINGS)}
            (self.root / "config.yaml").write((_HEADER + yaml.safe_dump(config.to_dict(), sort_keys=False)).encode())
            (self.root / KEPT_SETTINGS).write(json.dumps(config.to_dict()).encode())
            with self.status.showing(newest):
                try:
                    yield self.status
                except UserError:  # A resume may yet be refused, as for other rows, which only the buffer can tell.
                    for name, text in before.items():
                        if text and newest and not self.status.has_run:
                            (self.root / name).write(text)
                    raise

    def _has_trained(self) -> bool:
        return any(row["kind"] == "train" for row in self.metrics())

    def _check_settings(self, config: Config) -> int:
        if isinstance(root := self.root, Disk):  # Their files are made in .tmp, and renamed.
            for part in (root.path / name for name in ("checkpoints", "snapshots", "trajectories")):
                if part.exists() and part.stat().st_dev != root.path.stat().st_dev:
                    raise UserError(f"output: {part} is on another file system. Put the whole run there.")
        newest = max(self.checkpoints.steps(), default=0)
        if "model" in self.root.names() and not newest:
            raise UserError(f"output: {self} is a finished run without checkpoints. Choose another folder.")
        if config.init_from and not newest:
            _check_branch(config)
        if newest or self._has_trained():
            self._check_continues(config, newest)
        return newest

    def _check_continues(self, config: Config, newest: int) -> None:
        if changes := changed_meaning(self.saved_config(), config):
            raise UserError(
                f"{self} holds a run with other settings:\n  " + "\n  ".join(changes) + "\n"
                "Choose another output. To carry on from one of its checkpoints there, set init_from=RUN@STEP."
            )
        if config.train.steps < newest:
            raise UserError(f"train.steps is {config.train.steps}, but {self} has a checkpoint of step {newest}")

    def saved_config(self) -> dict[str, Any]:
        """As it was trained with. A copy of the run may lack its hidden files."""
        kept = (self.root / KEPT_SETTINGS).read()
        return dict(json.loads(kept)) if kept else self.edited_config()

    def edited_config(self) -> dict[str, Any]:
        return dict(parse_yaml((self.root / "config.yaml").read() or b"", f"{self}/config.yaml"))

    def check_shared(self, claim: str, node: str) -> None:
        """Proves that this node reads and writes the very folder that the driver has claimed."""
        deadline = time.monotonic() + SHARING_SECONDS
        try:
            while (self.root / ".driver").read() != claim.encode():
                if time.monotonic() > deadline:
                    raise UserError(
                        f"output: the learner's node {node} does not see the driver's {self}. "
                        "Use a folder that both have mounted, or an s3:// or gs:// URI."
                    )
                time.sleep(0.5)
            self._try_writing()
        except OSError as error:
            raise UserError(f"output: the learner's node {node} cannot use {self}: {error.strerror or error}") from None

    def _try_writing(self) -> None:
        trial = self.root / ".tmp" / self.claim
        trial.write(b"", durable=False)
        trial.remove()

    def begin_writing(self) -> None:
        """Takes the results over from any earlier learner, which may live on where the network is cut."""
        (self.root / ".learner").write(self.claim.encode())

    def confirm_writing(self) -> None:
        if (self.root / ".learner").read() != self.claim.encode():
            raise RunError(f"Another learner has taken over {self}")

    def roll_back(self, step: int) -> list[dict[str, Any]]:
        """Removes all that was written after `step`, and gives the metrics that remain."""
        scratch = self.root / ".tmp"
        for leftover in (scratch / name for name in scratch.names()):
            if leftover.names():  # A single file may be the driver's.
                leftover.remove()
        self.checkpoints.sweep()
        for folder in (self.root / "trajectories", self.snapshots):
            for later in (entry for number, entry in by_step(folder).items() if number > step):
                later.remove()
        rows = [row for row in self.metrics() if row["step"] <= step]
        (self.root / "metrics.jsonl").write("".join(json.dumps(row) + "\n" for row in rows).encode())
        return rows

    def metrics(self) -> list[dict[str, Any]]:
        """A last line that a crash cut short is left out."""
        lines = ((self.root / "metrics.jsonl").read() or b"").split(b"\n")[:-1]
        try:
            return [json.loads(line) for line in lines if line]
        except ValueError as error:
            raise UserError(f"{self.root / 'metrics.jsonl'} has a line that is not JSON: {error}") from None

    def append_metrics(self, row: dict[str, Any], name: str = "metrics.jsonl") -> dict[str, Any]:
        """Gives the row as written. JSON has no NaN, so such a figure becomes null."""
        row = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
        (self.root / name).append(json.dumps(row).encode() + b"\n")
        return row

    def write_trajectories(self, step: int, table: "pa.Table") -> None:
        import pyarrow as pa  # Slow to import, and `rlray status` has no use for it.
        import pyarrow.parquet as pq

        pq.write_table(table, sink := pa.BufferOutputStream(), compression="zstd")
        (self.root / "trajectories" / f"{step_name(step)}.parquet").write(sink.getvalue().to_pybytes())


def _locate(place: Path | str) -> Location:
    if isinstance(place, Path):
        return Disk(place, place / ".tmp")
    from rlray.store.remote import Remote  # Brings in pyarrow.

    return Remote(place)


def _check_branch(config: Config) -> None:
    """A branch takes its weights from the checkpoint, but its tokenizer and its engines from `model`."""
    source, step = RunFolder(config.branch[0]), config.branch[1]
    if not source.is_run:
        raise UserError(f"init_from: {source} is no rlray run")
    settings = source.saved_config()
    if not same_location(model := settings["model"], settings["output"], config.model, str(source)):
        raise UserError(f"init_from: {source} was trained from {model}, so model must be the same")
    if (lora := LoraConfig(**settings["lora"])) != config.lora:
        raise UserError(
            f"init_from: {source} was trained with {lora.model_dump() if lora.rank else 'no LoRA'}, so lora must be "
            "the same. To change it, write the checkpoint out with `rlray export`, and name that folder as model."
        )
    source.checkpoints.of(step)
    if config.train.steps <= step:
        raise UserError(f"train.steps is {config.train.steps}, and a branch counts on from step {step}. Raise it.")
