"""The transport that always works: weights wait in an object store until each generator fetches them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rlray.errors import WeightsError
from rlray.weights.buckets import Bucket, StagedWeights
from rlray.weights.checksums import checksum
from rlray.weights.shared_memory import shared_copy
from rlray.weights.update import PolicyVersion, Sent, WeightRefs, WeightUpdate

# A delta has to save this share, or it is not worth patching.
MIN_SAVING = 0.1


@dataclass(frozen=True)
class Delta:
    """The difference between two versions of a bucket, as the 16-bit words that changed."""

    where: np.ndarray
    """Which words changed: their indices, or a mask of one bit for each word, whichever is smaller."""
    words: np.ndarray
    """Their new values."""
    checksum: int
    """The patched bucket's checksum."""

    @property
    def nbytes(self) -> int:
        return self.where.nbytes + self.words.nbytes

    def apply(self, bucket: Bucket) -> Bucket:
        """Patches the bucket in place, or a copy if it is the store's. vLLM's workers can read that copy directly."""
        data = np.asarray(bucket.data)
        if not data.flags.writeable:
            data = shared_copy(data)
        is_mask = self.where.dtype == np.uint8
        where = np.unpackbits(self.where).view(bool) if is_mask else self.where
        data.view(np.uint16)[where] = self.words
        patched = Bucket(bucket.entries, data)
        if checksum(patched.flat) != self.checksum:
            raise WeightsError(f"A patched bucket, from {bucket.entries[0].name} on, differs from the learner's")
        return patched


def difference(old: Bucket, new: Bucket) -> Delta | None:
    """Returns the delta from `old` to `new`, or None if the full bucket is about as small."""
    before = np.asarray(old.data).view(np.uint16)
    after = np.asarray(new.data).view(np.uint16)
    changed = before != after
    count = int(np.count_nonzero(changed))
    index_dtype = np.dtype(np.uint32 if len(after) < 2**32 else np.uint64)
    index_bytes = count * index_dtype.itemsize
    mask_bytes = len(after) // 8
    delta_bytes = count * after.itemsize + min(index_bytes, mask_bytes)
    if delta_bytes > (1 - MIN_SAVING) * after.nbytes:
        return None
    indices = np.flatnonzero(changed)
    where = indices.astype(index_dtype) if index_bytes < mask_bytes else np.packbits(changed)
    return Delta(where, after[indices], checksum(new.flat))


class ObjectStore(Protocol):
    """What this transport needs of Ray's object store."""

    @property
    def node(self) -> str:
        """The id of this process's node. Objects that were put on it are read without a copy."""

    def spans_nodes(self) -> bool:
        """Whether some generator is on another node than this process. Only such a one has a use for deltas."""

    def put(self, value: Any) -> Any:
        """Stores a value for as long as the returned handle is held. Never waits for a receiver."""

    async def get(self, handle: Any) -> Any:
        """Fetches a value, once for each node. Raises DisconnectedError if its sender is gone."""


class StoreSender:
    """Puts every bucket in the store. With `deltas`, other nodes can fetch only its change since the last version."""

    def __init__(self, store: ObjectStore, deltas: bool) -> None:
        self._store = store
        self._deltas = deltas
        self._last: tuple[PolicyVersion, list[Bucket]] | None = None

    def send(self, version: PolicyVersion, weights: StagedWeights, lasting: bool) -> Sent:
        use_deltas = self._deltas and self._store.spans_nodes()
        base = None
        base_buckets: list[Bucket] = []
        if use_deltas and self._last:
            base, base_buckets = self._last
        self._last = None

        bucket_handles = []
        delta_handles = []
        kept_buckets = []
        size = 0
        for bucket in weights.buckets():
            delta = difference(base_buckets.pop(0), bucket) if base_buckets else None
            handle = self._store.put(bucket)
            bucket_handles.append(handle)
            if delta:
                delta_handles.append(self._store.put(delta))
                size += delta.nbytes
            else:
                delta_handles.append(handle)
                size += bucket.data.nbytes
            if use_deltas:
                kept_buckets.append(bucket)
        if use_deltas:
            self._last = (version, kept_buckets)
        refs = WeightRefs(self._store.node, bucket_handles, base, delta_handles)
        return Sent(refs, "delta" if size < weights.size else "full", size)

    def missed_someone(self) -> bool:
        return False


class StoreReceiver:
    """Fetches a version from the store. With `deltas`, it keeps a version from another node, to patch it next time.

    A new generator, and one that has skipped a version, fetches the full buckets.
    """

    def __init__(self, store: ObjectStore, deltas: bool) -> None:
        self._store = store
        self._deltas = deltas
        self._held: tuple[PolicyVersion, list[Bucket]] | None = None

    @contextlib.asynccontextmanager
    async def receive(self, update: WeightUpdate) -> AsyncIterator[list[Bucket]]:
        refs: WeightRefs = update.refs
        handles = refs.buckets
        base_buckets: list[Bucket] = []
        if self._held and self._held[0] == refs.base:
            handles = refs.deltas
            base_buckets = self._held[1]
        # Patching is in place, so an interruption leaves neither the old version nor the new.
        self._held = None

        fetched = await asyncio.gather(*(self._store.get(handle) for handle in handles))
        buckets = []
        for index, item in enumerate(fetched):
            if isinstance(item, Delta):
                buckets.append(await asyncio.to_thread(item.apply, base_buckets[index]))
            else:
                buckets.append(item)
        if self._deltas and refs.node != self._store.node:
            self._held = (update.version, buckets)
        yield buckets
