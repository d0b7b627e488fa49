"""Calls a reward function in worker processes, and kills a worker that takes too long."""

import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from rlray.errors import TaskError, UserError
from rlray.system import Tether

IMPORT_TIMEOUT = 600


@dataclass(frozen=True)
class Scores:
    rewards: list[float | None]
    metrics: dict[str, list[float]]
    extras: dict[str, list[Any]]


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._tether = Tether(process.pid)

    async def ask(self, request: dict[str, Any] | None, timeout: float) -> dict[str, Any]:
        """With no request, waits for the worker's first word, which says whether the import worked."""
        assert self._process.stdin and self._process.stdout
        try:
            async with asyncio.timeout(timeout):
                if request is not None:
                    self._process.stdin.write(json.dumps(request).encode() + b"\n")
                line = await self._process.stdout.readline()
                if not line:
                    raise TaskError(f"the reward's process ended with status {await self._process.wait()}")
        except TimeoutError:
            raise TaskError(f"the reward function took more than {timeout:g} s (env.reward_timeout)") from None
        return json.loads(line)  # type: ignore[no-any-return, unused-ignore]

    async def kill(self) -> None:
        self._tether.kill()
        await self._process.wait()


class RewardPool:
    def __init__(self, spec: str, workers: int, timeout: float) -> None:
        self._spec, self._timeout = spec, timeout
        self._places = asyncio.Semaphore(workers)
        self._idle: list[_Worker] = []

    async def start(self) -> None:
        """Imports the function once, so that a mistake shows before any episode is played."""
        try:
            async with self._worker():
                pass
        except TaskError as error:
            raise UserError(f"env.reward: importing {self._spec} failed: {error}") from None

    async def score(self, arguments: dict[str, Any], state: dict[str, Any]) -> Scores:
        async with self._worker() as worker:
            reply = await worker.ask({"arguments": arguments, "state": state}, self._timeout)
        if "error" in reply:
            raise TaskError(f"the reward function failed:\n{reply['error']}")
        return Scores(**reply)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().kill()

    @contextlib.asynccontextmanager
    async def _worker(self) -> AsyncIterator[_Worker]:
        async with self._places:
            fresh = not self._idle
            worker = await self._spawn() if fresh else self._idle.pop()
            try:
                if fresh and (error := (await worker.ask(None, IMPORT_TIMEOUT)).get("error")):
                    raise UserError(error)
                yield worker
            except BaseException:  # Timed out or cancelled: its late answer must never be taken for the next one.
                await worker.kill()
                raise
            self._idle.append(worker)

    async def _spawn(self) -> _Worker:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "rlray.rewards.worker", self._spec),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
            limit=2**30,
        )
        return _Worker(process)
