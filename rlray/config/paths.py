"""The files that a config names, and how their paths come to mean the same in every actor."""

import copy
import glob
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlray.config.schema import Config
from rlray.config.training import NAMED_TEMPLATES

SAMPLES = Path(__file__).parents[1] / "samples"
# The keys whose paths are Python files or modules, before a colon and a name.
CODE_KEYS = ("env.reward", "env.code", "env.tools", "env.render", "env.parse", "loss.advantage", "loss.objective")


def unmixed_key(key: str) -> str:
    """`env.mix.NAME.url` means what `env.url` does."""
    return re.sub(r"^env\.mix\.[^.]+\.", "env.", key)


def map_inputs(data: dict[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    """A copy of plain settings, valid or not, with `change(key, value)` in place of each value that may be a path."""

    def visit(section: Any, name: Any, key: str) -> None:
        if isinstance(section, dict) and isinstance(section.get(name), str) and section[name]:
            section[name] = change(key, section[name])

    def code(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [code(key, item) for item in value]
        if isinstance(value, dict) and "function" in value:
            return value | {"function": code(key, value["function"])}
        if isinstance(value, dict) and isinstance(value.get("command"), list):  # An MCP server and its script.
            parts = value["command"]
            return value | {"command": [change(key, part) if str(part).endswith(".py") else part for part in parts]}
        source, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        return f"{change(key, source)}:{name}" if source else value

    def visit_code(section: dict[str, Any], kind: str) -> None:
        for name in [name for name in section if f"{kind}.{name}" in CODE_KEYS]:
            section[name] = code(f"{kind}.{name}", section[name])

    data = copy.deepcopy(data)
    visit(data, "model", "model")
    if isinstance(chat := data.get("chat"), dict) and chat.get("template") not in NAMED_TEMPLATES:
        visit(chat, "template", "chat.template")
    for env in filter(None, [_part(data, "env"), *_entries(data, "env", "mix"), *_entries(data, "eval", "sets")]):
        for name in ("path", "eval_path", "server"):
            visit(env, name, f"env.{name}")
        visit_code(env, "env")
    visit_code(_part(data, "loss"), "loss")
    return data


def _part(data: dict[str, Any], name: str) -> dict[str, Any]:
    return data[name] if isinstance(data.get(name), dict) else {}


def _entries(data: dict[str, Any], section: str, name: str) -> list[dict[str, Any]]:
    entries = _part(_part(data, section), name)
    return [_part(entries, entry) for entry in entries]


def anchor_paths(data: dict[str, Any], *folders: Path) -> dict[str, Any]:
    """Points each input path at the first of `folders` that holds it. What none holds stays as written."""

    def locate(key: str, value: str) -> str:
        if key in CODE_KEYS and not value.endswith(".py"):  # A module's name.
            return value
        for folder in folders:
            path = os.path.abspath(folder / os.path.expanduser(value))
            # Any folder, such as a run's, may have the name of a sample.
            if os.path.exists(os.path.join(path, "openenv.yaml") if key == "env.server" else path):
                return path
            pattern = os.path.join(glob.escape(str(folder)), os.path.expanduser(value))
            if key.endswith("path") and "://" not in value and next(glob.iglob(pattern, recursive=True), None):
                return os.path.normpath(pattern)
        return value

    data = map_inputs(data, locate)
    if isinstance(data.get("init_from"), str):
        run, at, step = data["init_from"].rpartition("@")
        data["init_from"] = (run and locate("init_from", run)) + at + step
    return data


def resolve(config: Config, lasting: Path | None = None) -> Config:
    """The config with every path taken from the working folder; or runs from `lasting`, where that is temporary."""

    def absolute(run: Path | str) -> str:
        return run if isinstance(run, str) else os.path.abspath((lasting or Path.cwd()) / run.expanduser())

    data = anchor_paths(config.to_dict(), Path.cwd()) | {"output": absolute(config.output)}
    if config.init_from:  # Also when that run is gone, which a branch that has begun does not mind.
        data["init_from"] = f"{absolute(config.branch[0])}@{config.branch[1]}"
    return Config.model_validate(data)
