"""The commands that look at an existing run or steer it: `status`, `logs`, `report`, `scale` and `stop`."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlray.cluster.job_context import in_package, lasting_folder
from rlray.config import run_location
from rlray.errors import RunError, UserError
from rlray.monitor.diagnosis import MAX_STEPS, WINDOW, Diagnosis
from rlray.monitor.logs import DRIVER, log_files
from rlray.store.location import Location
from rlray.store.metrics_file import Score, best_step
from rlray.store.run_folder import RunFolder
from rlray.store.status import ENDED
from rlray.text import printable

POLL_SECONDS = 0.5
# How much of a log's end is read for each line that is asked for.
BYTES_PER_LINE = 1000
_NOT_RUNNING = (*ENDED, "interrupted")


def show_status(run: str, as_json: bool, live_job: str | None = None) -> None:
    """`live_job` is a job for this run that the cluster has taken, and that has not ended."""
    with open_run(run, may_be_submitted=True, must_exist=not live_job) as folder:
        status = folder.status.read(live_job)
        diagnosis = Diagnosis(None, [])
        status |= {"reward": None, "evaluation": None, "best": None}
        if folder.is_run:
            rows = folder.metrics_file.first_and_last(WINDOW, MAX_STEPS + 1)
            diagnosis = Diagnosis.of(rows, folder.saved_config())
            status |= _results(rows, folder.metrics_file.evaluation_scores())
    if as_json:
        print(json.dumps(status | diagnosis.to_dict()))
    else:
        lines = [*_status_lines(status), *diagnosis.lines(), status.get("error", "")]
        print(printable("\n".join(lines).rstrip()))


def _results(rows: list[dict[str, Any]], evaluations: dict[int, Score]) -> dict[str, Any]:
    """The latest step's reward, and the latest and the best evaluation, as far as there are any."""
    results: dict[str, Any] = {}
    steps = [row for row in rows if row["kind"] == "train"]
    if steps:
        results["reward"] = steps[-1].get("reward")
    if evaluations:
        for name, step in (("evaluation", max(evaluations)), ("best", best_step(evaluations, evaluations))):
            results[name] = {"step": step, evaluations[step].name: evaluations[step].value}
    return results


def _status_lines(status: dict[str, Any]) -> Iterator[str]:
    heading = f"{status['state']} at step {status['step']}"
    if "steps" in status:
        heading += f" of {status['steps']}"
    if status.get("job"):
        heading += f", as job {status['job']}"
    yield heading
    if status["state"] == "submitted":
        yield "Its driver has not begun here. If that lasts, run `rlray logs` with the cluster's --address."
    if status["reward"] is not None:
        yield f"Reward: {status['reward']:.3f} in the latest step"
    if status["evaluation"]:
        yield f"Evaluation: {_evaluation_text(status['evaluation'])}. The best is {_evaluation_text(status['best'])}."
    for actor in status["actors"]:
        yield _actor_line(actor)
    for actor in status.get("starting", []):
        yield f"{actor['name']:<14}waiting for Ray to start it"


def _evaluation_text(evaluation: dict[str, Any]) -> str:
    value = f"{evaluation['reward']:.3f}" if "reward" in evaluation else f"a loss of {evaluation['loss']:.3f}"
    return f"{value} at step {evaluation['step']}"


def _actor_line(actor: dict[str, Any]) -> str:
    line = f"{actor['name']:<14}{actor['node']:<16}pid {actor['pid']:<9}{actor['activity']}"
    if actor.get("version") is not None:
        line += f" on version {actor['version']}"
    if actor["leaving"]:
        line += ", leaving"
    return line


def show_logs(run: str, name: str | None, lines: int, follow: bool) -> None:
    """Prints the ends of the logs whose names start with `name`. The default is the driver's, or else all."""
    with open_run(run, may_be_submitted=True) as folder:
        files = log_files(folder.root / "logs")
        has_driver_log = any(other.startswith(DRIVER) for other in files)
        prefix = name or (DRIVER if has_driver_log or follow else "")
        if not follow and not any(other.startswith(prefix) for other in files):
            raise UserError(_no_such_log(folder, name, list(files)))

        offsets: dict[str, int] = {}
        last_shown = None
        while True:
            is_live = folder.status.read()["state"] not in _NOT_RUNNING
            for file_name, file in log_files(folder.root / "logs").items():
                if not file_name.startswith(prefix):
                    continue
                new_lines, offsets[file_name] = _new_lines(file, offsets.get(file_name), lines)
                if new_lines and file_name != last_shown:
                    new_lines.insert(0, f"==> {file_name} <==")
                    last_shown = file_name
                for line in new_lines:
                    print(printable(line), flush=True)
            if not (follow and is_live):
                break
            time.sleep(max(POLL_SECONDS, folder.root.poll_seconds))
    others = sorted({other.rpartition("-")[0] or other for other in files if not other.startswith(prefix)})
    if name is None and others:
        print(printable(f"\nTo see another log, add its name: {', '.join(others)}"))


def _no_such_log(folder: RunFolder, name: str | None, names: list[str]) -> str:
    if names:
        return f"{folder} has no log whose name starts with {name}, only {', '.join(names)}"
    return f"{folder} has no logs yet. A bucket gets them when the run ends. For a job's log, add --address."


def _new_lines(file: Location, offset: int | None, count: int) -> tuple[list[str], int]:
    """Returns a file's lines from `offset`, or its last `count` lines, and the offset of its end."""
    with file.open() as opened:
        size = opened.size()
        start = max(0, size - count * BYTES_PER_LINE) if offset is None else offset
        data = opened.read_at(size - start, start) if start < size else b""
    lines = [line.decode(errors="replace") for line in data.splitlines()]
    return (lines[-count:] if offset is None else lines), size


def report_run(run: str) -> None:
    from rlray.monitor.report import write_report  # It brings in pyarrow, which `status` should not wait for.

    with open_run(run) as folder:
        report = write_report(folder)
        print(printable(f"Wrote {report}"), flush=True)


def scale_run(run: str, generator_count: int) -> None:
    with open_run(run) as folder:
        folder.status.request_generators(generator_count)
    print(f"Asked for {generator_count} generators.")


def stop_run(run: str, wait: bool) -> None:
    """Asks the run to write a checkpoint and end. With `wait`, returns once it has."""
    with open_run(run, may_be_submitted=True) as folder:
        status = folder.status.read()
        if status["state"] in _NOT_RUNNING:
            print(f"Nothing is running: the run is {status['state']} at step {status['step']}.")
            return
        folder.status.request_stop()
        if status["state"] == "submitted":
            print(printable(f"The job {status['job']} will stop as soon as it begins here. --address ends it now."))
            return
        print("Asked the run to stop after a checkpoint.", flush=True)
        if not wait:
            return
        # The driver has deadlines of its own, and a dead one loses its lock.
        while folder.status.is_live():
            time.sleep(max(POLL_SECONDS, folder.root.poll_seconds))
        status = folder.status.read()
        if status["state"] not in ("stopped", "done"):
            raise RunError(f"The run is {status['state']} at step {status['step']}. {status.get('error', '')}".strip())
        steps = folder.checkpoints.steps()
        checkpoint = f"Its newest checkpoint is of step {steps[-1]}." if steps else "It has no checkpoint."
        print(f"The run is {status['state']}. {checkpoint}")


@contextlib.contextmanager
def open_run(run: str, may_be_submitted: bool = False, must_exist: bool = True) -> Iterator[RunFolder]:
    """Opens the run that the RUN argument names. An OSError within the block becomes a UserError."""
    try:
        location = run_location(run)
    except ValueError as error:
        raise UserError(f"RUN: {error}") from None
    if isinstance(location, Path) and not location.is_absolute() and in_package():
        location = lasting_folder() / location  # Where a job with this relative `output` has put the run.
    try:
        folder = RunFolder(location)
        if must_exist and not folder.is_run and not (may_be_submitted and folder.status.submitted_job()):
            raise UserError(f"{folder} is no rlray run")
        yield folder
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"Cannot use {error.filename or run}: {error.strerror or error}") from None
