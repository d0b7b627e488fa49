"""Worker processes, for code that may hang or crash: the user's functions, and the trackers.

The caller's end is a `Worker`, or a `Pool` of them. The worker's end is a module that runs a `Service`. Each request
and each reply is one line of JSON. A worker that misses a deadline is killed, and none outlives its caller's process.
"""

import asyncio
import itertools
import json
import os
import sys
from typing import Any, Self

from rlray.errors import TaskError, UserError
from rlray.host import Tether

IMPORT_TIMEOUT = 600
MAX_LINE_BYTES = 2**30


class WorkerLostError(TaskError):
    """The worker's process ended before it replied."""


class Worker:
    """One worker process, as its caller sees it. Several requests may be under way at once."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._tether = Tether(process.pid)
        self._request_ids = itertools.count()
        self._pending_replies: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._listener = asyncio.create_task(self._listen())
        self._killed = False

    @classmethod
    async def start(cls, module: str, quiet: bool = False) -> Self:
        """Runs `python -m module`. With `quiet`, what the worker prints is discarded."""
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            module,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL if quiet else None,
            start_new_session=True,  # Ctrl-C does not reach it, and its children can be killed with it.
            limit=MAX_LINE_BYTES,
        )
        return cls(process)

    @property
    def alive(self) -> bool:
        return not (self._killed or self._listener.done())

    async def load(self, setup: Any, timeout: float) -> dict[str, Any]:
        """Sends the first request, which calls `Service.load`. The reply has the key `loaded`, `error` or `late`."""
        return await self.ask({"setup": setup}, timeout)

    async def ask(self, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        """Returns the reply. If none comes in time, kills the worker and returns `{"late": True}`."""
        assert self._process.stdin
        request_id = next(self._request_ids)
        reply = asyncio.get_running_loop().create_future()
        self._pending_replies[request_id] = reply
        self._process.stdin.write(json.dumps(request | {"id": request_id}, default=str).encode() + b"\n")
        try:
            await asyncio.wait([reply, self._listener], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._pending_replies[request_id]
        if reply.done():
            return reply.result()
        process_ended = self._listener.done()
        await self.kill()
        if process_ended:
            raise WorkerLostError(f"its process ended with status {self._process.returncode}")
        return {"late": True}

    async def kill(self) -> None:
        """Kills the process and its children, and waits for its end."""
        if not self._killed:
            self._killed = True
            self._tether.kill()
        await self._process.wait()

    async def _listen(self) -> None:
        """Passes each reply to the caller that waits for it, until the process ends."""
        assert self._process.stdout
        while True:
            line = await self._process.stdout.readline()
            if not line.endswith(b"\n"):
                break
            request_id, reply = json.loads(line)
            if request_id in self._pending_replies:  # Otherwise its caller was cancelled.
                self._pending_replies[request_id].set_result(reply)
        await self._process.wait()


class Pool:
    """Up to `size` workers, which start when they are needed. Each runs one call at a time."""

    def __init__(self, module: str, setup: Any, size: int, key: str) -> None:
        """`module` runs a `Service`, whose `load` gets `setup`. `key` is the config key that errors name."""
        self._module = module
        self._setup = setup
        self._key = key
        self._slots = asyncio.Semaphore(size)
        self._idle: list[Worker] = []

    async def start(self) -> Any:
        """Starts the first worker, and returns what its `load` returned. Any failure is a UserError."""
        try:
            worker, loaded = await self._spawn()
        except TaskError as error:
            raise UserError(f"{self._key}: the import failed: {error}") from None
        self._idle.append(worker)
        return loaded

    async def ask(self, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        """Waits for a free worker, and then asks it as `Worker.ask` does."""
        async with self._slots:
            worker = await self.take()
            try:
                reply = await worker.ask(request, timeout)
            except BaseException:  # If the caller was cancelled, the call would keep the worker busy.
                await worker.kill()
                raise
            self._idle.append(worker)
            return reply

    async def take(self) -> Worker:
        """Takes a live worker out of the pool, or starts one."""
        while self._idle:
            worker = self._idle.pop()
            if worker.alive:
                return worker
            await worker.kill()
        worker, _ = await self._spawn()
        return worker

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().kill()

    async def _spawn(self) -> tuple[Worker, Any]:
        worker = await Worker.start(self._module)
        try:
            reply = await worker.load(self._setup, IMPORT_TIMEOUT)
            if "loaded" not in reply:
                raise UserError(reply.get("error", f"{self._key}: the import took more than {IMPORT_TIMEOUT} s"))
        except BaseException:
            await worker.kill()
            raise
        return worker, reply["loaded"]


class Service:
    """The worker's end. A subclass defines `load` and `answer`, which run in the main thread, where signals work."""

    def __init__(self) -> None:
        # The user's code may print or read, so the protocol moves to descriptors that it does not know.
        self._requests = os.fdopen(os.dup(0))
        self._replies = os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.runner = asyncio.Runner()
        """One event loop for all calls, so that an async function may keep a client between them."""

    def load(self, setup: Any, /) -> Any:
        """Prepares the worker, such as by importing the user's functions. The caller gets the result or a UserError."""
        raise NotImplementedError

    def answer(self, request: dict[str, Any]) -> None:
        """Handles one request, and calls `reply` for it."""
        raise NotImplementedError

    def run(self) -> None:
        """Serves requests until the caller closes the pipe."""
        first = self.read()
        if first is None:
            return
        try:
            self.reply(first, {"loaded": self.load(first["setup"])})
        except UserError as error:
            self.reply(first, {"error": str(error)})
            return
        while request := self.read():
            self.answer(request)

    def read(self) -> dict[str, Any] | None:
        """Waits for the next request. Returns None once the caller has closed the pipe."""
        line = self._requests.readline()
        return json.loads(line) if line else None

    def reply(self, request: dict[str, Any], reply: dict[str, Any]) -> None:
        print(json.dumps([request["id"], reply], default=str), file=self._replies, flush=True)
