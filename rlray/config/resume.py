"""Compares a config with the one that its run was started with."""

import os
import re
from typing import Any

from rlray.config.paths import map_inputs, unmixed_key
from rlray.config.schema import Config

# Users edit config.yaml and train with it, so a resume is compared with this copy.
KEPT_SETTINGS = ".settings.json"


# What is learned depends on these keys and sections. All others may change between starts.
MEANING = ("model", "seed", "init_from", "env", "chat", "sampling", "train", "loss", "lora")
OPERATIONAL = {
    "train.steps",
    "loss.max_flat",
    "env.url",
    "env.replicas",
    "env.headers",
    "env.path",  # The checkpoint holds a fingerprint of the rows, so the file may move.
    "env.eval_path",
    "env.eval_split",
    "env.attempts",
    "env.skip_unplayable",
    "env.episode_timeout",
    "env.step_timeout",
    "env.connect_timeout",
    "env.block_timeout",
    "env.reward_timeout",
    "env.reward_workers",
    "env.tool_timeout",
    "env.tool_workers",
    "env.reward_concurrency",
    "env.reward_backoff",
    "env.max_unscored",
}
OPERATIONAL_IN_TOOL = {"url", "headers", "variables", "max_sessions", "connect_timeout", "sandbox"}
# Keys that the user names. A `type` that is new is that of an environment added to a mix.
CHOSEN = re.compile(r"chat\.arguments\.|env\.(type$|(reset|options|weights|server_variables|observation_rewards)\.)")


def changed_meaning(before: dict[str, Any], config: Config) -> list[str]:
    """One line for each setting that would make `config` another experiment than the saved one."""
    old, new = (_flatten(map_inputs(data, _wherever)) for data in (before, config.to_dict()))
    for flat in (old, new):
        for key in [key for key in flat if unmixed_key(key) == "env.tools"]:
            flat[key] = [{name: v for name, v in tool.items() if name not in OPERATIONAL_IN_TOOL} for tool in flat[key]]
    # A key that the saved config lacks was added by a later release, unless the user chose it.
    keys = old.keys() | {key for key in new if CHOSEN.match(unmixed_key(key))}
    for key in ("model", "init_from"):
        if same_location(str(old.get(key)), old["output"], str(new[key]), new["output"]):
            keys.discard(key)
    return [
        f"{key}: {old.get(key)!r} -> {new.get(key)!r}"
        for key in sorted(keys)
        if key.partition(".")[0] in MEANING and _matters(unmixed_key(key), old.get(key), new.get(key))
    ]


def same_location(old: str, old_run: str, new: str, new_run: str) -> bool:
    """Whether a path is the same, or has moved together with the run. Names say little: each result is a `model`."""
    local = all(map(os.path.isabs, (old, old_run, new, new_run)))
    return old == new or (local and os.path.relpath(old, old_run) == os.path.relpath(new, new_run))


def _matters(key: str, old: Any, new: Any) -> bool:
    if key == "env.server" and None in (old, new):  # It may take the place of `url`, but not of another server.
        return False
    return old != new and ".".join(key.split(".")[:2]) not in OPERATIONAL


def _wherever(key: str, path: str) -> str:
    """A job has its own copy of each file, so only their names are compared."""
    return path if key == "model" else os.path.basename(path)


def _flatten(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in data.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat
