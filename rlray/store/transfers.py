"""Reads large files in parallel parts. One connection to a bucket carries a small fraction of a node's bandwidth."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from rlray.store.location import Location, OpenFile
from rlray.watchdog import note_progress

T = TypeVar("T")
R = TypeVar("R")

# The most parts that one process reads at a time.
CONNECTIONS = 16
# In a bucket each part is one request.
PART_BYTES = 2**23
# How many files `read_files` has open at a time.
_OPEN_FILES = 128


def _make_readers() -> None:
    global _readers
    _readers = ThreadPoolExecutor(CONNECTIONS, thread_name_prefix="reader")


_readers: ThreadPoolExecutor
_make_readers()
os.register_at_fork(after_in_child=_make_readers)  # A child has none of the threads.


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int = CONNECTIONS) -> Iterator[R]:
    """As `map`, with that many calls at a time. Unlike an executor's, it holds no more results than that."""
    with ThreadPoolExecutor(threads) as executor:
        yield from _in_order(executor, function, items, threads)


def read_files(folder: Location, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    """Yields (name, part) pairs, with each file's parts in order. The first is empty, and a missing file has none."""
    for first in range(0, len(names), _OPEN_FILES):
        yield from _read_together(folder, names[first : first + _OPEN_FILES])


def _read_together(folder: Location, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    name_of: dict[OpenFile, str] = {}
    with contextlib.ExitStack() as stack:

        def open_file(name: str) -> OpenFile | None:
            try:
                return stack.enter_context((folder / name).open())
            except FileNotFoundError:
                return None

        for name, file in zip(names, in_parallel(open_file, names), strict=True):
            if file is not None:
                name_of[file] = name
                yield name, b""
        for file, part in read_parts((file, range(file.size())) for file in name_of):
            yield name_of[file], part


def read_parts(ranges: Iterable[tuple[OpenFile, range]]) -> Iterator[tuple[OpenFile, bytes]]:
    """Yields the bytes in those ranges of files, in order and in parts. A range ends early where its file does."""

    def parts() -> Iterator[tuple[OpenFile, range]]:
        for file, span in ranges:
            for start in range(span.start, span.stop, PART_BYTES):
                yield file, range(start, min(start + PART_BYTES, span.stop))

    # With twice as many parts as connections, one slow part does not leave the other connections idle.
    return _in_order(_readers, _read_part, parts(), 2 * CONNECTIONS)


def _read_part(part: tuple[OpenFile, range]) -> tuple[OpenFile, bytes]:
    file, span = part
    data = file.read_at(len(span), span.start) if span.start < file.size() else b""
    note_progress()
    return file, data


def _in_order(executor: ThreadPoolExecutor, function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            if len(pending) == ahead:
                yield pending.popleft().result()
            pending.append(executor.submit(function, item))
        while pending:
            yield pending.popleft().result()
    finally:
        # After a failure the caller closes its files, so no read may still be using one.
        for future in reversed(pending):
            if not future.cancel():
                future.exception()
