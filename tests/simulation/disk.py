"""Simulated storage in memory, for injecting torn writes. It acts as a file system or as a bucket."""

import contextlib
import io
import tempfile
from dataclasses import dataclass
from pathlib import Path


class Torn(BaseException):
    """The writing process died in the middle of a write. No handler of its own runs, so this is no Exception."""


class Storage:
    def __init__(self, rng, is_bucket):
        self.files = {}
        self.rng = rng
        self.is_bucket = is_bucket
        self.fuse = None
        """How many more writes succeed, or None if all do."""
        self.torn = 0

    def tears(self):
        """Whether the write that is about to happen is the one that is cut short."""
        if self.fuse is None:
            return False
        self.fuse -= 1
        if self.fuse >= 0:
            return False
        self.fuse = None
        self.torn += 1
        return True

    def change(self, changes, atomic):
        """Applies (key, content) pairs in order. None removes. A tear leaves a part, or if `atomic` all or none."""
        tears = self.tears()
        if tears:
            count = self.rng.choice([0, len(changes)]) if atomic else self.rng.randint(0, len(changes))
            changes = changes[:count]
        for key, content in changes:
            if content is None:
                self.files.pop(key, None)
            else:
                self.files[key] = content
        if tears:
            raise Torn


class _OpenFile(io.BytesIO):
    def size(self):
        return len(self.getvalue())

    def read_at(self, count, offset):
        return self.getvalue()[offset : offset + count]


@dataclass(frozen=True)
class Place:
    """A `Location` in a Storage."""

    storage: Storage
    key: str
    poll_seconds = 0.0

    @property
    def atomic_folders(self):
        return not self.storage.is_bucket

    @property
    def impatient(self):
        return self

    def __truediv__(self, name):
        return Place(self.storage, f"{self.key}/{name}")

    def __str__(self):
        return self.key

    def check_reachable(self):
        pass

    def read(self):
        return self.storage.files.get(self.key)

    def open(self):
        if self.read() is None:
            raise FileNotFoundError(self.key)
        return _OpenFile(self.read())

    def write(self, data, durable=True):
        self.storage.change([(self.key, data)], atomic=True)

    def append(self, data):
        before = self.read() or b""
        half = before + data[: len(data) // 2]
        self.storage.change([(self.key, half), (self.key, before + data)], atomic=self.storage.is_bucket)

    def names(self):
        return sorted({key[len(self.key) + 1 :].partition("/")[0] for key in self._keys_below()})

    @contextlib.contextmanager
    def receiving(self):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
            files = [(f"{self.key}/{file.name}", file.read_bytes()) for file in sorted(Path(folder).iterdir())]
        self.storage.change(files, atomic=False)

    @contextlib.contextmanager
    def draft(self):
        if self.storage.is_bucket:
            self.remove()
            yield self
            return
        draft = Place(self.storage, f"run/.tmp/{self.storage.rng.random()}")
        yield draft
        draft.move(self)

    def move(self, target):
        target.remove()
        keys = self._keys_below()
        copies = [(target.key + key.removeprefix(self.key), self.storage.files[key]) for key in keys]
        self.storage.change(copies + [(key, None) for key in keys], atomic=self.atomic_folders)

    def remove(self):
        self.storage.change([(key, None) for key in [self.key, *self._keys_below()]], atomic=self.atomic_folders)

    def lock(self):
        return contextlib.nullcontext()

    def _keys_below(self):
        prefix = f"{self.key}/"
        return [key for key in self.storage.files if key.startswith(prefix)]
