"""The interface to a file or a folder of a run. `Disk` implements it for folders, and `Remote` for buckets."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, Self


class LockedError(Exception):
    """Another process holds the lock."""


class OpenFile(Protocol):
    """A file that several threads can read at once."""

    def size(self) -> int: ...

    def read_at(self, count: int, offset: int, /) -> bytes:
        """Returns `count` bytes, or fewer if the file ends before. `offset` must be within the file."""


class Location(Protocol):
    """A file or a folder, which need not exist. It can be pickled for another node. Storage faults are OSErrors."""

    @property
    def atomic_folders(self) -> bool:
        """Whether `draft` and `remove` are atomic. If not, only the file written last shows a folder to be complete."""

    @property
    def poll_seconds(self) -> float:
        """The time to leave between polls or rewrites of one file."""

    @property
    def impatient(self) -> Self:
        """The same place, for polls. Its calls fail at once in an outage, which a bucket's otherwise wait out."""

    def __truediv__(self, name: str) -> Self:
        """The entry of this folder with that name."""

    def read(self) -> bytes | None:
        """Returns the file's content, or None if there is no such file."""

    def check_reachable(self) -> None:
        """Raises an OSError at once if the storage's address leads nowhere, which other calls take for an outage."""

    def open(self) -> AbstractContextManager[OpenFile]:
        """Opens the file for reading, or raises FileNotFoundError. Only what is read is transferred."""

    def write(self, data: bytes, durable: bool = True) -> None:
        """Replaces the file atomically: readers see the old content or the new, whenever the writer stops."""

    def append(self, data: bytes) -> None:
        """Adds to the end of the file, which is created if needed."""

    def names(self) -> list[str]:
        """Returns the sorted names of the folder's entries, or an empty list if there is no such folder."""

    def fetch(self, owner: object) -> Path:
        """Returns a local folder with this folder's files, which can be read for as long as `owner` lives."""

    def receiving(self) -> AbstractContextManager[Path]:
        """Yields an empty local folder, whose files are added to this folder if the block does not raise."""

    def draft(self) -> AbstractContextManager[Self]:
        """Yields an empty folder that any node can add to. It replaces this folder if the block does not raise."""

    def move(self, target: Self) -> None:
        """Moves the folder to `target`, replacing what is there."""

    def remove(self) -> None:
        """Removes the file or the folder, if there is one."""

    def lock(self) -> AbstractContextManager[None]:
        """Locks the file, or raises LockedError if another process has. The lock of a killed process comes free."""

    def is_locked(self) -> bool:
        """Whether a live process holds the lock."""
