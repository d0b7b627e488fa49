"""Host memory that other processes on this node can read without a copy. Sharing it needs Linux's /proc."""

import contextlib
import mmap
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np


class FileRange(NamedTuple):
    """Where another process finds an array's bytes. It is valid for as long as the array is alive."""

    path: str
    offset: int
    size: int

    def map(self) -> np.ndarray:
        return np.memmap(self.path, np.uint8, "r", self.offset, (self.size,))


class _Mapping(NamedTuple):
    """A line of /proc/self/maps: the addresses from `start` to `end` show a file from `offset` on."""

    start: int
    end: int
    offset: int
    inode: int
    name: str


def shared_array(size: int) -> np.ndarray:
    """Allocates bytes in an anonymous file. Unlike a file in /dev/shm, it is freed with the array or its process."""
    if sys.platform != "linux":
        return np.zeros(size, np.uint8)
    descriptor = os.memfd_create("rlray-weights")
    try:
        os.ftruncate(descriptor, size)
        return np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
    finally:
        os.close(descriptor)  # The mapping has a descriptor of its own.


def shared_copy(data: np.ndarray) -> np.ndarray:
    copy = shared_array(data.nbytes)
    copy[:] = data
    return copy


def locate(arrays: Sequence[np.ndarray]) -> list[FileRange | None]:
    """Finds the file behind each array of bytes, or None for an array in private memory.

    Such files have no name in any folder, so they are reached through a process that has them open: this one for a
    `shared_array`, and its parent, the raylet, for Ray's object store.
    """
    mappings = _shared_mappings()
    paths = _open_files({mapping.name for mapping in mappings})
    return [_file_range(array, mappings, paths) for array in arrays]


def _file_range(array: np.ndarray, mappings: list[_Mapping], paths: dict[tuple[str, int], str]) -> FileRange | None:
    address = array.ctypes.data
    for mapping in mappings:
        if mapping.start <= address and address + array.nbytes <= mapping.end:
            path = paths.get((mapping.name, mapping.inode))
            if path is not None:
                return FileRange(path, mapping.offset + address - mapping.start, array.nbytes)
    return None


def _shared_mappings() -> list[_Mapping]:
    mappings = []
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        addresses, permissions, offset, _device, inode, *name = line.split(maxsplit=5)
        if permissions.endswith("s") and name:
            start, end = addresses.split("-")
            mappings.append(_Mapping(int(start, 16), int(end, 16), int(offset, 16), int(inode), name[0]))
    return mappings


def _open_files(names: set[str]) -> dict[tuple[str, int], str]:
    """Returns a path for each (name, inode) that has one of these names, and is open here or in the parent process."""
    paths = {}
    for pid in (os.getppid(), os.getpid()):
        try:
            links = list(Path(f"/proc/{pid}/fd").iterdir())
        except OSError:  # The parent belongs to another user, or is outside this container.
            continue
        for link in links:
            with contextlib.suppress(OSError):  # It was closed meanwhile.
                name = str(link.readlink())
                if name in names:
                    paths[name, link.stat().st_ino] = str(link)
    return paths
