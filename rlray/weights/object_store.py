"""The default transport: weights wait in an object store, and each generator fetches them when it is ready."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rlray.errors import WeightsError
from rlray.weights.buckets import Bucket, Weights
from rlray.weights.update import PolicyVersion, Sent, WeightRefs, WeightUpdate

# A delta has to save this share, or it is not worth patching.
MIN_SAVING = 0.1


@dataclass(frozen=True)
class Delta:
    where: np.ndarray
    """The changed 16-bit words: their indices, or one bit for each word, whichever is smaller."""
    words: np.ndarray
    checksum: int
    """Of the patched bucket. The probe's tolerance in bf16 is too wide to notice a few wrong elements."""

    @property
    def nbytes(self) -> int:
        return self.where.nbytes + self.words.nbytes

    def apply(self, bucket: Bucket) -> Bucket:
        """Patches the bucket in place, or a copy if it is in shared memory."""
        data = np.require(np.asarray(bucket.data), requirements="W")
        where = np.unpackbits(self.where).view(bool) if self.where.dtype == np.uint8 else self.where
        data.view(np.uint16)[where] = self.words
        if _checksum(data) != self.checksum:
            raise WeightsError(f"A patched bucket, from {bucket.entries[0].name} on, differs from the learner's")
        return Bucket(bucket.entries, data)


def difference(old: Bucket, new: Bucket) -> Delta | None:
    """None where the whole bucket is about as small."""
    before, after = (np.asarray(bucket.data).view(np.uint16) for bucket in (old, new))
    changed = before != after
    count, index = int(np.count_nonzero(changed)), np.dtype(np.uint32 if len(after) < 2**32 else np.uint64)
    listed, masked = count * index.itemsize, len(after) // 8
    if 2 * count + min(listed, masked) > (1 - MIN_SAVING) * after.nbytes:
        return None
    indices = np.flatnonzero(changed)
    return Delta(indices.astype(index) if listed < masked else np.packbits(changed), after[indices], _checksum(after))


def _checksum(data: np.ndarray) -> int:
    return int(data.view(np.uint64).sum())


class ObjectStore(Protocol):
    @property
    def node(self) -> str:
        """Objects put on this node are read here without a copy."""

    def spans_nodes(self) -> bool: ...

    def put(self, value: Any) -> Any:
        """Offers a value for as long as its handle is held. Never waits for a receiver."""

    async def get(self, handle: Any) -> Any:
        """Fetches a value, once for each node. Raises DisconnectedError if its sender is gone."""


class StoreSender:
    def __init__(self, store: ObjectStore, deltas: bool) -> None:
        self._store, self._deltas = store, deltas
        self._last: tuple[PolicyVersion, list[Bucket]] | None = None

    def send(self, stamp: PolicyVersion, weights: Weights, lasting: bool) -> Sent:
        wanted = self._deltas and self._store.spans_nodes()
        (base, before), self._last = (wanted and self._last) or (None, []), None
        whole, changes, kept, size = [], [], [], 0
        for bucket in weights.buckets():
            delta = difference(before.pop(0), bucket) if before else None
            whole.append(self._store.put(bucket))
            changes.append(self._store.put(delta) if delta else whole[-1])
            size += (delta or bucket.data).nbytes
            kept += [bucket] * wanted
        self._last = (stamp, kept) if wanted else None
        smaller = size < sum(layout.size for layout in weights.layouts)
        return Sent(WeightRefs(self._store.node, whole, base, changes), "delta" if smaller else "full", size)

    def missed_someone(self) -> bool:
        return False


class StoreReceiver:
    def __init__(self, store: ObjectStore, deltas: bool) -> None:
        self._store, self._deltas = store, deltas
        self._held: tuple[PolicyVersion, list[Bucket]] | None = None

    @contextlib.asynccontextmanager
    async def receive(self, snapshot: WeightUpdate) -> AsyncIterator[list[Bucket]]:
        refs: WeightRefs = snapshot.refs
        # Given up first: a patch that is cut short leaves neither version.
        (stamp, held), self._held = self._held or (None, []), None
        handles = refs.changes if held and stamp == refs.base else refs.whole
        parts = await asyncio.gather(*map(self._store.get, handles))
        buckets = [
            await asyncio.to_thread(part.apply, held[index]) if isinstance(part, Delta) else part
            for index, part in enumerate(parts)
        ]
        if self._deltas and refs.node != self._store.node:
            self._held = snapshot.version, buckets
        yield buckets
