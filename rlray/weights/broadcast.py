"""The opt-in transport: one broadcast from the learner's device to every generator's."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from rlray.errors import DisconnectedError
from rlray.weights.buckets import Bucket, Layout, Weights, empty_bucket
from rlray.weights.process_group import BroadcastGroup
from rlray.weights.rendezvous import Address, Rendezvous, join
from rlray.weights.update import PolicyVersion, Receiver, Sender, Sent, WeightUpdate

logger = logging.getLogger(__name__)
# The parcel of a version that exists only on the generators that the broadcast reached.
BROADCAST = "broadcast"


@dataclass(frozen=True)
class BroadcastInfo:
    """Tells a generator to take part in one broadcast."""

    version: PolicyVersion
    layouts: list[Layout]
    address: Address
    group: str
    members: tuple[str, ...]
    """The generators, from rank 1 on."""
    timeout: float


class Receivers(Protocol):
    """The run's generators, as the learner reaches them."""

    def names(self) -> set[str]: ...

    def roll_call(self, timeout: float) -> set[str]:
        """Those that answer in time, and are not still loading the version before."""

    def invite(self, ticket: BroadcastInfo) -> None:
        """Has each member's BroadcastReceiver attend. Does not wait."""

    def confirmed(self, timeout: float) -> set[str]:
        """The members that got all of the last broadcast."""


class BroadcastSender:
    """The group lasts while its members stay the same and nothing fails. Then the next version forms a new one."""

    def __init__(self, audience: Receivers, fallback: Sender, host: str, device: str, timeout: float) -> None:
        self._audience, self._fallback = audience, fallback
        self._host, self._device, self._timeout = host, device, timeout
        self._group: BroadcastGroup | None = None
        self._ticket: BroadcastInfo | None = None
        self._reached: set[str] | None = None
        """None if the last version is in the object store."""

    def send(self, stamp: PolicyVersion, weights: Weights, lasting: bool) -> Sent:
        reached = set()
        if self._ticket is None or self._ticket.version != stamp:
            try:
                reached = self._broadcast(stamp, weights)
            except RuntimeError as error:
                cause = str(error).strip().partition("\n")[0]
                logger.warning(
                    "Version %d goes through the object store. Its broadcast failed: %s", stamp.number, cause
                )
                self._disband()
        self._reached = reached
        size = sum(layout.size for layout in weights.layouts)
        if reached and not lasting and not self.missed_someone():
            return Sent(BROADCAST, "broadcast", size)
        self._reached = None
        stored = self._fallback.send(stamp, weights, lasting=True)
        return Sent(stored.refs, "broadcast", size) if reached else stored

    def missed_someone(self) -> bool:
        return self._reached is not None and not self._audience.names() <= self._reached

    def _broadcast(self, stamp: PolicyVersion, weights: Weights) -> set[str]:
        deadline = time.monotonic() + self._timeout

        def left() -> float:
            return max(deadline - time.monotonic(), 0.01)

        members = tuple(sorted(self._audience.roll_call(self._timeout / 2)))
        if not members:
            return set()
        if self._ticket is None or self._group is None or self._ticket.members != members:
            self._disband()
            self._meeting, self._name = Rendezvous(self._host), uuid.uuid4().hex
            self._store = self._meeting.open(left())
        self._ticket = BroadcastInfo(stamp, weights.layouts, self._meeting.address, self._name, members, left())
        self._audience.invite(self._ticket)
        self._group = self._group or BroadcastGroup(self._store, self._host, 0, len(members) + 1, self._device, left())
        for bucket in weights.buckets(self._device):
            self._group.broadcast(bucket.flat, deadline)
        if absent := set(members) - self._audience.confirmed(left()):
            raise RuntimeError(f"{min(absent)} did not confirm it")
        return set(members)

    def _disband(self) -> None:
        if self._group:
            self._group.close()
        self._group = None


class _Membership(NamedTuple):
    name: str
    channel: BroadcastGroup
    store: dist.Store
    """It has to outlive the channel."""


class BroadcastReceiver:
    """Keeps the last broadcast on its devices, where the engine takes it from when the generator is told to load it."""

    def __init__(self, name: str, fallback: Receiver, host: str, device: str) -> None:
        self._name, self._fallback, self._host, self._device = name, fallback, host, device
        self._group: _Membership | None = None
        self._staged: tuple[PolicyVersion, list[Bucket]] | None = None
        self._turn = asyncio.Lock()  # So that the devices never hold two staged versions.

    async def ready(self) -> bool:
        async with self._turn:
            return True

    async def attend(self, ticket: BroadcastInfo) -> bool:
        """Says whether the whole version arrived. The engine decodes meanwhile."""
        async with self._turn:
            self._staged = None
            try:
                self._staged = ticket.version, await asyncio.to_thread(self._take, ticket)
            except RuntimeError as error:
                logger.debug("The broadcast of version %d failed: %s", ticket.version.number, error)
                self._leave()
            return self._staged is not None

    @contextlib.asynccontextmanager
    async def receive(self, snapshot: WeightUpdate) -> AsyncIterator[Sequence[Bucket]]:
        if self._staged and self._staged[0] == snapshot.version:
            async with self._turn:
                if self._staged and self._staged[0] == snapshot.version:
                    yield self._staged[1]
                    return
        if snapshot.refs == BROADCAST:
            raise DisconnectedError(f"The broadcast of version {snapshot.version.number} was missed")
        async with self._fallback.receive(snapshot) as buckets:
            yield buckets

    def _take(self, ticket: BroadcastInfo) -> list[Bucket]:
        deadline = time.monotonic() + ticket.timeout
        if self._group is None or self._group.name != ticket.group:
            self._leave()
            store = join(ticket.address, ticket.timeout)
            rank, size = 1 + ticket.members.index(self._name), 1 + len(ticket.members)
            self._group = _Membership(
                ticket.group,
                BroadcastGroup(store, self._host, rank, size, self._device, ticket.timeout),
                store,
            )
        buckets = []
        for index, layout in enumerate(ticket.layouts):
            bucket = empty_bucket(layout, self._device)
            self._group.channel.broadcast(bucket.flat, deadline)
            if self._device == "cuda":  # Spread over the generator's GPUs, as its engine's weights are.
                bucket = Bucket(layout.entries, bucket.flat.to(f"cuda:{index % torch.cuda.device_count()}"))
            buckets.append(bucket)
        return buckets

    def _leave(self) -> None:
        if self._group:
            self._group.channel.close()
        self._group = None
