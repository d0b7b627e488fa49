"""Commands that run on a cluster as Ray jobs."""

import contextlib
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rlray.cluster.job_context import secret_values
from rlray.cluster.jobs import Jobs
from rlray.cluster.own_objects import rows_in_files
from rlray.cluster.package import Package
from rlray.config import Config, check_trainable, run_location
from rlray.config.yaml_text import parse_yaml
from rlray.errors import RunError, UserError
from rlray.models.source import with_local_base
from rlray.monitor.progress import Progress
from rlray.store.run_folder import RunFolder
from rlray.text import printable

logger = logging.getLogger(__name__)
CONFIG_NAME = "rlray-job.yaml"


def submit(
    command: Sequence[str], config: Config, address: str, runtime_env: str | None, include: Sequence[Path], wait: bool
) -> int:
    """Runs `rlray COMMAND` as a job with the config and its files. Returns its exit status, or 0 without `wait`."""
    check_trainable(config)
    secrets = secret_values(config)
    settings = _read_runtime_env(runtime_env)
    package = Package()
    with Progress(0, sys.stdout), rows_in_files(config) as readable:
        jobs = Jobs(address)
        _include_working_dir(package, settings)
        for path in include:
            package.include(path)
        shipped_config = package.take(with_local_base(readable))
        texts = {CONFIG_NAME: yaml.safe_dump(shipped_config.to_dict(), sort_keys=False)}
        # A stopped job gets time for a large checkpoint. The driver gives up by itself if that makes no progress.
        grace = config.recovery.stop_timeout + 1800
        run = _run_name(str(config.output)) if command[0] == "train" else None
        job = jobs.submit([*command, CONFIG_NAME], package, texts, settings, secrets, grace, run)
        logger.info("Submitted %s. To stop it: ray job stop %s --address %s", job, job, jobs.address)
        if run and not wait:
            _note_submitted(run, job)
            _log_run_folder(config.output)
            logger.info("`rlray status`, `logs` and `stop` take that folder, and --address %s", jobs.address)
    if not wait:
        return 0
    try:
        return jobs.follow(job, _print_job_line)
    except KeyboardInterrupt:
        _print_job_line(f"The job goes on. To follow it again: ray job logs {job} --follow --address {jobs.address}")
        return 1


def run_on_head(command: Sequence[str], address: str) -> int:
    """Runs a short command on the head, for a run whose folder this machine cannot see."""
    jobs = Jobs(address)
    job = jobs.submit(command, Package(), {}, {}, {}, grace=5)
    return jobs.follow(job, _print_job_line)


def status_of_job(run: str, as_json: bool, address: str) -> int:
    job, is_live = Jobs(address).newest_for(_run_name(run))
    options = ["--json"] if as_json else []
    if is_live:
        options.append(f"--job={job}")
    return run_on_head(["status", *options, "--", run], address)


def stop_job(run: str, wait: bool, address: str) -> int:
    """Stops the job that trains a run. If `rlray submit` did not start it, the head asks through the run's folder."""
    jobs = Jobs(address)
    job, is_live = jobs.newest_for(_run_name(run))
    if not job or not is_live:
        return run_on_head(["stop", *([] if wait else ["--no-wait"]), "--", run], address)
    _print_job_line(f"Asked the job {job} to stop after a checkpoint.")
    jobs.stop(job, wait)
    if wait:
        _print_job_line("It has ended.")
        _forget_submitted(_run_name(run))
    return 0


def logs_of_job(run: str, name: str | None, lines: int, follow: bool, address: str) -> int:
    """Shows the log of the job that trains a run, which exists before the run's folder does. Other logs are there."""
    jobs = Jobs(address)
    job, _ = jobs.newest_for(_run_name(run))
    if name or not job:
        options = [f"--lines={lines}", *(["--follow"] if follow else [])]
        return run_on_head(["logs", *options, "--", run, *([name] if name else [])], address)
    if follow:
        with contextlib.suppress(RunError):  # How the job has ended is no failure of this command.
            jobs.follow(job, _print_job_line)
    else:
        for line in jobs.log_lines(job)[-lines:]:
            print(printable(line))
    return 0


def _run_name(run: str) -> str:
    """A run's folder or URI in one spelling."""
    return run.rstrip("/") if "://" in run else os.path.abspath(os.path.expanduser(run))


def _note_submitted(run: str, job: str) -> None:
    """Lets `rlray status` find the job before its driver has begun, if this machine can reach the run's folder."""
    with contextlib.suppress(UserError, RunError, OSError):
        location = run_location(run)
        if isinstance(location, str) or location.parent.is_dir() or location.is_relative_to(Path.cwd()):
            folder = RunFolder(location)
            folder.create()
            folder.status.note_submitted(job)


def _forget_submitted(run: str) -> None:
    with contextlib.suppress(UserError, RunError, OSError):
        RunFolder(run_location(run)).status.forget_submitted()


def _include_working_dir(package: Package, settings: dict[str, Any]) -> None:
    """Moves a runtime_env's `working_dir` into the package, which becomes the job's working folder."""
    folder = settings.pop("working_dir", None)
    if not folder:
        return
    if not Path(folder).is_dir() or not Path(folder).samefile("."):
        raise UserError("--runtime-env: working_dir can only be `.`. Name further files with --include.")
    package.include(Path(), settings.get("excludes") or ())


def _log_run_folder(output: Path | str) -> None:
    if isinstance(output, Path) and not output.expanduser().is_absolute():
        logger.info(
            "Run folder: %s, if the head has this working folder. Otherwise the job's log names it.",
            os.path.abspath(output),
        )
    else:
        logger.info("Run folder: %s", output)


def _print_job_line(line: str) -> None:
    """Prints a line of a job's log. The job's error message goes to stderr, as that of a local command does."""
    stream = sys.stderr if line.startswith("rlray: ") else sys.stdout
    print(printable(line), file=stream, flush=True)


def _read_runtime_env(source: str | None) -> dict[str, Any]:
    """Parses `--runtime-env`, which is JSON text or the name of a YAML file."""
    if source is None:
        return {}
    try:
        text = source if source.lstrip().startswith("{") else Path(source).read_bytes()
    except OSError as error:
        raise UserError(f"--runtime-env: cannot read {source}: {error.strerror}") from None
    settings = parse_yaml(text, "--runtime-env")
    if not isinstance(settings, dict):
        raise UserError("--runtime-env should hold keys such as `pip` or `env_vars`")
    return settings
