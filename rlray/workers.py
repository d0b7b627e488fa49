"""Runs the user's functions in processes that can be killed. Each request and each reply is a line of JSON."""

import asyncio
import itertools
import json
import os
import sys
from typing import Any, Self

from rlray.errors import TaskError, UserError
from rlray.host import Tether

IMPORT_TIMEOUT = 600


class WorkerLostError(TaskError):
    pass


class Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._tether = Tether(process.pid)
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._listener = asyncio.create_task(self._listen())
        self._killed = False

    @classmethod
    async def start(cls, module: str) -> Self:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", module),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
            limit=2**30,
        )
        return cls(process)

    @property
    def alive(self) -> bool:
        return not (self._killed or self._listener.done())

    async def ask(self, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        """A worker that does not answer in time is killed, and the reply is `late`."""
        assert self._process.stdin
        number = next(self._ids)
        self._waiting[number] = reply = asyncio.get_running_loop().create_future()
        self._process.stdin.write(json.dumps(request | {"id": number}, default=str).encode() + b"\n")
        try:
            await asyncio.wait([reply, self._listener], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._waiting[number]
        if reply.done():
            return reply.result()
        ended = self._listener.done()
        await self.kill()
        if ended:
            raise WorkerLostError(f"its process ended with status {self._process.returncode}")
        return {"late": True}

    async def kill(self) -> None:
        if not self._killed:
            self._killed = True
            self._tether.kill()
        await self._process.wait()

    async def _listen(self) -> None:
        assert self._process.stdout
        while (line := await self._process.stdout.readline()).endswith(b"\n"):
            number, reply = json.loads(line)
            if number in self._waiting:  # Or its caller was cancelled.
                self._waiting[number].set_result(reply)
        await self._process.wait()


class Pool:
    """Workers start when they are needed, and each runs one call at a time."""

    def __init__(self, module: str, functions: Any, size: int, key: str) -> None:
        """`module` runs a `Service`, which loads `functions`. `key` is the setting that errors name."""
        self._module, self._functions, self._key = module, functions, key
        self._places = asyncio.Semaphore(size)
        self._idle: list[Worker] = []

    async def start(self) -> Any:
        """Starts the first worker, and gives what its `load` returned. A failure is the user's."""
        try:
            worker, loaded = await self._spawn()
        except TaskError as error:
            raise UserError(f"{self._key}: the import failed: {error}") from None
        self._idle.append(worker)
        return loaded

    async def ask(self, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        async with self._places:
            worker = await self.take()
            try:
                reply = await worker.ask(request, timeout)
            except BaseException:  # If the caller was cancelled, the call would keep the worker busy.
                await worker.kill()
                raise
            self._idle.append(worker)
            return reply

    async def take(self) -> Worker:
        """A live worker, which leaves the pool."""
        while self._idle:
            if (worker := self._idle.pop()).alive:
                return worker
            await worker.kill()
        return (await self._spawn())[0]

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().kill()

    async def _spawn(self) -> tuple[Worker, Any]:
        worker = await Worker.start(self._module)
        try:
            reply = await worker.ask({"functions": self._functions}, IMPORT_TIMEOUT)
            if "loaded" not in reply:
                raise UserError(reply.get("error", f"{self._key}: the import took more than {IMPORT_TIMEOUT} s"))
        except BaseException:
            await worker.kill()
            raise
        return worker, reply["loaded"]


class Service:
    """The worker's end. The functions run in its main thread, where signals work."""

    def __init__(self) -> None:
        # The user's code may print or read; the protocol moves to descriptors that it does not know.
        self._requests, self._replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.runner = asyncio.Runner()
        """One event loop for all calls, so that an async function may keep a client between them."""

    def load(self, functions: Any) -> Any:
        raise NotImplementedError

    def answer(self, request: dict[str, Any]) -> None:
        """Has to `reply`."""
        raise NotImplementedError

    def run(self) -> None:
        if (first := self.read()) is None:
            return
        try:
            self.reply(first, {"loaded": self.load(first["functions"])})
        except UserError as error:
            self.reply(first, {"error": str(error)})
            return
        while request := self.read():
            self.answer(request)

    def read(self) -> dict[str, Any] | None:
        line = self._requests.readline()
        return json.loads(line) if line else None

    def reply(self, request: dict[str, Any], reply: dict[str, Any]) -> None:
        print(json.dumps([request["id"], reply], default=str), file=self._replies, flush=True)
