"""Calls reward functions in worker processes, and kills a worker that takes too long."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from rlray.config import RewardSettings
from rlray.config.variables import with_variables
from rlray.errors import TaskError
from rlray.workers import Pool, Worker, WorkerLostError

# The shared worker cancels a call that times out. If it has not done so this many seconds later, it is stuck.
CANCEL_GRACE = 2


@dataclass(frozen=True)
class Scores:
    """One reward function's result for one group. Each list has one entry per completion."""

    rewards: list[float | None]
    parts: list[dict[str, float | None]]
    metrics: dict[str, float]
    extras: dict[str, list[Any]]


class UnfitTaskError(TaskError):
    """The task lacks what the function needs, such as a column. A retry would not help."""


class RewardPool:
    """The worker processes of a run's reward functions.

    A call of a plain function has a worker to itself. All calls of async functions share one more worker.
    """

    def __init__(self, settings: RewardSettings) -> None:
        self._functions = settings.reward_functions
        self._timeout = settings.reward_timeout
        specs = [
            function.model_dump() | {"options": with_variables("env.reward", function.options)}
            for function in self._functions
        ]
        self._pool = Pool("rlray.rewards.worker", specs, settings.reward_workers, "env.reward")
        self._start_lock = asyncio.Lock()
        self._shared_worker: Worker | None = None
        self._shared_slots = asyncio.Semaphore(settings.reward_concurrency)
        self._traits: list[dict[str, bool]] = []

    async def start(self) -> list[dict[str, bool]]:
        """Imports the functions on the first call, and returns their traits. A mistake in them is a UserError."""
        if self._traits:
            return self._traits
        async with self._start_lock:
            if not self._traits:
                self._traits = await self._pool.start()
        return self._traits

    async def score(
        self, index: int, arguments: dict[str, Any], episodes: list[dict[str, Any]], trainer_state: dict[str, Any]
    ) -> Scores:
        """Calls function number `index` on one group. Raises TaskError if the call fails or times out."""
        all_traits = await self.start()
        traits = all_traits[index]
        if traits["wants_episodes"]:
            arguments = {"episodes": episodes} | arguments
        request = {"function": index, "arguments": arguments, "trainer_state": trainer_state, "timeout": self._timeout}

        subject = f"the reward {self._functions[index].label}"
        try:
            if traits["is_async"]:
                reply = await self._ask_shared(request)
            else:
                reply = await self._ask_exclusive(request)
        except WorkerLostError as error:
            raise TaskError(f"{subject} failed: {error}") from None
        if "late" in reply:
            raise TaskError(f"{subject} took more than {self._timeout:g} s (env.reward_timeout)")
        if "error" in reply:
            error_class = UnfitTaskError if reply["unfit"] else TaskError
            raise error_class(f"{subject} failed: {reply['error']}")
        return Scores(**reply)

    async def aclose(self) -> None:
        await self._pool.aclose()
        if self._shared_worker:
            await self._shared_worker.kill()

    async def _ask_exclusive(self, request: dict[str, Any]) -> dict[str, Any]:
        return await self._pool.ask(request | {"shared": False}, self._timeout)

    async def _ask_shared(self, request: dict[str, Any]) -> dict[str, Any]:
        async with self._shared_slots:
            worker = await self._live_shared_worker()
            with contextlib.suppress(WorkerLostError):
                reply = await worker.ask(request | {"shared": True}, self._timeout + CANCEL_GRACE)
                was_killed = "late" in reply and not worker.alive
                if not was_killed:
                    return reply
            # Some call blocked the worker or ended it. Each call is repeated alone, so that only that one fails.
            return await self._ask_exclusive(request)

    async def _live_shared_worker(self) -> Worker:
        """Returns the shared worker, after replacing it if it has died."""
        async with self._start_lock:
            if self._shared_worker:
                if self._shared_worker.alive:
                    return self._shared_worker
                await self._shared_worker.kill()
            self._shared_worker = await self._pool.take()
            return self._shared_worker
