"""Calls the user's tool functions in worker processes, and kills a worker that takes too long."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from rlray.config import ToolSettings
from rlray.errors import TaskError
from rlray.tools.source import Caller, CallError, too_slow
from rlray.workers import Pool


class Functions:
    """A worker takes calls of any episode."""

    def __init__(self, functions: list[str], settings: ToolSettings) -> None:
        self._pool = Pool("rlray.tools.worker", functions, settings.tool_workers, "env.tools")
        self._timeout = settings.tool_timeout

    async def start(self) -> list[dict[str, Any]]:
        return await self._pool.start()

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Caller]:
        yield self._call

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            reply = await self._pool.ask({"name": name, "arguments": arguments}, self._timeout)
        except TaskError as error:
            reply = {"failure": str(error)}
        if "failure" in reply:
            raise TaskError(f"the tool {name} failed: {reply['failure']}")
        if "result" not in reply:
            raise CallError(reply.get("error", too_slow(self._timeout)))
        return str(reply["result"])
