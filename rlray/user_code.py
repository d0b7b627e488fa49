"""Imports the function or class that a config names as `file.py:name` or `module:name`, or that it refers to."""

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
from rlray.objects import REFERENCE, find_object


def find_callable(key: str, spec: str) -> Callable[..., Any]:
    """Imports the callable that `spec` names. A failure is a UserError that names the setting `key`."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise UserError(f"{key} is {spec!r}. Write file.py:function or module:function")
    if REFERENCE.fullmatch(source):
        code: Callable[..., Any] = find_object(key, source)
        return code
    module = _import_source(key, source)
    found = getattr(module, name, None)
    if not callable(found):
        raise UserError(f"{key}: {source} has no function {name}, nor such a class")
    return found


def _import_source(key: str, source: str) -> ModuleType:
    """Imports a Python file by its path, or a module by its name."""
    path = None
    if source.endswith(".py"):
        path = Path(source).absolute()
        if not path.is_file():
            raise UserError(f"{key}: {source} is neither beside the config nor in the working folder")
    elif os.getcwd() not in sys.path:
        # Ray's actors can import modules from the working folder, so the `rlray` command should too.
        sys.path.append(os.getcwd())

    try:
        if path is None:
            return importlib.import_module(source)
        return _import_file(path)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - The user's module may raise anything.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f" at line {lines[-1]}" if lines else ""
        raise UserError(f"{key}: importing {source} failed{location}: {type(error).__name__}: {error}") from None


@cache  # A file is run once, so its functions share its globals.
def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))  # As for a script, the files beside it can be imported.
    name = path.stem
    while name in sys.modules:
        name = f"user_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module
