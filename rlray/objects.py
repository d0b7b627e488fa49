"""Python objects in a config: functions, classes and tables that the user's own program holds.

A config stays plain data, with a reference in the place of each: `<object 1a2b3c4d>:name` for code, and
`<rows 1a2b3c4d>` for a table. A run pickles its code as it starts, and hands it to its actors and their workers.
Nothing pickled is ever written to a run's folder.
"""

import contextlib
import functools
import os
import pickle
import re
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from rlray.errors import UserError

REFERENCE = re.compile(r"<(object|rows) [0-9a-f]{8}>")
# Names the folder in which an actor has left the pickles for itself and its workers.
_FOLDER = "RLRAY_OBJECTS"

_objects: dict[str, Any] = {}


def refer_to_code(code: Callable[..., Any]) -> str:
    """Returns what stands for a function, a class or another callable in a config."""
    named: Any = code
    while isinstance(named, functools.partial):
        named = named.func
    name = getattr(named, "__name__", type(named).__name__)
    return f"{_refer('object', code)}:{re.sub(r'[^A-Za-z0-9_]', '', name) or 'function'}"


def refer_to_rows(rows: object) -> str:
    return _refer("rows", rows)


def _refer(kind: str, value: object) -> str:
    for reference, known in _objects.items():
        if known is value:
            return reference
    reference = f"<{kind} {uuid.uuid4().hex[:8]}>"
    _objects[reference] = value
    return reference


def find_object(key: str, reference: str) -> Any:
    """Returns the object behind a reference. `key` names the setting in an error."""
    if reference in _objects:
        return _objects[reference]
    file = Path(os.environ.get(_FOLDER, ""), _file_name(reference))
    if _FOLDER not in os.environ or not file.is_file():
        raise UserError(f"{key} was a Python object of the program that started this run. Run that program again.")
    try:
        return pickle.loads(file.read_bytes())
    except Exception as error:  # noqa: BLE001 - Unpickling runs the user's imports.
        raise UserError(f"{key}: its object cannot be loaded here: {type(error).__name__}: {error}") from None


def pickle_code(settings: Iterable[tuple[str, str]]) -> dict[str, bytes]:
    """Pickles the objects of (key, reference) pairs, by their references."""
    pickles = {}
    with _own_modules_by_value():
        for key, reference in settings:
            code = find_object(key, reference)
            try:
                pickles[reference] = cloudpickle.dumps(code)
            except Exception as error:  # noqa: BLE001 - An object's own pickling may raise anything.
                raise UserError(
                    f"{key}: {getattr(code, '__name__', type(code).__name__)} cannot be sent to another process: "
                    f"{error}. Create a client, a lock or an open file inside the function, on its first call."
                ) from None
    return pickles


def publish_pickles(pickles: Mapping[str, bytes], folder: Path) -> dict[str, str]:
    """Writes pickles to a private folder. Returns the environment variable by which `find_object` finds them."""
    for reference, data in pickles.items():
        (folder / _file_name(reference)).write_bytes(data)
    return {_FOLDER: str(folder)}


def _file_name(reference: str) -> str:
    return reference.strip("<>").replace(" ", "-")


@contextlib.contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """Has the modules beside the user's program pickled with their code, since no other process could import them."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    folders = [Path.cwd(), *([Path(script).absolute().parent] if script else [])]
    modules = [module for module in list(sys.modules.values()) if _is_own(module, folders)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            with contextlib.suppress(ValueError):  # It may be known under two names.
                cloudpickle.unregister_pickle_by_value(module)


def _is_own(module: ModuleType, folders: list[Path]) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    if not isinstance(file, str) or not file.endswith(".py") or module.__name__.partition(".")[0] == "rlray":
        return False
    path = Path(file)
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    if is_installed or path.is_relative_to(sysconfig.get_path("stdlib")):
        return False
    return module.__name__ in sys.modules and any(map(path.is_relative_to, folders))
