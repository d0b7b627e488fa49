"""Weights as flat byte buffers of bounded size, which any transport can move without looking inside."""

import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from rlray.data.chunks import split_by_size

_ALIGNMENT = 64
# torch rounds pinned memory up to a power of two, which could nearly double a bucket. So they share slabs of this size.
SLAB_BYTES = 2**32
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class Entry(NamedTuple):
    """One tensor of a bucket. Its offset is in bytes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Layout(NamedTuple):
    """The tensors of a bucket, and its size in bytes."""

    entries: list[Entry]
    size: int


@dataclass(frozen=True)
class Bucket:
    """Several tensors in one buffer."""

    entries: list[Entry]
    data: np.ndarray | torch.Tensor
    """The bytes: an array in host memory, or a tensor on a GPU."""

    @property
    def layout(self) -> Layout:
        return Layout(self.entries, self.data.nbytes)

    @property
    def flat(self) -> torch.Tensor:
        """`data` as a tensor, without a copy. It may be read-only shared memory."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.as_tensor(self.data)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields (name, tensor) pairs. The tensors are views of the bucket, so a receiver must not write to them."""
        data = self.flat
        for name, dtype, shape, offset in self.entries:
            size = math.prod(shape) * _DTYPES[dtype].itemsize
            yield name, data[offset : offset + size].view(_DTYPES[dtype]).view(shape)


class Weights:
    """A model's live weights, to be copied into buckets with their floats cast to `dtype`."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        dtype: torch.dtype,
        max_bytes: int,
        gather: Callable[[str], torch.Tensor] | None = None,
        unrounded: Collection[str] = (),
    ) -> None:
        """If `tensors` are shards, `gather` returns the full tensor of a name. Those in `unrounded` are not cast."""
        self._gather = gather or tensors.__getitem__
        self.layouts = _plan_layouts(tensors, dtype, max_bytes, unrounded)

    @property
    def size(self) -> int:
        """The bytes in all buckets."""
        return sum(layout.size for layout in self.layouts)

    def buckets(self, device: str = "cpu") -> Iterator[Bucket]:
        """Yields the buckets. They are copies, so later training steps do not change them."""
        for layout in self.layouts:
            yield self._fill(layout, torch.empty(layout.size, dtype=torch.uint8, device=device))

    def stage(self) -> "StagedWeights":
        """Copies all weights to host memory, from where they can be sent while training goes on."""
        memory = _host_memory([layout.size for layout in self.layouts])
        return StagedWeights([self._fill(layout, data) for layout, data in zip(self.layouts, memory, strict=True)])

    def _fill(self, layout: Layout, data: torch.Tensor) -> Bucket:
        """Copies a layout's tensors into uninitialised bytes. The padding is zeroed, since deltas compare it too."""
        bucket = Bucket(layout.entries, data.numpy() if data.is_cpu else data)
        ends = [*(entry.offset for entry in layout.entries[1:]), layout.size]
        for (name, view), entry, end in zip(bucket.tensors(), layout.entries, ends, strict=True):
            view.copy_(self._gather(name).detach())
            data[entry.offset + view.nbytes : end] = 0
        return bucket


class StagedWeights:
    """A copy of a weight version in host memory, as a transport takes it."""

    def __init__(self, buckets: list[Bucket]) -> None:
        self._buckets = buckets
        self.layouts = [bucket.layout for bucket in buckets]
        self.size = sum(layout.size for layout in self.layouts)
        """The bytes in all buckets."""

    def buckets(self) -> Iterator[Bucket]:
        return iter(self._buckets)


def buffer_names(model: torch.nn.Module) -> set[str]:
    """The tensors that a model uses unrounded in any precision. A router's bias in bf16 would choose other experts."""
    return {name for name, _ in model.named_buffers()}


def _host_memory(sizes: list[int]) -> Iterator[torch.Tensor]:
    """Yields uninitialised bytes of each size."""
    free = torch.empty(0, dtype=torch.uint8)
    for index, size in enumerate(sizes):
        if size > len(free):
            slab_bytes = max(size, min(SLAB_BYTES, sum(sizes[index:])))
            # A GPU fills pinned memory several times as fast, and torch keeps it for the next version.
            free = torch.empty(slab_bytes, dtype=torch.uint8, pin_memory=torch.cuda.is_available())
        yield free[:size]
        free = free[size:]


def _plan_layouts(
    tensors: Mapping[str, torch.Tensor], float_dtype: torch.dtype, max_bytes: int, unrounded: Collection[str]
) -> list[Layout]:
    """Assigns the tensors to buckets, in order. A tensor of more than `max_bytes` gets a bucket of its own."""

    def dtype_of(name: str) -> torch.dtype:
        is_cast = tensors[name].is_floating_point() and name not in unrounded
        return float_dtype if is_cast else tensors[name].dtype

    def padded_bytes(name: str) -> int:
        return math.ceil(tensors[name].numel() * dtype_of(name).itemsize / _ALIGNMENT) * _ALIGNMENT

    layouts = []
    for names in split_by_size(tensors, padded_bytes, max_bytes):
        entries = []
        offset = 0
        for name in names:
            entries.append(Entry(name, str(dtype_of(name)), tuple(tensors[name].shape), offset))
            offset += padded_bytes(name)
        layouts.append(Layout(entries, offset))
    return layouts
