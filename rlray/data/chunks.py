"""Divides a stream of items into chunks of bounded size, such as files, buckets, tables or calls."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def split_by_size(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yields the items in order, in lists whose sizes add up to at most `limit`. A larger item is alone in its list."""
    chunk: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if chunk and total + size > limit:
            yield chunk
            chunk = []
            total = 0
        chunk.append(item)
        total += size
    if chunk:
        yield chunk
