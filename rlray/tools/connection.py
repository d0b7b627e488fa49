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

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import CallToolResult, Tool

from rlray.config import McpTool, expand_variables
from rlray.host import Tether, is_loopback
from rlray.tools.source import CallError, timeout_message

CLOSE_TIMEOUT = 15
LOG_TAIL_BYTES = 1 << 16
MAX_EVENT_BYTES = 1 << 26


class UnreachableError(Exception):
    """The MCP server does not answer, or refuses to."""


class Connection:
    """A connection that starts to open as soon as it is made.

    The SDK's client must be entered and left in one task, which it cancels on a fault. So each connection has a task
    of its own that holds the client.
    """

    def __init__(self, config: McpTool) -> None:
        self._config = config
        self._closing = asyncio.Event()
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._close_reason = "the connection is closed"
        self._refusal_statuses: list[int] = []
        self._task = asyncio.create_task(self._run_client())

    @property
    def alive(self) -> bool:
        return not (self._closing.is_set() or self._task.done())

    async def client(self) -> Client:
        """Waits until the connection is open, and returns the SDK's client."""
        opened_or_ended: list[asyncio.Future[Any]] = [self._client, self._task]
        await asyncio.wait(opened_or_ended, return_when=asyncio.FIRST_COMPLETED)
        if not self.alive:
            raise UnreachableError(self._close_reason)
        return self._client.result()

    async def list_tools(self) -> list[Tool]:
        client = await self.client()
        tools: list[Tool] = []
        cursor = None
        try:
            async with asyncio.timeout(self._config.connect_timeout):
                while True:
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    cursor = page.next_cursor
                    if not cursor:
                        return tools
        except (MCPError, TimeoutError, ValueError) as error:
            raise self._close_as_unreachable(f"it does not list its tools: {self._describe(error)}") from None

    async def call(self, name: str, arguments: dict[str, Any], timeout: float) -> CallToolResult:
        """Calls a tool. Raises CallError if the call was at fault, and UnreachableError if the server was."""
        client = await self.client()
        earlier_refusals = len(self._refusal_statuses)
        try:
            async with asyncio.timeout(timeout):
                return await client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            raise self._close_as_unreachable(str(error)) from None
        except (MCPError, TimeoutError, ValueError, RuntimeError) as error:
            if len(self._refusal_statuses) > earlier_refusals:
                raise UnreachableError(f"HTTP status {self._refusal_statuses[-1]}") from None
            await self.list_tools()  # The call is to blame only if the server still answers.
            if isinstance(error, TimeoutError):
                raise CallError(timeout_message(timeout)) from None
            raise CallError(str(error)) from None

    async def aclose(self) -> None:
        self._closing.set()
        if not self._client.done():
            self._task.cancel()
        await asyncio.wait([self._task])

    def _close_as_unreachable(self, reason: str) -> UnreachableError:
        """Starts to close the connection, and returns the error to raise."""
        self._close_reason = reason
        self._closing.set()
        return UnreachableError(reason)

    async def _run_client(self) -> None:
        """Opens the SDK's client, and keeps it open until the connection is closed or fails."""
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            try:
                deadline = asyncio.timeout(self._config.connect_timeout)
                async with deadline, contextlib.AsyncExitStack() as stack:
                    transport = self._stdio_transport(log) if self._config.command else self._http_transport()
                    client = await stack.enter_async_context(Client(transport, cache=None, validate_tool_results=False))
                    deadline.reschedule(None)
                    self._client.set_result(client)
                    await self._closing.wait()
                    deadline.reschedule(asyncio.get_running_loop().time() + CLOSE_TIMEOUT)
            except Exception as error:  # noqa: BLE001 - The SDK passes on its transports' errors, in nested groups.
                self._close_reason = "\n".join([self._describe(error), *_last_log_lines(log)])

    def _describe(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"no answer in {self._config.connect_timeout:g} s (connect_timeout)"
        if self._refusal_statuses:
            return f"HTTP status {self._refusal_statuses[-1]}"
        return str(error) or type(error).__name__

    @contextlib.asynccontextmanager
    async def _stdio_transport(self, log: TextIO) -> AsyncIterator[Any]:
        """Starts the server as a child process, whose standard error goes to `log`.

        Besides its `variables`, the SDK gives it only HOME, LOGNAME, PATH, SHELL, TERM and USER.
        """
        assert self._config.command
        program, *arguments = self._config.command
        if program == "python":
            program = sys.executable
        # The SDK hides the process's id, which the tether needs, so a shell first writes it to the log.
        shell_arguments = ["-c", 'echo $$ >&2; exec "$@"', "sh", program, *arguments]
        variables = _expand_values(self._config.variables)
        server = StdioServerParameters(command="sh", args=shell_arguments, env=variables)
        with contextlib.ExitStack() as cleanup:
            async with stdio_client(server, log) as streams:
                tether = Tether(await _logged_pid(log))
                cleanup.callback(tether.kill)
                yield streams

    @contextlib.asynccontextmanager
    async def _http_transport(self) -> AsyncIterator[Any]:
        url = str(self._config.url)
        http = httpx2.AsyncClient(
            headers=_expand_values(self._config.headers),
            timeout=None,
            limits=httpx2.Limits(max_connections=None),
            verify=_ssl_context(),
            trust_env=not is_loopback(url),
            event_hooks={"response": [self._record_refusal]},
        )
        async with http, streamable_http_client(url, http_client=http, max_sse_event_size=MAX_EVENT_BYTES) as streams:
            yield streams

    async def _record_refusal(self, response: httpx2.Response) -> None:
        """Records a status that is the server's fault, because the SDK reports it like an error of the tool."""
        status = response.status_code
        if response.request.method == "POST" and (status in (401, 403, 408, 429) or status >= 500):
            self._refusal_statuses.append(status)


async def _logged_pid(log: TextIO) -> int:
    """Waits for the first line of a server's log, which is its process id."""
    while True:
        first_line, newline, _ = os.pread(log.fileno(), 32, 0).partition(b"\n")
        if newline:
            return int(first_line)
        await asyncio.sleep(0.01)


def _last_log_lines(log: TextIO) -> list[str]:
    """Returns the last three lines that a server printed."""
    size = os.fstat(log.fileno()).st_size
    tail = os.pread(log.fileno(), LOG_TAIL_BYTES, max(size - LOG_TAIL_BYTES, 0))
    lines = tail.decode(errors="replace").splitlines()
    printed = lines[1:]  # The first is the process id, or a partial line.
    return printed[-3:]


@functools.cache  # Loading the certificates would block the event loop in every episode.
def _ssl_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _expand_values(templates: dict[str, str]) -> dict[str, str]:
    return {key: expand_variables(template) for key, template in templates.items()}
