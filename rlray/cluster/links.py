"""How actors reach each other over Ray: the buffer, the teachers, the object store, and a broadcast's receivers."""

import asyncio
import contextlib
import functools
import random
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, cast

import ray
from ray.exceptions import ObjectLostError, RayError, RayTaskError

from rlray.buffer.service import BufferService
from rlray.data.packed import PackedSegments
from rlray.errors import DisconnectedError, TaskError

if TYPE_CHECKING:
    from rlray.generator.teaching import Logprobs
    from rlray.weights.broadcast import BroadcastInfo

RETRY_SECONDS = 0.25
# A group that this many teachers have died on is taken to be the cause.
MAX_TEACHER_DEATHS = 3


class BufferLink:
    """Stands in for the `BufferService` of whichever buffer actor is attached. Each call has a deadline."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._handle: Any = None
        self._attached = asyncio.Event()

    def attach(self, handle: Any) -> None:
        self._handle = handle
        self._attached.set()

    @property
    def service(self) -> BufferService:
        """This link, with the type whose methods it forwards."""
        return cast(BufferService, self)

    def __getattr__(self, method: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        if method not in vars(BufferService):
            raise AttributeError(method)
        return functools.partial(self._call, method)

    async def _call(self, method: str, *arguments: Any) -> Any:
        await self._attached.wait()  # The supervisor holds the buffer to its start timeout.
        try:
            async with asyncio.timeout(self._timeout):
                return await _result(self._handle.call.remote(method, *arguments))
        except TimeoutError:
            raise DisconnectedError(f"The buffer did not answer `{method}` within {self._timeout:g} s") from None


async def _result(reference: Any, role: str = "buffer") -> Any:
    """Awaits a call of an actor. What its method raised is raised here, and Ray's own errors as disconnections."""
    try:
        return await reference
    except RayTaskError as error:
        if not isinstance(error.cause, RayError):
            raise error.cause from error
        raise DisconnectedError(f"The {role} could not read a call: {type(error.cause).__name__}") from None
    except RayError as error:
        raise DisconnectedError(f"The {role} is gone: {type(error).__name__}") from None


class TeacherLinks:
    """A `Teacher` that passes each group to the teacher actor with the fewest of this generator's calls.

    A call waits for as long as there is none. The supervisor holds the teachers to their deadlines and restart budgets.
    """

    def __init__(self) -> None:
        self.handles: dict[str, Any] = {}
        self._open_calls: Counter[str] = Counter()

    async def score(self, episodes: Sequence[PackedSegments]) -> list["Logprobs"]:
        lost: set[str] = set()
        while len(lost) < MAX_TEACHER_DEATHS:
            if self.handles:
                # Chance decides between equals, or every generator would begin with the same teacher.
                name = min(self.handles, key=lambda name: (name in lost, self._open_calls[name], random.random()))
                try:
                    return await self._call(name, episodes)
                except DisconnectedError:
                    lost.add(name)
            await asyncio.sleep(RETRY_SECONDS)
        raise TaskError(f"{len(lost)} teachers have died while they had this group")

    async def _call(self, name: str, episodes: Sequence[PackedSegments]) -> list["Logprobs"]:
        self._open_calls[name] += 1
        try:
            return list(await _result(self.handles[name].score.remote(episodes), "teacher"))
        finally:
            self._open_calls[name] -= 1


class RayObjects:
    """Ray's object store as an `ObjectStore`. Whoever holds a handle can fetch it, and each node gets one copy."""

    def __init__(self, generators: "GeneratorLinks | None" = None) -> None:
        """The learner, which puts weights, gives the `generators` that fetch them."""
        self._generators = generators

    @property
    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def spans_nodes(self) -> bool:
        return self._generators is not None and bool(self._generators.nodes() - {self.node})

    def put(self, value: Any) -> Any:
        return ray.put(value)

    async def get(self, handle: Any) -> Any:
        try:
            return await handle
        except ObjectLostError as error:
            raise DisconnectedError(f"The weights are gone: {type(error).__name__}") from None


class GeneratorLinks:
    """A broadcast's `Receivers`: the generators that the supervisor has told the learner of. Its calls block.

    The actor's event loop replaces `handles` while the sender's thread makes these calls, so each reads it only once.
    """

    def __init__(self) -> None:
        self.handles: dict[str, Any] = {}
        self._node_calls: list[Any] = []
        self._asked: dict[str, Any] = {}
        self._receiving: dict[str, Any] = {}

    def set_handles(self, handles: dict[str, Any]) -> None:
        self._node_calls = [handle.node_id.remote() for handle in handles.values()]
        self.handles = handles

    def nodes(self) -> set[str]:
        """The ids of the nodes of the generators that have answered so far. This does not wait."""
        nodes = set()
        for call in self._node_calls:
            with contextlib.suppress(RayError):
                nodes.add(ray.get(call, timeout=0))
        return nodes

    def names(self) -> set[str]:
        return set(self.handles)

    def ready(self, timeout: float) -> set[str]:
        self._asked = dict(self.handles)
        answers = {name: handle.ready_for_broadcast.remote() for name, handle in self._asked.items()}
        return _answered_true(answers, timeout)

    def start_receiving(self, info: "BroadcastInfo") -> None:
        self._receiving = {name: self._asked[name].receive_broadcast.remote(info) for name in info.members}

    def confirmed(self, timeout: float) -> set[str]:
        return _answered_true(self._receiving, timeout)


def _answered_true(calls: dict[str, Any], timeout: float) -> set[str]:
    """The names whose call returns True in time. A dead actor's call fails at once."""
    ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout)
    names = set()
    for name, call in calls.items():
        with contextlib.suppress(RayError):
            if ray.get(call, timeout=0):
                names.add(name)
    return names
