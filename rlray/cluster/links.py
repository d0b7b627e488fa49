"""The buffer's client and the ends of the weight transports, over Ray."""

import asyncio
import contextlib
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import ObjectLostError, RayError, RayTaskError

from rlray.buffer.messages import Assignment, BufferState, Delivery, Heartbeat, LeaseId, Result
from rlray.cluster.session import several_nodes
from rlray.data.task import PreflightTask
from rlray.errors import DisconnectedError
from rlray.weights.update import WeightUpdate

if TYPE_CHECKING:
    from rlray.weights.broadcast import BroadcastInfo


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

    async def preflight_tasks(self) -> list[PreflightTask]:
        return await self._call("preflight_tasks")

    async def heartbeat(self, state: Heartbeat, results: dict[LeaseId, Result]) -> tuple[Assignment, int]:
        return await self._call("heartbeat", state, results)

    async def changed(self, revision: int) -> None:
        await self._call("changed", revision)

    async def restore(self, cut: BufferState, branch: bool) -> bool:
        return await self._call("restore", cut, branch)

    async def publish(self, snapshot: WeightUpdate, evaluate: bool) -> None:
        await self._call("publish", snapshot, evaluate)

    async def collect(self, step: int | None) -> Delivery:
        return await self._call("collect", step)

    async def cut(self) -> BufferState:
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


class RayObjects:
    """Needs no fixed membership: whoever holds a handle can fetch it. Ray brings it to each node once."""

    @property
    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def spans_nodes(self) -> bool:
        return several_nodes()

    def put(self, value: Any) -> Any:
        return ray.put(value)

    async def get(self, handle: Any) -> Any:
        try:
            return await handle
        except ObjectLostError as error:
            raise DisconnectedError(f"The weights are gone: {type(error).__name__}") from None


class GeneratorLinks:
    """A broadcast's audience: the generators that the supervisor has told the learner of. Its calls block."""

    def __init__(self) -> None:
        self.handles: dict[str, Any] = {}
        self._present: dict[str, Any] = {}
        self._attending: dict[str, Any] = {}

    def names(self) -> set[str]:
        return set(self.handles)

    def roll_call(self, timeout: float) -> set[str]:
        self._present = dict(self.handles)
        return _affirmed({name: handle.roll_call.remote() for name, handle in self._present.items()}, timeout)

    def invite(self, ticket: "BroadcastInfo") -> None:
        self._attending = {name: self._present[name].attend.remote(ticket) for name in ticket.members}

    def confirmed(self, timeout: float) -> set[str]:
        return _affirmed(self._attending, timeout)


def _affirmed(answers: dict[str, Any], timeout: float) -> set[str]:
    """Who says yes in time. The dead fail at once."""
    ray.wait(list(answers.values()), num_returns=len(answers), timeout=timeout)
    names = set()
    for name, answer in answers.items():
        with contextlib.suppress(RayError):
            names |= {name} if ray.get(answer, timeout=0) else set()
    return names
