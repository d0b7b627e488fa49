"""Tasks, and the seeds that derive from them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on `parts` alone, in every process and release."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


@dataclass(frozen=True)
class Task:
    id: str
    seed: int
    """The same for all plays of one draw, so that a group plays one problem."""
    payload: dict[str, Any] = field(default_factory=dict)
    """A dataset row's columns as JSON values, without the prompt's unless a template made the prompt."""
    prompt: str | list[Any] | None = None
    """A dataset row's prompt: text, messages or token ids."""
    env: str = ""
    """In a mix, the name of its environment."""


class PreflightTask(NamedTuple):
    """A task to check before training."""

    eval_set: str
    """Whose template and reward it is tried on."""
    where: str
    task: Task


class TaskSource(Protocol):
    """As text, it says how many tasks it has."""

    @property
    def fingerprint(self) -> str:
        """Changes when the same draw would give another task."""

    def task_at(self, index: int) -> Task:
        """Task number `index` of the endless training stream."""

    def held_out(self, count: int) -> list[Task]:
        """Up to `count` tasks that are never drawn; the same on every call."""

    def preflight_tasks(self, longest: int | None) -> Iterator[tuple[str, Task]]:
        """After where it came from: each task, or else the first and the `longest` by prompt."""
