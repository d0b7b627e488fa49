"""Calls reward functions in worker processes, and kills a worker that takes too long."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from rlray.config import RewardSettings
from rlray.errors import TaskError
from rlray.workers import Pool, Worker, WorkerLostError

# Seconds past a call's timeout in which the shared worker must show that it is not stuck, by cancelling the call.
GRACE = 2


@dataclass(frozen=True)
class Scores:
    """What one function says of a group. Each list has one entry per completion."""

    rewards: list[float | None]
    parts: list[dict[str, float | None]]
    metrics: dict[str, float]
    extras: dict[str, list[Any]]


class UnfitTaskError(TaskError):
    """The task lacks what the function needs, such as a column. Another try would not help."""


class RewardPool:
    """A plain call has a worker to itself; all async calls share one."""

    def __init__(self, settings: RewardSettings) -> None:
        self._functions, self._timeout = settings.reward_functions, settings.reward_timeout
        specs = [function.model_dump() for function in self._functions]
        self._pool = Pool("rlray.rewards.worker", specs, settings.reward_workers, "env.reward")
        self._shared_places = asyncio.Semaphore(settings.reward_concurrency)
        self._starting = asyncio.Lock()
        self._shared: Worker | None = None
        self._traits: list[dict[str, bool]] = []

    async def start(self) -> list[dict[str, bool]]:
        """Imports the functions once, and gives their traits. A mistake in them is a UserError."""
        if not self._traits:
            async with self._starting:
                self._traits = self._traits or await self._pool.start()
        return self._traits

    async def score(
        self, index: int, arguments: dict[str, Any], episodes: list[dict[str, Any]], state: dict[str, Any]
    ) -> Scores:
        """Calls function number `index`."""
        traits, what = (await self.start())[index], f"the reward {self._functions[index].label}"
        if traits["wants_episodes"]:
            arguments = {"episodes": episodes} | arguments
        request = {"function": index, "arguments": arguments, "state": state, "timeout": self._timeout}
        try:
            reply = await (self._ask_shared if traits["is_async"] else self._ask_alone)(request)
        except WorkerLostError as error:
            raise TaskError(f"{what} failed: {error}") from None
        if "late" in reply:
            raise TaskError(f"{what} took more than {self._timeout:g} s (env.reward_timeout)")
        if "error" in reply:
            raise (UnfitTaskError if reply["unfit"] else TaskError)(f"{what} failed: {reply['error']}")
        return Scores(**reply)

    async def aclose(self) -> None:
        await self._pool.aclose()
        if self._shared:
            await self._shared.kill()

    async def _ask_alone(self, request: dict[str, Any]) -> dict[str, Any]:
        return await self._pool.ask(request | {"shared": False}, self._timeout)

    async def _ask_shared(self, request: dict[str, Any]) -> dict[str, Any]:
        async with self._shared_places:
            async with self._starting:
                if self._shared and not self._shared.alive:
                    await self._shared.kill()
                if not (self._shared and self._shared.alive):
                    self._shared = await self._pool.take()
                worker = self._shared
            with contextlib.suppress(WorkerLostError):
                reply = await worker.ask(request | {"shared": True}, self._timeout + GRACE)
                if worker.alive or "late" not in reply:
                    return reply
            # Some call blocked the worker or ended it. Repeated alone, only the guilty one fails.
            return await self._ask_alone(request)
