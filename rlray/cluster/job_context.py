"""What a driver needs to know when Ray may have started it as a job: which paths last, and where its secrets are.

The command line imports this module before it knows whether Ray is needed, so Ray is not imported at the top.
"""

import json
import os
from pathlib import Path
from typing import Any

import psutil

from rlray.config import Config
from rlray.config.paths import SUBMITTED_FROM, map_paths, resolve
from rlray.errors import UserError
from rlray.redaction import keep_secret

# The environment variable in which `rlray submit` tells a job the key under which the head node keeps its secrets.
SECRETS_KEY = "RLRAY_SECRETS_KEY"


def in_package() -> bool:
    """Whether the working folder is Ray's copy of a job's files. Every node has one, and none of them lasts."""
    return "working_dir" in _job_config().get("runtime_env", {})


def job_id() -> str | None:
    """The id under which this process was submitted as a job, if it was."""
    job_id: str | None = _job_config().get("metadata", {}).get("job_submission_id")
    return job_id


def _job_config() -> dict[str, Any]:
    return dict(json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")))


def with_lasting_paths(config: Config) -> Config:
    """Returns the config with paths that are valid on every node, and also when the run is started again."""
    if not in_package():
        return resolve(config)

    run_folders = [config.output]
    if config.init_from:
        run_folders.append(config.branch[0])
    any_relative = any(isinstance(folder, Path) and not folder.expanduser().is_absolute() for folder in run_folders)
    config = resolve(config, lasting_folder() if any_relative else None)
    if isinstance(config.output, Path) and config.output.is_relative_to(Path.cwd()):
        raise UserError(f"output: {config.output} is in the job's own folder, which Ray removes")

    # Each node has its copy of the job's files at another path, so inputs stay relative to the working folder.
    prefix = os.getcwd() + os.sep
    return Config.model_validate(map_paths(config.to_dict(), lambda setting, path: path.removeprefix(prefix)))


def lasting_folder() -> Path:
    """The base of a job's relative `output`: the submitter's folder if this node has it, or else the raylet's."""
    submitted_from = os.environ.get(SUBMITTED_FROM, "")
    if os.path.isdir(submitted_from):
        return Path(submitted_from)
    for parent in psutil.Process().parents():
        if parent.name() == "raylet" and os.access(parent.cwd(), os.W_OK):
            return Path(parent.cwd())
    raise UserError("output: a job's own folder does not last. Give an absolute path, or an s3:// or gs:// URI.")


def take_secrets() -> None:
    """Moves the secrets that `rlray submit` left in the head node's memory into this process's environment."""
    key = os.environ.pop(SECRETS_KEY, None)
    if not key:
        return
    from rlray.cluster.ray_internals import pop_package

    os.environ.update(json.loads(pop_package(os.environ["RAY_ADDRESS"], key) or "{}"))


def secret_values(config: Config) -> dict[str, str]:
    """The values of the run's secrets, by name. From now on this process hides them in all that it writes."""
    names = config.secrets
    keep_secret(names)
    for name in names:
        if name not in os.environ:
            raise UserError(f"The secret {name} is not set in the environment")
    return {name: os.environ[name] for name in names}
