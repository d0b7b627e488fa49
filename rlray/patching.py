"""Replaces attributes of a dependency's module, where that has no setting or hook for what rlray needs."""

import contextlib
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def replaced(module: ModuleType, **values: object) -> Iterator[None]:
    """Replaces these attributes for the length of a block. Raises if the module no longer has one."""
    originals = {name: getattr(module, name) for name in values}
    vars(module).update(values)
    try:
        yield
    finally:
        vars(module).update(originals)
