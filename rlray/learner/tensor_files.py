"""Reads ranges of rows from safetensors files, on a disk or in a bucket.

The readers of safetensors and of torch.distributed.checkpoint open only local files, so with them each rank would
have to download a bucket's checkpoint in full.
"""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlray.errors import UserError
from rlray.store.location import Location, OpenFile
from rlray.store.transfers import in_parallel, read_parts

# A file starts with the length of its JSON header, in this many bytes. The tensors' bytes follow the header.
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000
# Under this key, torch.distributed.checkpoint notes in the header where each shard lies in its full tensor.
_SHARDING_INFO = "DCP_SHARDING_INFO"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True, slots=True)
class _Shard:
    """Consecutive rows of a tensor, as one file holds them. A scalar counts as one row."""

    file: Location
    position: int
    """The offset of the first byte in the file."""
    dtype: str
    shape: tuple[int, ...]
    rows: range
    """Which rows of the full tensor these are."""


class TensorFiles:
    """The tensors of several files. Each is stored in full, or in shards along its first dimension.

    Use it as a context manager: the files that were read from stay open until the block ends. Several threads may
    read at once.
    """

    def __init__(self, files: Iterable[Location]) -> None:
        self._shards: defaultdict[str, list[_Shard]] = defaultdict(list)
        for header in in_parallel(_read_header, files):
            for name, shard in header.items():
                self._shards[name].append(shard)
        self._open_files: dict[Location, OpenFile] = {}
        self._closing = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.close()

    def names(self) -> list[str]:
        return list(self._shards)

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape of the full tensor."""
        shards = self._shards[name]
        if not shards[0].shape:
            return ()
        return (max(shard.rows.stop for shard in shards), *shards[0].shape[1:])

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """Returns those rows of a tensor, or else all of it, in host memory and in the stored dtype."""
        shards = self._shards[name]
        shape = self.shape(name)
        if rows is None:
            rows = range(shape[0] if shape else 1)
        dtype = _DTYPES.get(shards[0].dtype)
        if dtype is None:
            raise UserError(f"Cannot load {shards[0].file}: {name} has the unsupported dtype {shards[0].dtype}")

        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        ranges = []
        for shard in sorted(shards, key=lambda shard: shard.rows.start):
            overlap = range(max(rows.start, shard.rows.start), min(rows.stop, shard.rows.stop))
            if overlap:
                start = shard.position + (overlap.start - shard.rows.start) * row_bytes
                ranges.append((self._open(shard.file), range(start, start + len(overlap) * row_bytes)))
        data = torch.empty(sum(len(span) for _, span in ranges), dtype=torch.uint8)
        filled = 0
        for _, part in read_parts(ranges):
            data.numpy()[filled : filled + len(part)] = np.frombuffer(part, np.uint8)
            filled += len(part)
        if filled != len(data) or filled != len(rows) * row_bytes:
            raise UserError(f"Cannot load {shards[0].file}: a part of {name} is missing")
        return data.view(dtype).view((len(rows), *shape[1:]) if shape else ())

    def _open(self, file: Location) -> OpenFile:
        # Two threads may both open a file, which costs less than making all of them wait for one.
        if file not in self._open_files:
            self._open_files[file] = self._closing.enter_context(file.open())
        return self._open_files[file]


def _read_header(file: Location) -> dict[str, _Shard]:
    """Returns where each tensor or shard of a file is, by the tensor's name."""
    with file.open() as opened:
        length = int.from_bytes(opened.read_at(_LENGTH_BYTES, 0), "little")
        is_plausible = length <= min(_MAX_HEADER_BYTES, opened.size() - _LENGTH_BYTES)
        text = opened.read_at(length, _LENGTH_BYTES) if is_plausible else b""
    try:
        header = dict(json.loads(text))
    except (ValueError, TypeError):
        raise UserError(f"Cannot load {file}: it is not a safetensors file") from None

    metadata = header.pop("__metadata__", None) or {}
    sharding = json.loads(metadata.get(_SHARDING_INFO, "{}"))
    shards = {}
    for name, entry in header.items():
        shape = tuple(entry["shape"])
        first_row = sharding[name]["saved_offsets"][0] if shape and name in sharding else 0
        row_count = shape[0] if shape else 1
        position = _LENGTH_BYTES + length + entry["data_offsets"][0]
        shards[name] = _Shard(file, position, entry["dtype"], shape, range(first_row, first_row + row_count))
    return shards
