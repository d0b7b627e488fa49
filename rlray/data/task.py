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
    """The same for all episodes of a group, so that they all get the same problem."""
    payload: dict[str, Any] = field(default_factory=dict)
    """A dataset row's columns as JSON values, without the prompt's unless a template made the prompt."""
    prompt: str | list[Any] | None = None
    """A dataset row's prompt: text, messages or token ids."""
    env: str = ""
    """In a mix, the name of its environment."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas in a dataset row's `tools` column."""
    chat_arguments: dict[str, Any] = field(default_factory=dict)
    """A row's `chat_template_kwargs`, which override `chat.arguments` for its episodes."""
    epoch: float = field(default=0.0, compare=False)
    """How many passes over its dataset's training rows came before it. It is 0 for any other task."""
    demonstration: list[dict[str, Any]] = field(default_factory=list)
    """Under `env.type: demonstrations`, the messages that follow the prompt."""


class PreflightTask(NamedTuple):
    """A task to check before training."""

    eval_set: str
    """The evaluation set whose template and reward it is tried on."""
    where: str
    """Its origin for an error message, such as a file and a row."""
    task: Task


class TaskSource(Protocol):
    """An endless stream of training tasks, and the held-out ones. Its `str` says how many tasks it has."""

    @property
    def fingerprint(self) -> str:
        """A text that changes whenever `task_at` would return other tasks."""

    def task_at(self, index: int) -> Task:
        """Task number `index` of the endless training stream."""

    def held_out(self, count: int) -> list[Task]:
        """Up to `count` tasks that are never trained on. Every call returns the same ones."""

    def preflight_tasks(self, longest: int | None) -> Iterator[tuple[str, Task]]:
        """Yields (location, task) pairs to validate: all with None, or else the first and the N longest prompts."""
