"""A run on a file system. Writes are atomic, whenever the process or the machine stops."""

import contextlib
import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader, FileIO
from pathlib import Path

from filelock import FileLock, Timeout

from rlray.errors import RunError
from rlray.store.location import LockedError
from rlray.watchdog import note_progress


class _LocalFile(BufferedReader):
    """The `OpenFile` of a file system."""

    def size(self) -> int:
        return os.fstat(self.fileno()).st_size

    def read_at(self, count: int, offset: int, /) -> bytes:
        return os.pread(self.fileno(), count, offset)


@dataclass(frozen=True)
class Disk:
    """The `Location` of a file or a folder on a file system."""

    path: Path
    scratch: Path
    """A folder on the same file system, in which files are written before they are renamed into place."""
    atomic_folders = True
    poll_seconds = 0.0

    def __truediv__(self, name: str) -> "Disk":
        return Disk(self.path / name, self.scratch)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def impatient(self) -> "Disk":
        return self

    def check_reachable(self) -> None:
        pass

    def read(self) -> bytes | None:
        try:
            return self.path.read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def open(self) -> _LocalFile:
        if not self.path.is_file():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return _LocalFile(FileIO(self.path))

    def write(self, data: bytes, durable: bool = True) -> None:
        with self._temporary_path() as path:
            path.write_bytes(data)
            _rename(path, self.path, durable)

    def append(self, data: bytes) -> None:
        with self._reporting_full_disk(), self.path.open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path)) if self.path.is_dir() else []

    def fetch(self, owner: object) -> Path:
        return self.path

    @contextlib.contextmanager
    def receiving(self) -> Iterator[Path]:
        with self._temporary_path() as folder:
            folder.mkdir()
            yield folder
            files = [path for path in folder.rglob("*") if path.is_file()]
            for file in files:
                _rename(file, self.path / file.relative_to(folder))
                note_progress()  # Syncing is where a slow disk takes its time.

    @contextlib.contextmanager
    def draft(self) -> Iterator["Disk"]:
        with self._temporary_path() as folder:
            folder.mkdir()
            draft = Disk(folder, self.scratch)
            yield draft
            draft.move(self)

    def move(self, target: "Disk") -> None:
        if target.names():
            target.remove()
        _rename(self.path, target.path)

    def remove(self) -> None:
        if self.path.is_dir():
            # The folder is renamed first, so that half of it never stays under its own name.
            with self._temporary_path() as path:
                self.path.rename(path)
        self.path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.path, timeout=1))
            except Timeout:
                raise LockedError from None
            yield

    def is_locked(self) -> bool:
        """Tests the lock without write permission, so that anyone may look at a run."""
        try:
            with self.path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    @contextlib.contextmanager
    def _temporary_path(self) -> Iterator[Path]:
        """Yields an unused path in the scratch folder, and removes whatever is left there afterwards."""
        path = self.scratch / f".{self.path.name}.{uuid.uuid4().hex[:8]}"
        try:
            with self._reporting_full_disk():
                self.scratch.mkdir(parents=True, exist_ok=True)
                yield path
        finally:
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _reporting_full_disk(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # safetensors, tokenizers and shutil each wrap the error in their own way, but all keep its text.
            if not any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
                raise
            raise RunError(
                f"The disk is full: cannot write {self}. Earlier checkpoints are intact. Free some space and run again."
            ) from None


def _rename(source: Path, target: Path, durable: bool = True) -> None:
    """Renames `source` to `target`. With `durable`, both the content and the new name survive a power cut."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if durable:
        _fsync(source)
    source.replace(target)
    if durable:
        _fsync(target.parent)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
