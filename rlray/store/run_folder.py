"""A run's folder: who may write to it, and what it holds."""

import contextlib
import json
import logging
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rlray.config import Config
from rlray.config.paths import as_submitted
from rlray.config.resume import (
    KEPT_SETTINGS,
    changed_meaning,
    recorded_changes,
    recorded_lora,
    same_location,
    with_recorded_defaults,
    with_recorded_lora,
    with_recorded_model,
    with_recorded_rows,
)
from rlray.config.yaml_text import parse_yaml
from rlray.errors import RunError, UserError
from rlray.store.changes import Change, Changes
from rlray.store.checkpoints import Checkpoints, by_step, step_name
from rlray.store.disk import Disk
from rlray.store.location import Location
from rlray.store.metrics_file import MetricsFile, append_row
from rlray.store.status import REQUEST_FILES, StatusBoard

logger = logging.getLogger(__name__)
_HEADER = "# An rlray run, format 1. These are its resolved settings.\n"
SMOKE = ".smoke"
# What `rlray eval`, `rlray check`, `rlray submit`, or a start that failed early, leaves behind.
_HARMLESS = {".driver.lock", ".tmp", SMOKE, "logs", "evals", "evals.jsonl", *REQUEST_FILES}
_SAVED_SECTIONS = {"model", "output", "env", "train", "loss", "lora"}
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
        self.metrics_file = MetricsFile(self.root)
        self.changes = Changes(self.root)
        self.status = StatusBoard(self.root, self.claim)
        self._warned_of_settings = False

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
    def driving(self, config: Config, job: str | None = None) -> Iterator[StatusBoard]:
        """Claims the folder for one driver, as a new run or as the continuation of the same one.

        `job` is the id of the Ray job that the driver runs as.
        """
        self.create()
        with self.status.exclusive():
            newest = self._check_settings(config)
            settings_files = [self.root / "config.yaml", self.root / KEPT_SETTINGS, self.changes.file]
            previous = [file.read() for file in settings_files]
            if self.has_begun:
                changes = self.changes_to(config, newest)
                self.changes.add(changes)
                for change in changes:
                    logger.info("%s", change)
            else:
                self.metrics_file.remove()
            self.record_settings(config)
            with self.status.showing(newest, job):
                try:
                    yield self.status
                except UserError:
                    # A resume can still be refused: only the buffer can tell, for example, that the rows have changed.
                    # The folder then keeps the settings that it was trained with.
                    if newest and not self.status.has_run:
                        self.changes.file.remove()
                        for file, text in zip(settings_files, previous, strict=True):
                            if text:
                                file.write(text)
                    raise

    def changes_to(self, config: Config, step: int) -> list[Change]:
        """What a resume from `step` under `config` would change."""
        return [Change(step, *change) for change in recorded_changes(self.saved_config(), config)]

    def record_settings(self, config: Config) -> None:
        """Writes the settings that the run trains with. Only its driver may call this."""
        settings = as_submitted(config.to_dict())  # A job's own copies of its inputs do not last.
        (self.root / "config.yaml").write((_HEADER + yaml.safe_dump(settings, sort_keys=False)).encode())
        (self.root / KEPT_SETTINGS).write(json.dumps(settings).encode())

    def _has_trained(self) -> bool:
        return any(row["kind"] == "train" for row in self.metrics_file.first_and_last(1, 0))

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
        file = self.root / KEPT_SETTINGS
        kept = file.read()
        if kept is not None:
            with contextlib.suppress(ValueError, TypeError):
                settings = dict(json.loads(kept))
                if settings.keys() >= _SAVED_SECTIONS:
                    return settings
            if not self._warned_of_settings:
                self._warned_of_settings = True
                logger.warning("%s is damaged, so config.yaml is taken for the settings that the run has had.", file)
        return self.edited_config()

    def edited_config(self) -> dict[str, Any]:
        """Returns the settings in config.yaml, which the user may have edited."""
        file = self.root / "config.yaml"
        settings = parse_yaml(file.read() or b"", str(file))
        missing = _SAVED_SECTIONS - set(settings) if isinstance(settings, dict) else _SAVED_SECTIONS
        if missing:
            raise UserError(f"{file} is damaged: it lacks `{min(missing)}`")
        return dict(settings)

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
        """Moves all that was recorded after `step` to `rolled_back/`, and returns the rows of metrics that remain."""
        scratch = self.root / ".tmp"
        for name in scratch.names():
            leftover = scratch / name
            if leftover.names():  # Only folders are removed. A single file may be one that the driver is writing.
                leftover.remove()
        self.checkpoints.remove_incomplete()
        earlier = [int(name) for name in (self.root / "rolled_back").names() if name.isdecimal()]
        aside = self.root / "rolled_back" / str(max(earlier, default=0) + 1)

        snapshots = {later: folder for later, folder in by_step(self.snapshots).items() if later > step}
        for later, folder in snapshots.items():
            folder.move(aside / "snapshots" / step_name(later))
        for name in ("trajectories", "evaluations"):
            for later, file in by_step(self.root / name).items():
                if later > step:
                    (aside / name / f"{step_name(later)}.parquet").write(file.read() or b"")
                    file.remove()
        self.changes.roll_back(step)
        rows = self.metrics_file.roll_back(step, aside / "metrics.jsonl")
        if aside.names():
            of_weights = f", with the snapshots of steps {', '.join(map(str, snapshots))}" if snapshots else ""
            start = (
                f"its checkpoint of step {step}" if self.checkpoints.steps() else f"step {step}, having no checkpoint"
            )
            level = logging.WARNING if snapshots or not self.checkpoints.steps() else logging.INFO
            logger.log(
                level, "The run goes on from %s. What it had recorded since is in %s%s.", start, aside, of_weights
            )
        return rows

    def metrics(self) -> list[dict[str, Any]]:
        """Returns the rows of metrics.jsonl."""
        return self.metrics_file.rows()

    def append_metrics(self, row: dict[str, Any], name: str = "metrics.jsonl") -> dict[str, Any]:
        """Appends a row, and returns it as written."""
        return append_row(self.root / name, row)

    def evaluations(self, step: int) -> Location:
        """The Parquet file of the conversations in which a step's weights were evaluated."""
        return self.root / "evaluations" / f"{step_name(step)}.parquet"

    def trajectories(self, step: int) -> Location:
        """The Parquet file of a step's episodes."""
        return self.root / "trajectories" / f"{step_name(step)}.parquet"


def locate(where: Path | str) -> Location:
    """Returns the Location of a folder's path, or of a URI in a bucket."""
    if isinstance(where, Path):
        return Disk(where, where / ".tmp")
    from rlray.store.remote import Remote  # Brings in pyarrow.

    return Remote(where)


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
