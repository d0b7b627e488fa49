"""Where a run's paths lead, also when Ray has started the driver as a job."""

import json
import os
from pathlib import Path

import psutil

from rlray.config import Config
from rlray.config.paths import map_inputs, resolve
from rlray.errors import UserError

SUBMITTED_FROM = "RLRAY_SUBMITTED_FROM"


def in_package() -> bool:
    """Whether the working folder is Ray's copy of a job's files. Every node has one, and none of them lasts."""
    return "working_dir" in json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})


def with_lasting_paths(config: Config) -> Config:
    """The config with paths that hold for this run on every node, and for the next start too."""
    if not in_package():
        return resolve(config)
    runs = [config.output, *config.branch[:1]] if config.init_from else [config.output]
    relative = any(isinstance(run, Path) and not run.expanduser().is_absolute() for run in runs)
    config = resolve(config, lasting_folder() if relative else None)
    if isinstance(config.output, Path) and config.output.is_relative_to(Path.cwd()):
        raise UserError(f"output: {config.output} is in the job's own folder, which Ray removes")
    here = os.getcwd() + os.sep
    return Config.model_validate(map_inputs(config.to_dict(), lambda key, value: value.removeprefix(here)))


def lasting_folder() -> Path:
    """Where a job's relative `output` lands: the submitter's folder if this node has it, or else Ray's own."""
    if os.path.isdir(submitted := os.environ.get(SUBMITTED_FROM, "")):
        return Path(submitted)
    for parent in psutil.Process().parents():
        if parent.name() == "raylet" and os.access(folder := Path(parent.cwd()), os.W_OK):
            return folder
    raise UserError("output: a job's own folder does not last. Give an absolute path, or an s3:// or gs:// URI.")
