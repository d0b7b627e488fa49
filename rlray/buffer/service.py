"""Gives the buffer a clock and lets callers wait for it to change."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

from rlray.buffer.buffer import Buffer
from rlray.buffer.messages import Assignment, BufferState, Delivery, Heartbeat, LeaseId, Result
from rlray.data.task import PreflightTask
from rlray.errors import RunError
from rlray.weights.update import WeightUpdate

LONG_POLL = 1.0


class _Bell:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def ring(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Tries the condition at each ring, and gives up after a long poll."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LONG_POLL):
                while not condition():
                    await self._event.wait()


class BufferService:
    """A BufferClient within one process. The buffer's actor forwards its calls here."""

    def __init__(self, buffer: Buffer, preflight_tasks: Iterable[PreflightTask]) -> None:
        self.buffer, self._specimens = buffer, list(preflight_tasks)
        # Apart, or each result would wake every generator's wait, and those that they have given up as well.
        self._for_generators, self._for_learner = _Bell(), _Bell()
        self._failure: RunError | None = None

    async def preflight_tasks(self) -> list[PreflightTask]:
        return self._specimens

    async def heartbeat(self, state: Heartbeat, results: dict[LeaseId, Result]) -> tuple[Assignment, int]:
        revision, now = self.buffer.revision, time.monotonic()
        for lease, result in results.items():
            self._submit(lease, result)
        orders = self.buffer.heartbeat(state, now)
        self.buffer.expire(now)
        if self.buffer.revision != revision:
            self._for_generators.ring()
        return orders, self.buffer.revision

    async def changed(self, revision: int) -> None:
        await self._for_generators.until(lambda: self.buffer.revision != revision)

    def _submit(self, lease: LeaseId, result: Result) -> None:
        self._for_learner.ring()
        try:
            self.buffer.submit(lease, result)
        except RunError as error:  # The run's fault and not this generator's, so whoever collects is told.
            self._failure = self._failure or error

    async def dismiss(self, generator: str) -> None:
        self.buffer.dismiss(generator)
        self._for_generators.ring()

    async def restore(self, cut: BufferState, branch: bool) -> bool:
        self.buffer.restore(cut, branch)
        return bool(self.buffer.held_out)

    async def publish(self, snapshot: WeightUpdate, evaluate: bool) -> None:
        self.buffer.publish(snapshot, evaluate)
        self._for_generators.ring()
        self._for_learner.ring()

    async def collect(self, step: int | None) -> Delivery:
        await self._for_learner.until(lambda: self._failure is not None or self.buffer.can_deliver(step))
        if self._failure is not None:
            raise self._failure
        return self.buffer.collect(step)

    async def cut(self) -> BufferState:
        return self.buffer.cut()
