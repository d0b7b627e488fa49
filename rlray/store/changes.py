"""A run's `changes.jsonl`: the settings that were changed when it resumed."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from rlray.store.location import Location


class Change(NamedTuple):
    step: int
    """The last step that was trained with the old value."""
    key: str
    old: Any
    new: Any

    @property
    def values(self) -> str:
        """`OLD to NEW`."""
        texts = ["unset" if value is None else json.dumps(value, ensure_ascii=False) for value in (self.old, self.new)]
        return " to ".join(texts)

    def __str__(self) -> str:
        return f"After step {self.step}, {self.key} changed from {self.values}."


class Changes:
    def __init__(self, run: Location) -> None:
        self.file = run / "changes.jsonl"

    def all(self) -> list[Change]:
        changes = []
        for line in (self.file.read() or b"").splitlines():
            with contextlib.suppress(ValueError, TypeError):  # A damaged line must not keep the run from resuming.
                changes.append(Change(**json.loads(line)))
        return changes

    def add(self, changes: list[Change]) -> None:
        earlier = self.all()
        # A driver may have been killed after it wrote these, and before it wrote the new settings.
        if changes and earlier[-len(changes) :] != changes:
            self._write([*earlier, *changes])

    def roll_back(self, step: int) -> None:
        """Dates later changes at `step`, since the steps after it are trained again with the new values."""
        changes = self.all()
        if any(change.step > step for change in changes):
            self._write(change._replace(step=min(change.step, step)) for change in changes)

    def _write(self, changes: Iterable[Change]) -> None:
        self.file.write("".join(json.dumps(change._asdict()) + "\n" for change in changes).encode())
