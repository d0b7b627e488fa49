"""Makes the paths in a config absolute, so that they mean the same in every actor."""

import copy
import os
from pathlib import Path
from typing import Any

from rlray.config.schema import Config

SAMPLES = Path(__file__).parents[1] / "samples"


def anchor_paths(data: dict[str, Any], *folders: Path) -> dict[str, Any]:
    """Points each input path at the first of `folders` that holds it. What none holds stays as written."""

    def locate(value: Any) -> Any:
        if not isinstance(value, str) or not value:
            return value
        found = (os.path.abspath(folder / os.path.expanduser(value)) for folder in folders)
        return next((path for path in found if os.path.exists(path)), value)

    def locate_before(separator: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        path, found, rest = value.rpartition(separator)
        return locate(path) + found + rest

    data = copy.deepcopy(data)
    if "model" in data:
        data["model"] = locate(data["model"])
    if "init_from" in data:
        data["init_from"] = locate_before("@", data["init_from"])
    if isinstance(env := data.get("env"), dict):
        env.update({key: locate(env[key]) for key in ("path", "eval_path", "server") if key in env})
        if ".py:" in str(env.get("reward")):
            env["reward"] = locate_before(":", env["reward"])
    return data


def resolve(config: Config) -> Config:
    """The config with every path taken from the working folder."""
    data = anchor_paths(config.to_dict(), Path.cwd())
    data["output"] = os.path.abspath(config.output.expanduser())
    if config.init_from:  # Also when that run is gone, which a branch that has begun does not mind.
        data["init_from"] = os.path.abspath(os.path.expanduser(data["init_from"]))
    return Config.model_validate(data)
