"""One connection to an MCP server, through the official SDK."""

import asyncio
import contextlib
import functools
import os
import ssl
import sys
import tempfile
from collections.abc import AsyncIterator
from typing import Any, TextIO
from urllib.parse import urlsplit

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import CallToolResult, Tool

from rlray.config import VARIABLE, McpTool
from rlray.host import Tether
from rlray.tools.source import CallError, too_slow

CLOSE_TIMEOUT = 15


class UnreachableError(Exception):
    """The server does not answer, or refuses to."""


class Connection:
    """The SDK's client must be entered and left in one task, which it cancels on a fault. So it has its own."""

    def __init__(self, config: McpTool) -> None:
        self._config, self._closing = config, asyncio.Event()
        self._ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._cause = "the connection is closed"
        self._refusals: list[int] = []
        self._task = asyncio.create_task(self._hold())

    @property
    def alive(self) -> bool:
        return not (self._closing.is_set() or self._task.done())

    async def client(self) -> Client:
        either: list[asyncio.Future[Any]] = [self._ready, self._task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self.alive:
            raise UnreachableError(self._cause)
        return self._ready.result()

    async def tools(self) -> list[Tool]:
        client, tools, cursor = await self.client(), [], None
        try:
            async with asyncio.timeout(self._config.connect_timeout):
                while True:
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        return tools
        except (MCPError, TimeoutError, ValueError) as error:
            raise self._give_up(f"it does not list its tools: {self._describe(error)}") from None

    async def call(self, name: str, arguments: dict[str, Any], timeout: float) -> CallToolResult:
        client, refusals = await self.client(), len(self._refusals)
        try:
            async with asyncio.timeout(timeout):
                return await client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            raise self._give_up(str(error)) from None
        except (MCPError, TimeoutError, ValueError, RuntimeError) as error:
            if len(self._refusals) > refusals:
                raise UnreachableError(f"HTTP status {self._refusals[-1]}") from None
            await self.tools()  # The call is to blame only if the server still answers.
            raise CallError(too_slow(timeout) if isinstance(error, TimeoutError) else str(error)) from None

    async def aclose(self) -> None:
        self._closing.set()
        if not self._ready.done():
            self._task.cancel()
        await asyncio.wait([self._task])

    def _give_up(self, cause: str) -> UnreachableError:
        self._cause = cause
        self._closing.set()
        return UnreachableError(cause)

    async def _hold(self) -> None:
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            try:
                async with asyncio.timeout(self._config.connect_timeout) as limit, contextlib.AsyncExitStack() as stack:
                    transport = self._stdio(log) if self._config.command else self._http()
                    client = await stack.enter_async_context(Client(transport, cache=None, validate_tool_results=False))
                    limit.reschedule(None)
                    self._ready.set_result(client)
                    await self._closing.wait()
                    limit.reschedule(asyncio.get_running_loop().time() + CLOSE_TIMEOUT)
            except Exception as error:  # noqa: BLE001 - The SDK passes on its transports' errors, in nested groups.
                size = os.fstat(log.fileno()).st_size
                printed = os.pread(log.fileno(), 1 << 16, max(size - (1 << 16), 0)).decode(errors="replace")
                self._cause = "\n".join([self._describe(error), *printed.splitlines()[1:][-3:]])

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"no answer in {self._config.connect_timeout:g} s (connect_timeout)"
        return f"HTTP status {self._refusals[-1]}" if self._refusals else str(error) or type(error).__name__

    @contextlib.asynccontextmanager
    async def _stdio(self, log: TextIO) -> AsyncIterator[Any]:
        """The SDK hides the process's id, which the tether needs, so a shell first writes it to the log."""
        assert self._config.command
        program, *arguments = self._config.command
        command = ["-c", 'echo $$ >&2; exec "$@"', "sh", sys.executable if program == "python" else program, *arguments]
        server = StdioServerParameters(command="sh", args=command, env=_filled(self._config.variables))
        with contextlib.ExitStack() as afterwards:
            async with stdio_client(server, log) as streams:
                while b"\n" not in (start := os.pread(log.fileno(), 32, 0)):
                    await asyncio.sleep(0.01)
                afterwards.callback(Tether(int(start.partition(b"\n")[0])).kill)
                yield streams

    @contextlib.asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        async def note(response: httpx2.Response) -> None:
            """The SDK reports these like an error of the tool itself."""
            status = response.status_code
            if response.request.method == "POST" and (status in (401, 403, 408, 429) or status >= 500):
                self._refusals.append(status)

        url = str(self._config.url)
        http = httpx2.AsyncClient(
            headers=_filled(self._config.headers),
            timeout=None,
            limits=httpx2.Limits(max_connections=None),
            verify=_certificates(),
            trust_env=urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1"),
            event_hooks={"response": [note]},
        )
        async with http, streamable_http_client(url, http_client=http, max_sse_event_size=1 << 26) as streams:
            yield streams


@functools.cache  # Loading them would hold up the event loop in every episode.
def _certificates() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _filled(templates: dict[str, str]) -> dict[str, str]:
    return {key: VARIABLE.sub(lambda name: os.environ[name[1]].strip(), text) for key, text in templates.items()}
