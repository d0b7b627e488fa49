"""A run's folder: who may write to it, and what it holds."""

import contextlib
import json
import math
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rlray.config import Config
from rlray.config.resume import (
    KEPT_SETTINGS,
    changed_meaning,
    recorded_lora,
    same_location,
    with_recorded_defaults,
    with_recorded_lora,
    with_recorded_model,
    with_recorded_rows,
)
from rlray.config.yaml_text import parse_yaml
from rlray.errors import RunError, UserError
from rlray.store.checkpoints import Checkpoints, by_step, step_name
from rlray.store.disk import Disk
from rlray.store.location import Location
from rlray.store.status import StatusBoard

_HEADER = "# An rlray run, format 1. These are its resolved settings.\n"
SMOKE = ".smoke"
# What `rlray eval`, `rlray check`, or a start that failed early, leaves behind.
_HARMLESS = {".driver.lock", ".tmp", SMOKE, "logs", "evals.jsonl"}
# A network file system may take a moment to show another machine's write.
SHARING_SECONDS = 10


class RunFolder:
    """The files of one run. `where` is a path, or the URI of a folder in a bucket."""

    def __init__(self, where: Path | str, claim: str | None = None) -> None:
        self.root = locate(where)
        self.model = self.root / "model"
        self.snapshots = self.root / "snapshots"
        self.claim = claim or uuid.uuid4().hex
        """Identifies this object as the run's driver (see `driving`) or its writer (see `begin_writing`)."""
        self.checkpoints = Checkpoints(self.root)
        self.status = StatusBoard(self.root, self.claim)

    def __str__(self) -> str:
        return str(self.root)

    @property
    def is_run(self) -> bool:
        self.root.check_reachable()  # Every command asks this first, so a wrong address is reported at once.
        text = (self.root / "config.yaml").read() or b""
        return text.startswith(b"# An rlray run")

    @property
    def has_begun(self) -> bool:
        """Whether a start here would be a resume."""
        return self.is_run and (bool(self.checkpoints.steps()) or self._has_trained())

    def create(self) -> None:
        """Makes the folder, unless it already holds something other than a run."""
        with self._as_the_users_error():
            self._check_ours()
            self._try_writing()

    def continued(self, config: Config) -> Config:
        """Returns the config to run here. A run keeps its model's commit, and the defaults that it has trained with."""
        with self._as_the_users_error():
            if self.has_begun:
                before = self.saved_config()
                return with_recorded_model(before, with_recorded_defaults(before, config))
            if config.init_from:
                source = RunFolder(config.branch[0])
                if source.is_run:
                    before = source.saved_config()
                    config = with_recorded_rows(before, config, branch=True)
                    return with_recorded_model(before, with_recorded_lora(before, config))
        return config

    def check(self, config: Config) -> int:
        """Makes the checks of `driving` without creating the folder. Returns the step that a run would resume from."""
        with self._as_the_users_error():
            self._check_ours()
            if isinstance(self.root, Disk):
                path = self.root.path
                nearest_existing = next(folder for folder in (path, *path.parents) if folder.exists())
                tempfile.TemporaryFile(dir=nearest_existing).close()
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
        if self.is_run:
            return
        foreign = set(self.root.names()) - _HARMLESS
        if foreign:
            raise UserError(f"output: {self} is no rlray run but holds {min(foreign)}. Choose another folder.")

    @contextlib.contextmanager
    def logs(self) -> Iterator[Path]:
        """Yields a local folder for log files. A bucket gets them when the block ends, even if it raises."""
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
            previous = {name: (self.root / name).read() for name in ("config.yaml", KEPT_SETTINGS)}
            self.record_settings(config)
            with self.status.showing(newest):
                try:
                    yield self.status
                except UserError:
                    # A resume can still be refused: only the buffer can tell, for example, that the rows have changed.
                    # The folder then keeps the settings that it was trained with.
                    if newest and not self.status.has_run:
                        for name, text in previous.items():
                            if text:
                                (self.root / name).write(text)
                    raise

    def record_settings(self, config: Config) -> None:
        """Writes the settings that the run trains with. Only its driver may call this."""
        config_text = _HEADER + yaml.safe_dump(config.to_dict(), sort_keys=False)
        (self.root / "config.yaml").write(config_text.encode())
        (self.root / KEPT_SETTINGS).write(json.dumps(config.to_dict()).encode())

    def _has_trained(self) -> bool:
        return any(row["kind"] == "train" for row in self.metrics())

    def _check_settings(self, config: Config) -> int:
        """Refuses a config that cannot run in this folder. Returns the newest checkpoint's step, or 0."""
        if isinstance(self.root, Disk):
            _check_one_file_system(self.root.path)
        newest = max(self.checkpoints.steps(), default=0)
        if "model" in self.root.names() and not newest:
            raise UserError(f"output: {self} is a finished run without checkpoints. Choose another folder.")
        if config.init_from and not newest:
            _check_branch(config)
        if newest or self._has_trained():
            self._check_continues(config, newest)
        return newest

    def _check_continues(self, config: Config, newest: int) -> None:
        changes = changed_meaning(self.saved_config(), config)
        if changes:
            raise UserError(
                f"{self} holds a run with other settings:\n  " + "\n  ".join(changes) + "\n"
                "Choose another output. To carry on from one of its checkpoints there, set init_from=RUN@STEP."
            )
        if config.train.steps < newest:
            raise UserError(f"train.steps is {config.train.steps}, but {self} has a checkpoint of step {newest}")

    def saved_config(self) -> dict[str, Any]:
        """Returns the settings that the run was trained with. In a copy without hidden files, config.yaml has them."""
        kept = (self.root / KEPT_SETTINGS).read()
        return dict(json.loads(kept)) if kept else self.edited_config()

    def edited_config(self) -> dict[str, Any]:
        """Returns the settings in config.yaml, which the user may have edited."""
        return dict(parse_yaml((self.root / "config.yaml").read() or b"", f"{self}/config.yaml"))

    def check_shared(self, claim: str, node: str) -> None:
        """Verifies that a learner's node can read and write the same folder that the driver has claimed."""
        self._wait_to_see_claim("driver", claim, f"the learner's node {node}")

    def join_writing(self) -> None:
        """Verifies that the buffer's node can write under the claim that the learner gave to `begin_writing`."""
        self._wait_to_see_claim("learner", self.claim, "the buffer, on the driver's node,")

    def _wait_to_see_claim(self, owner: str, claim: str, reader: str) -> None:
        deadline = time.monotonic() + SHARING_SECONDS
        try:
            while (self.root / f".{owner}").read() != claim.encode():
                if time.monotonic() > deadline:
                    raise UserError(
                        f"output: {reader} does not see the {owner}'s {self}. "
                        "Use a folder that both have mounted, or an s3:// or gs:// URI."
                    )
                time.sleep(0.5)
            self._try_writing()
        except OSError as error:
            raise UserError(f"output: {reader} cannot use {self}: {error.strerror or error}") from None

    def _try_writing(self) -> None:
        trial = self.root / ".tmp" / self.claim
        trial.write(b"", durable=False)
        trial.remove()

    def begin_writing(self) -> None:
        """Makes this object the only writer of results. An earlier learner may live on behind a network partition."""
        (self.root / ".learner").write(self.claim.encode())

    def confirm_writing(self) -> None:
        """Raises a RunError if another learner has called `begin_writing` since this one did."""
        if (self.root / ".learner").read() != self.claim.encode():
            raise RunError(f"Another learner has taken over {self}")

    def roll_back(self, step: int) -> list[dict[str, Any]]:
        """Removes all that was written after `step`, and returns the rows of metrics that remain."""
        scratch = self.root / ".tmp"
        for name in scratch.names():
            leftover = scratch / name
            if leftover.names():  # Only folders are removed. A single file may be one that the driver is writing.
                leftover.remove()
        self.checkpoints.remove_incomplete()
        for folder in (self.root / "trajectories", self.snapshots):
            for entry_step, entry in by_step(folder).items():
                if entry_step > step:
                    entry.remove()
        rows = [row for row in self.metrics() if row["step"] <= step]
        (self.root / "metrics.jsonl").write("".join(json.dumps(row) + "\n" for row in rows).encode())
        return rows

    def metrics(self) -> list[dict[str, Any]]:
        """Returns the rows of metrics.jsonl. A last line that a crash cut short is left out."""
        text = (self.root / "metrics.jsonl").read() or b""
        lines = text.split(b"\n")[:-1]
        try:
            return [json.loads(line) for line in lines if line]
        except ValueError as error:
            raise UserError(f"{self.root / 'metrics.jsonl'} has a line that is not JSON: {error}") from None

    def append_metrics(self, row: dict[str, Any], name: str = "metrics.jsonl") -> dict[str, Any]:
        """Appends a row and returns it as written. JSON has no NaN or infinity, so those become null."""
        row = {key: _finite_or_none(value) for key, value in row.items()}
        (self.root / name).append(json.dumps(row).encode() + b"\n")
        return row

    def trajectories(self, step: int) -> Location:
        """The Parquet file of a step's episodes."""
        return self.root / "trajectories" / f"{step_name(step)}.parquet"


def locate(where: Path | str) -> Location:
    """Returns the Location of a folder's path, or of a URI in a bucket."""
    if isinstance(where, Path):
        return Disk(where, where / ".tmp")
    from rlray.store.remote import Remote  # Brings in pyarrow.

    return Remote(where)


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _check_one_file_system(run: Path) -> None:
    """Files are written in `.tmp` and renamed into place, which works only within one file system."""
    for name in ("checkpoints", "snapshots", "trajectories"):
        folder = run / name
        if folder.exists() and folder.stat().st_dev != run.stat().st_dev:
            raise UserError(f"output: {folder} is on another file system. Put the whole run there.")


def _check_branch(config: Config) -> None:
    """Checks `init_from`. A branch takes its weights from the checkpoint, but tokenizer and engines from `model`."""
    source_run, step = config.branch
    source = RunFolder(source_run)
    if not source.is_run:
        raise UserError(f"init_from: {source} is no rlray run")
    settings = source.saved_config()
    model = settings["model"]
    if not same_location(model, settings["output"], config.model, str(source)):
        raise UserError(f"init_from: {source} was trained from {model}, so model must be the same")
    lora = recorded_lora(settings)
    if lora != config.lora:
        raise UserError(
            f"init_from: {source} was trained with {lora.model_dump() if lora.rank else 'no LoRA'}, so lora must be "
            "the same. To change it, write the checkpoint out with `rlray export`, and name that folder as model."
        )
    source.checkpoints.of(step)  # Raises if there is no such checkpoint.
    if config.train.steps <= step:
        raise UserError(f"train.steps is {config.train.steps}, and a branch counts on from step {step}. Raise it.")
