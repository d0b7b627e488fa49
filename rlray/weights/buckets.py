"""Weights as flat byte buffers of bounded size, which any transport can move without looking inside."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

_ALIGNMENT = 64
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Bucket:
    entries: list[Entry]
    data: np.ndarray

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Views of `data`, which may be read-only shared memory: copy them, never write to them."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            data = torch.from_numpy(self.data)
        for name, dtype, shape, offset in self.entries:
            size = math.prod(shape) * _DTYPES[dtype].itemsize
            yield name, data[offset : offset + size].view(_DTYPES[dtype]).view(shape)


def make_buckets(weights: Mapping[str, torch.Tensor], dtype: torch.dtype, max_bytes: int) -> Iterator[Bucket]:
    """Copies the weights, with floats cast to `dtype`, one bucket at a time."""
    entries: list[Entry] = []
    size = 0
    for name, tensor in weights.items():
        kind = dtype if tensor.is_floating_point() else tensor.dtype
        needed = -(-tensor.numel() * kind.itemsize // _ALIGNMENT) * _ALIGNMENT
        if entries and size + needed > max_bytes:
            yield _fill(entries, size, weights)
            entries, size = [], 0
        entries.append(Entry(name, str(kind), tuple(tensor.shape), size))
        size += needed
    yield _fill(entries, size, weights)


def _fill(entries: list[Entry], size: int, weights: Mapping[str, torch.Tensor]) -> Bucket:
    bucket = Bucket(entries, np.zeros(size, np.uint8))
    for name, view in bucket.tensors():
        view.copy_(weights[name].detach())
    return bucket
