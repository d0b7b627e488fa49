"""Finds the paths in a config, and resolves them so that they mean the same in every actor."""

import glob
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from rlray.config.schema import Config, run_location
from rlray.config.section import PathKind
from rlray.config.training import NAMED_TEMPLATES
from rlray.config.walk import Setting, map_settings

SAMPLES = Path(__file__).parents[1] / "samples"

# The environment variable in which `rlray submit` tells a job the submitter's working folder.
SUBMITTED_FROM = "RLRAY_SUBMITTED_FROM"
# In a job's package, what was outside of that folder has its absolute path under this one.
ELSEWHERE = "elsewhere"

RUN_KINDS = frozenset({PathKind.RUN, PathKind.RUN_AT_STEP})
INPUT_KINDS = frozenset(PathKind) - RUN_KINDS
"""The files that a run reads and that a job has to ship. Run folders stay where they are."""
CODE_KINDS = frozenset({PathKind.CODE, PathKind.COMMAND})
"""The inputs that are Python files or modules."""

PathChange = Callable[[Setting, str], str]
"""Takes a setting and a path in its value, and returns the path to put in its place."""


def map_paths(data: dict[str, Any], change: PathChange, kinds: Collection[PathKind] = INPUT_KINDS) -> dict[str, Any]:
    """Returns a config's plain data, valid or not, with `change` applied to each path of the given kinds.

    `change` also gets what may stand in place of a path, such as a hub name or a module's name.
    """

    def visit(setting: Setting) -> Any:
        if setting.path_kind not in kinds:
            return setting.value
        if setting.path_kind in CODE_KINDS and isinstance(setting.value, list):
            return [_change_path_in(item, setting, change) for item in setting.value]
        return _change_path_in(setting.value, setting, change)

    return map_settings(data, visit)


def _change_path_in(text: Any, setting: Setting, change: PathChange) -> Any:
    if not isinstance(text, str):
        return text
    path = _path_at_start(text, setting.path_kind)
    if not path:
        return text
    return change(setting, path) + text.removeprefix(path)


def _path_at_start(text: str, kind: PathKind | None) -> str:
    """The part of a value that may be a path. It is empty if there is none."""
    match kind:
        case PathKind.CODE:
            return text.rpartition(":")[0]
        case PathKind.RUN_AT_STEP:
            return text.rpartition("@")[0]
        case PathKind.COMMAND if not text.endswith(".py"):
            return ""
        case PathKind.TEMPLATE if text in NAMED_TEMPLATES:
            return ""
    return text


def anchor_paths(data: dict[str, Any], *folders: Path) -> dict[str, Any]:
    """Points each input, and the run to branch from, at the first of `folders` that holds it.

    What none of them holds stays as written.
    """

    def locate(setting: Setting, path: str) -> str:
        return _locate(path, setting.path_kind, folders)

    return map_paths(data, locate, INPUT_KINDS | {PathKind.RUN_AT_STEP})


def _locate(path: str, kind: PathKind | None, folders: Collection[Path]) -> str:
    if kind is PathKind.CODE and not path.endswith(".py"):  # A module's name.
        return path
    expanded = os.path.expanduser(path)
    for folder in folders:
        candidate = os.path.abspath(folder / expanded)
        # A server is known by its manifest, since any folder, such as a run's, may have the name of a sample.
        required = os.path.join(candidate, "openenv.yaml") if kind is PathKind.SERVER else candidate
        if os.path.exists(required):
            return candidate
        if kind is PathKind.DATA and "://" not in path:
            pattern = os.path.join(glob.escape(str(folder)), expanded)
            if any(glob.iglob(pattern, recursive=True)):
                return os.path.normpath(pattern)
    if path.startswith(f"{ELSEWHERE}/") and os.path.exists(path.removeprefix(ELSEWHERE)):
        return path.removeprefix(ELSEWHERE)  # The first release recorded a job's own paths.
    return path


def as_submitted(data: dict[str, Any]) -> dict[str, Any]:
    """Returns a config's plain data with the paths that a job's inputs have on the submitter's machine."""

    def original(setting: Setting, path: str) -> str:
        is_module = setting.path_kind is PathKind.CODE and not path.endswith(".py")
        return path if is_module else submitted_path(path)

    return map_paths(data, original)


def submitted_path(path: str) -> str:
    """Returns the path from which a file in a job's package was taken. Any other path stays as it is."""
    if path.startswith(f"{ELSEWHERE}/"):
        return path.removeprefix(ELSEWHERE)
    submitted_from = os.environ.get(SUBMITTED_FROM)
    if submitted_from and not os.path.isabs(path) and (os.path.exists(path) or glob.glob(path, recursive=True)):
        return os.path.normpath(os.path.join(submitted_from, path))
    return path


def resolve(config: Config, lasting: Path | None = None) -> Config:
    """Returns the config with its relative paths taken from the working folder.

    Where the working folder is temporary, as in a job, run folders are taken from `lasting` instead.
    """

    def absolute_run(setting: Setting, path: str) -> str:
        run = run_location(path)
        if isinstance(run, str):  # A URI.
            return run
        return os.path.abspath((lasting or Path.cwd()) / run.expanduser())

    # A run folder need not exist: the output may be new, and a branch that has begun does without its source.
    data = map_paths(config.to_dict(), absolute_run, RUN_KINDS)
    return Config.model_validate(anchor_paths(data, Path.cwd()))
