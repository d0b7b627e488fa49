"""Checksums of a weight version's tensors, by which a generator knows that it has the learner's very bits.

A probe alone would not do in bf16. With SmolLM2 at a rate of 1e-6, an engine that is 40 versions behind has a gap of
0.02 to 0.08, well inside the tolerance of 0.2 that rounding needs.
"""

import zlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from rlray.weights.buckets import Bucket

# A tensor's 64-bit words are added up in this many lanes. It is a prime, so that no matrix's columns line up with it.
LANES = 8191


def checksum(tensor: Tensor) -> int:
    """A checksum of a tensor's bytes, computed on its own device at about the speed of reading them.

    A plain sum would miss an update that raises as many elements by one unit as it lowers. Here the changes would
    have to cancel within every lane.
    """
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    in_lanes = len(data) - len(data) % (8 * LANES)
    lanes = data[:in_lanes].view(torch.int64).view(-1, LANES).sum(0)
    rest = data[in_lanes:]
    return zlib.crc32(rest.cpu().numpy().data, zlib.crc32(lanes.cpu().numpy().data))


def checksums(buckets: Iterable[Bucket]) -> dict[str, int]:
    """The checksum of each tensor, by its name."""
    return {name: checksum(tensor) for bucket in buckets for name, tensor in bucket.tensors()}


def mismatches(expected: Mapping[str, int], found: Mapping[str, int]) -> list[str]:
    """The names in `expected` whose checksum in `found` is another one, or is missing."""
    return [name for name, value in expected.items() if found.get(name) != value]
