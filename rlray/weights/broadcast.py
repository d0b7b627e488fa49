"""The transport for whole GPUs: one broadcast from the learner's device to every generator's."""

import asyncio
import contextlib
import logging
import os
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from rlray.errors import DisconnectedError
from rlray.host import environment
from rlray.weights.buckets import Bucket, Layout, StagedWeights
from rlray.weights.rendezvous import Address, Rendezvous, interface_variables, join
from rlray.weights.shared_memory import shared_array
from rlray.weights.update import PolicyVersion, Receiver, Sender, Sent, WeightUpdate

logger = logging.getLogger(__name__)
# The weight refs of a version that exists only on the generators that the broadcast reached.
BROADCAST = "broadcast"
# A bucket is sent in pieces of this size. That is all the GPU memory that an end needs for weights in host memory.
PIECE_BYTES = 2**26
# After this many failed broadcasts in a row, this many versions skip theirs. Each failure can cost the whole timeout.
MAX_FAILURES = 3
VERSIONS_TO_SKIP = 50


@dataclass(frozen=True)
class BroadcastInfo:
    """Tells a generator to take part in one broadcast."""

    version: PolicyVersion
    layouts: list[Layout]
    address: Address
    """Where the members of the process group find each other."""
    group: str
    """The process group's id. A generator that is already in this group does not join again."""
    members: tuple[str, ...]
    """The generators' names, from rank 1 on. The learner is rank 0."""
    timeout: float


class Receivers(Protocol):
    """The run's generators, as the learner reaches them."""

    def names(self) -> set[str]:
        """Returns the names of all generators."""

    def ready(self, timeout: float) -> set[str]:
        """Returns the generators that answer in time and are not still loading the previous version."""

    def start_receiving(self, info: BroadcastInfo) -> None:
        """Calls `BroadcastReceiver.receive_broadcast` on each member, without waiting for it."""

    def confirmed(self, timeout: float) -> set[str]:
        """Returns the members that received all of the last broadcast."""


class BroadcastGroup:
    """A process group apart from the default one, so that it can fail and be replaced. Faults are RuntimeErrors.

    On a GPU it works on a CUDA stream of its own. On the default stream each copy would queue behind the kernels of a
    training step, and those kernels would wait for a broadcast, even one that is stuck.
    """

    def __init__(self, store: dist.Store, host: str, rank: int, size: int, device: str, timeout: float) -> None:
        self._rank = rank
        self._stream = torch.cuda.Stream() if device == "cuda" else None
        # NCCL's handshake has no deadline of its own, so the members first wait for each other in the store.
        store.set(f"here/{rank}", "")
        store.wait([f"here/{other}" for other in range(size)], timedelta(seconds=timeout))
        backends: Any = dist
        if device == "cpu":
            options = backends.ProcessGroupGloo._Options()
            options._devices = [backends.ProcessGroupGloo.create_device(hostname=host)]
            options._timeout = timedelta(seconds=timeout)
            self._group = backends.ProcessGroupGloo(store, rank, size, options)
        else:
            os.environ.update(interface_variables(host))
            options = backends.ProcessGroupNCCL.Options()
            options._timeout = timedelta(seconds=2 * timeout)
            # After a fault, NCCL's watchdog then drops the communicator. By default it would end the process.
            with environment(TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
                self._group = backends.ProcessGroupNCCL(store, rank, size, options)

    def broadcast(self, data: torch.Tensor, deadline: float) -> None:
        """Copies rank 0's bytes into every other member's, wherever each has them. A fault ends the group's use."""
        for piece in data.split(PIECE_BYTES):
            if self._stream is None:
                self._broadcast_piece(piece, deadline)
            else:
                self._broadcast_through_gpu(piece, self._stream, deadline)

    def _broadcast_through_gpu(self, piece: torch.Tensor, stream: torch.cuda.Stream, deadline: float) -> None:
        with torch.cuda.stream(stream):
            on_gpu = torch.empty_like(piece, device=stream.device)
            if self._rank == 0:
                on_gpu.copy_(piece)
            self._broadcast_piece(on_gpu, deadline)
            if self._rank > 0:
                piece.copy_(on_gpu)
        stream.synchronize()  # Other streams and other processes read the piece next.

    def _broadcast_piece(self, tensor: torch.Tensor, deadline: float) -> None:
        work = self._group.broadcast([tensor], dist.BroadcastOptions())
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise RuntimeError("it was not over within weights.broadcast_timeout")
            time.sleep(0.0005)
        work.wait()

    def close(self) -> None:
        self._group.abort()


class BroadcastSender:
    """Broadcasts each version, and falls back on another sender for generators that the broadcast does not reach.

    The process group is reused until its members change or a broadcast fails. The next version then forms a new one.
    It may run in a background thread: it reads only host memory, and uses no stream or process group of the training.
    """

    # `_broadcast` sets these whenever it forms a process group. The store has to outlive the group.
    _group_id: str
    _rendezvous: Rendezvous
    _store: dist.Store

    def __init__(self, receivers: Receivers, fallback: Sender, host: str, device: str, timeout: float) -> None:
        self._receivers = receivers
        self._fallback = fallback
        self._host = host
        self._device = device
        self._gpu = torch.cuda.current_device() if device == "cuda" else None
        """Each thread has a current device of its own, so this is the one of the thread that trains."""
        self._timeout = timeout
        self._group: BroadcastGroup | None = None
        self._last_info: BroadcastInfo | None = None
        self._only_holders: set[str] | None = None
        """The only generators that can load the last version. None if it is in the object store, where all can."""
        self._failures = 0
        self._skip_until = -1

    def send(self, version: PolicyVersion, weights: StagedWeights, lasting: bool) -> Sent:
        reached: set[str] = set()
        is_resend = self._last_info is not None and self._last_info.version == version
        if not is_resend and version.number > self._skip_until:
            try:
                with contextlib.nullcontext() if self._gpu is None else torch.cuda.device(self._gpu):
                    reached = self._broadcast(version, weights)
                self._failures = 0
            except RuntimeError as error:
                self._give_up(version, error)
        self._only_holders = reached
        if reached and not lasting and not self.missed_someone():
            return Sent(BROADCAST, "broadcast", weights.size)
        self._only_holders = None
        stored = self._fallback.send(version, weights, lasting=True)
        return Sent(stored.refs, "broadcast", weights.size) if reached else stored

    def missed_someone(self) -> bool:
        if self._only_holders is None:
            return False
        return bool(self._receivers.names() - self._only_holders)

    def _give_up(self, version: PolicyVersion, error: RuntimeError) -> None:
        self._close_group()
        cause = str(error).strip().partition("\n")[0]
        logger.warning("Version %d goes through the object store. Its broadcast failed: %s", version.number, cause)
        self._failures += 1
        if self._failures >= MAX_FAILURES:
            self._skip_until = version.number + VERSIONS_TO_SKIP
            logger.warning(
                "So do the next %d. Raise weights.broadcast_timeout, or set weights.transport=object_store.",
                VERSIONS_TO_SKIP,
            )

    def _broadcast(self, version: PolicyVersion, weights: StagedWeights) -> set[str]:
        """Returns the generators that received the version. Any failure is a RuntimeError."""
        members = tuple(sorted(self._receivers.ready(self._timeout / 2)))
        if not members:
            return set()
        deadline = time.monotonic() + self._timeout

        def seconds_left() -> float:
            return max(deadline - time.monotonic(), 0.01)

        same_members = self._last_info is not None and self._last_info.members == members
        if self._group is None or not same_members:
            self._close_group()
            self._group_id = uuid.uuid4().hex
            self._rendezvous = Rendezvous(self._host)
            self._store = self._rendezvous.open(seconds_left())
        address = self._rendezvous.address
        self._last_info = BroadcastInfo(version, weights.layouts, address, self._group_id, members, seconds_left())
        self._receivers.start_receiving(self._last_info)
        if self._group is None:
            # This waits for all members, so it comes after they were told.
            self._group = BroadcastGroup(self._store, self._host, 0, len(members) + 1, self._device, seconds_left())
        for bucket in weights.buckets():
            self._group.broadcast(bucket.flat, deadline)
        unconfirmed = set(members) - self._receivers.confirmed(seconds_left())
        if unconfirmed:
            raise RuntimeError(f"{min(unconfirmed)} did not confirm it")
        return set(members)

    def _close_group(self) -> None:
        if self._group:
            self._group.close()
        self._group = None


class _Membership(NamedTuple):
    """A receiver's part in one process group."""

    group_id: str
    group: BroadcastGroup
    store: dist.Store
    """Kept because it has to outlive the group."""


class BroadcastReceiver:
    """Stages the last broadcast, until the generator is told to load that version."""

    def __init__(self, name: str, fallback: Receiver, host: str, device: str, gpu_limit: int = 0) -> None:
        """A version of up to `gpu_limit` bytes waits on the generator's GPUs, a larger one in shared host memory."""
        self._gpu_limit = gpu_limit
        self._name = name
        self._fallback = fallback
        self._host = host
        self._device = device
        self._membership: _Membership | None = None
        self._staged_version: PolicyVersion | None = None
        self._staged_buckets: list[Bucket] = []
        """In host memory each broadcast overwrites the one before, because new host memory is slow to fill."""
        # Held while a version is received or loaded, so that none is overwritten while an engine reads it.
        self._lock = asyncio.Lock()

    async def ready(self) -> bool:
        """Waits until no version is being received or loaded."""
        async with self._lock:
            return True

    async def receive_broadcast(self, info: BroadcastInfo) -> bool:
        """Takes part in a broadcast, and returns whether all of it arrived. The engine goes on decoding meanwhile."""
        async with self._lock:
            self._staged_version = None
            try:
                await asyncio.to_thread(self._receive_buckets, info)
            except (RuntimeError, OSError) as error:
                logger.debug("The broadcast of version %d failed: %s", info.version.number, error)
                self._leave_group()
                return False
            self._staged_version = info.version
            return True

    @contextlib.asynccontextmanager
    async def receive(self, update: WeightUpdate) -> AsyncIterator[Sequence[Bucket]]:
        if self._staged_version == update.version:
            async with self._lock:
                # A later broadcast may have taken the lock first.
                if self._staged_version == update.version:
                    yield self._staged_buckets
                    return
        if update.refs == BROADCAST:
            raise DisconnectedError(f"The broadcast of version {update.version.number} was missed")
        async with self._fallback.receive(update) as buckets:
            yield buckets

    def _receive_buckets(self, info: BroadcastInfo) -> None:
        deadline = time.monotonic() + info.timeout
        # Buckets on a GPU are never reused, because torch keeps a record of each IPC handle until its memory is freed.
        reusable = [bucket.layout for bucket in self._staged_buckets if not bucket.flat.is_cuda]
        if reusable != info.layouts:
            self._staged_buckets = []  # Frees them before the new ones are allocated.
            self._staged_buckets = self._allocate(info.layouts)
        # Joining comes second: the learner's wait for it has a deadline, which NCCL's handshake after it has not.
        group = self._join_group(info)
        for bucket in self._staged_buckets:
            group.broadcast(bucket.flat, deadline)

    def _allocate(self, layouts: list[Layout]) -> list[Bucket]:
        if sum(layout.size for layout in layouts) > self._gpu_limit:
            return [Bucket(layout.entries, shared_array(layout.size)) for layout in layouts]
        # The buckets are spread evenly over the generator's GPUs, as its engine's weights are.
        used_bytes = [0] * torch.cuda.device_count()
        buckets = []
        for layout in layouts:
            gpu = used_bytes.index(min(used_bytes))
            used_bytes[gpu] += layout.size
            buckets.append(Bucket(layout.entries, torch.empty(layout.size, dtype=torch.uint8, device=f"cuda:{gpu}")))
        return buckets

    def _join_group(self, info: BroadcastInfo) -> BroadcastGroup:
        if self._membership is None or self._membership.group_id != info.group:
            self._leave_group()
            store = join(info.address, info.timeout)
            rank = 1 + info.members.index(self._name)
            size = 1 + len(info.members)
            group = BroadcastGroup(store, self._host, rank, size, self._device, info.timeout)
            self._membership = _Membership(info.group, group, store)
        return self._membership.group

    def _leave_group(self) -> None:
        if self._membership:
            self._membership.group.close()
        self._membership = None
