"""The buffer's client and the weight transport, over Ray."""

import asyncio
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import ObjectLostError, RayError, RayTaskError

from rlray.buffer.messages import CheckIn, Cut, Delivery, LeaseId, Orders, Result
from rlray.errors import DisconnectedError
from rlray.weights.snapshot import Snapshot

if TYPE_CHECKING:
    from rlray.weights.buckets import Bucket


class BufferLink:
    """Calls whichever buffer actor is attached, each time under a deadline."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._handle: Any = None
        self.attached = asyncio.Event()

    def attach(self, handle: Any) -> None:
        self._handle = handle
        self.attached.set()

    async def _call(self, method: str, *args: Any) -> Any:
        await self.attached.wait()  # The supervisor holds the buffer to its start timeout.
        try:
            async with asyncio.timeout(self._timeout):
                return await _result(self._handle.call.remote(method, *args))
        except TimeoutError:
            raise DisconnectedError(f"The buffer did not answer `{method}` within {self._timeout:g} s") from None

    async def check_in(self, state: CheckIn) -> tuple[Orders, int]:
        return await self._call("check_in", state)

    async def changed(self, revision: int) -> None:
        await self._call("changed", revision)

    async def submit(self, lease: LeaseId, result: Result) -> bool:
        return await self._call("submit", lease, result)

    async def restore(self, cut: Cut, branch: bool) -> bool:
        return await self._call("restore", cut, branch)

    async def publish(self, snapshot: Snapshot, evaluate: bool) -> None:
        await self._call("publish", snapshot, evaluate)

    async def collect(self, step: int | None) -> Delivery:
        return await self._call("collect", step)

    async def cut(self) -> Cut:
        return await self._call("cut")


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except RayTaskError as error:
        if not isinstance(error.cause, RayError):
            raise error.cause from error
        raise DisconnectedError(f"The buffer could not read a call: {type(error.cause).__name__}") from None
    except RayError as error:
        raise DisconnectedError(f"The buffer is gone: {type(error).__name__}") from None


class ObjectStoreTransport:
    """Needs no fixed membership: whoever holds a handle can fetch it, and on the same node without a copy."""

    def put(self, bucket: "Bucket") -> Any:
        return ray.put(bucket)

    async def get(self, handle: Any) -> "Bucket":
        try:
            return await handle
        except ObjectLostError as error:
            raise DisconnectedError(f"The weights are gone: {type(error).__name__}") from None
