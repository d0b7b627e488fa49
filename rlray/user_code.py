"""Imports what a config names as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rlray.errors import UserError


def find_callable(key: str, spec: str) -> Callable[..., Any]:
    """`key` is the setting that errors name."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise UserError(f"{key} is {spec!r}. Write file.py:function or module:function")
    path = Path(source).absolute() if source.endswith(".py") else None
    if path and not path.is_file():
        raise UserError(f"{key}: {source} is neither beside the config nor in the working folder")
    if not path and os.getcwd() not in sys.path:  # Ray's actors have it, and the `rlray` command does not.
        sys.path.append(os.getcwd())
    try:
        module = _import_file(path) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - The user's module may raise anything.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise UserError(f"{key}: importing {source} failed{where}: {type(error).__name__}: {error}") from None
    found = getattr(module, name, None)
    if not callable(found):
        raise UserError(f"{key}: {source} has no function {name}, nor such a class")
    return found


@cache  # Functions of one file share what it has loaded.
def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))  # As for a script, the files beside it can be imported.
    name = path.stem
    while name in sys.modules:
        name = f"user_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
