"""The commands on an existing run's folder: `status`, `report`, `scale` and `export`."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlray.cluster.job_context import in_package, lasting_folder
from rlray.commands.export import export
from rlray.config import run_location
from rlray.errors import UserError
from rlray.monitor.diagnosis import Diagnosis
from rlray.store.run_folder import RunFolder
from rlray.text import printable


def show_status(run: str, as_json: bool) -> None:
    with _open_run(run) as folder:
        status = folder.status.read()
        diagnosis = Diagnosis.of(folder.metrics(), folder.saved_config())
    if as_json:
        print(json.dumps(status | diagnosis.to_dict()))
        return
    heading = f"{status['state']} at step {status['step']}"
    if "steps" in status:
        heading += f" of {status['steps']}"
    actor_lines = [_actor_line(actor) for actor in status["actors"]]
    lines = [heading, *actor_lines, *diagnosis.lines(), status.get("error", "")]
    print(printable("\n".join(lines).rstrip()))


def _actor_line(actor: dict[str, Any]) -> str:
    line = f"{actor['name']:<14}{actor['node']:<16}pid {actor['pid']:<9}{actor['activity']}"
    if actor.get("version") is not None:
        line += f" on version {actor['version']}"
    if actor["leaving"]:
        line += ", leaving"
    return line


def report_run(run: str) -> None:
    from rlray.monitor.report import write_report  # It brings in pyarrow, which `status` should not wait for.

    with _open_run(run) as folder:
        report = write_report(folder)
        print(printable(f"Wrote {report}"), flush=True)


def scale_run(run: str, generator_count: int) -> None:
    with _open_run(run) as folder:
        folder.status.request_generators(generator_count)
    print(f"Asked for {generator_count} generators.")


def export_run(run: str, target: Path, step: int | None, adapter: bool) -> None:
    target = target.absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already holds something. Choose a new or empty folder.")
    with _open_run(run) as folder:
        exported_step = export(folder, step, target, adapter)
    print(printable(f"Wrote step {exported_step} to {target}"))


@contextlib.contextmanager
def _open_run(run: str) -> Iterator[RunFolder]:
    """Opens the run that the RUN argument names. An OSError within the block becomes a UserError."""
    try:
        location = run_location(run)
    except ValueError as error:
        raise UserError(f"RUN: {error}") from None
    if isinstance(location, Path) and not location.is_absolute() and in_package():
        location = lasting_folder() / location  # Where a job with this relative `output` has put the run.
    try:
        folder = RunFolder(location)
        if not folder.is_run:
            raise UserError(f"{folder} is no rlray run")
        yield folder
    except OSError as error:
        raise UserError(f"Cannot use {error.filename or run}: {error.strerror or error}") from None
