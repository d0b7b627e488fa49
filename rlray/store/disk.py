"""A run in a folder. Writes are whole or absent, whenever the process or the machine stops."""

import contextlib
import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from rlray.errors import RunError
from rlray.store.location import LockedError


@dataclass(frozen=True)
class Disk:
    path: Path
    scratch: Path
    """Where things are made, on the same file system, before they get their name."""
    whole_folders = True
    pace = 0.0

    def __truediv__(self, name: str) -> "Disk":
        return Disk(self.path / name, self.scratch)

    def __str__(self) -> str:
        return str(self.path)

    def read(self) -> bytes | None:
        try:
            return self.path.read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def write(self, data: bytes, durable: bool = True) -> None:
        with self._aside() as path:
            path.write_bytes(data)
            _put(path, self.path, durable)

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
        with self._aside() as folder:
            folder.mkdir()
            yield folder
            for file in [path for path in folder.rglob("*") if path.is_file()]:
                _put(file, self.path / file.relative_to(folder))

    @contextlib.contextmanager
    def draft(self) -> Iterator["Disk"]:
        with self._aside() as folder:
            folder.mkdir()
            yield (draft := Disk(folder, self.scratch))
            draft.move(self)

    def move(self, target: "Disk") -> None:
        if target.names():
            target.remove()
        _put(self.path, target.path)

    def remove(self) -> None:
        if self.path.is_dir():
            with self._aside() as path:  # Never leaves half of it under its name.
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
        """Needs no leave to write, so that anyone may look at a run."""
        try:
            with self.path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    @contextlib.contextmanager
    def _aside(self) -> Iterator[Path]:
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
                f"The disk is full: cannot write {self}. Earlier checkpoints are whole. Free some space and run again."
            ) from None


def _put(source: Path, target: Path, durable: bool = True) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if durable:
        _sync(source)
    source.replace(target)
    if durable:
        _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
