"""Commands that run on a cluster as Ray jobs."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rlray.cluster.job_context import secret_values
from rlray.cluster.jobs import Jobs
from rlray.cluster.package import Package
from rlray.config import Config, check_trainable
from rlray.config.yaml_text import parse_yaml
from rlray.errors import UserError
from rlray.monitor.progress import Progress
from rlray.text import printable

logger = logging.getLogger(__name__)
CONFIG_NAME = "rlray-job.yaml"


def submit(
    command: Sequence[str], config: Config, address: str, runtime_env: str | None, include: Sequence[Path], wait: bool
) -> int:
    """Runs `rlray COMMAND` with the config and its files, and gives the job's exit status."""
    check_trainable(config)
    secrets, settings, package = secret_values(config), _runtime_env(runtime_env), Package()
    with Progress(0, sys.stdout):
        jobs = Jobs(address)
        if folder := settings.pop("working_dir", None):
            if not Path(folder).is_dir() or not Path(folder).samefile("."):
                raise UserError("--runtime-env: working_dir can only be `.`. Name further files with --include.")
            package.include(Path(), settings.get("excludes") or ())
        for path in include:
            package.include(path)
        texts = {CONFIG_NAME: yaml.safe_dump(package.take(config).to_dict(), sort_keys=False)}
        job = jobs.submit([*command, CONFIG_NAME], package, texts, settings, secrets, config.recovery.stop_timeout + 30)
        logger.info("Submitted %s. To stop it: ray job stop %s --address %s", job, job, jobs.address)
        if isinstance(config.output, Path) and not config.output.expanduser().is_absolute() and not wait:
            logger.info(
                "Run folder: %s, if the head has this working folder. Otherwise the job's log names it.",
                os.path.abspath(config.output),
            )
        elif not wait:
            logger.info("Run folder: %s", config.output)
    if not wait:
        return 0
    try:
        return jobs.follow(job, _show)
    except KeyboardInterrupt:
        _show(f"The job goes on. To follow it again: ray job logs {job} --follow --address {jobs.address}")
        return 1


def ask(command: Sequence[str], address: str) -> int:
    """Runs a short command on the head, for a run whose folder this machine cannot see."""
    jobs = Jobs(address)
    return jobs.follow(jobs.submit(command, Package(), {}, {}, {}, grace=5), _show)


def _show(line: str) -> None:
    print(printable(line), file=sys.stderr if line.startswith("rlray: ") else sys.stdout, flush=True)


def _runtime_env(source: str | None) -> dict[str, Any]:
    if source is None:
        return {}
    try:
        text = source if source.lstrip().startswith("{") else Path(source).read_bytes()
    except OSError as error:
        raise UserError(f"--runtime-env: cannot read {source}: {error.strerror}") from None
    if not isinstance(settings := parse_yaml(text, "--runtime-env"), dict):
        raise UserError("--runtime-env should hold keys such as `pip` or `env_vars`")
    return settings
