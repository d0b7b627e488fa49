"""An MCP server's tools, with a connection for each episode or one for all."""

import asyncio
import contextlib
import json
import shlex
import time
from collections.abc import AsyncIterator
from typing import Any

from mcp.types import CallToolResult, EmbeddedResource, ResourceLink, TextContent, TextResourceContents

from rlray.config import McpTool
from rlray.errors import EnvLostError, UserError
from rlray.redaction import check_secret, redact
from rlray.tools.connection import Connection, UnreachableError
from rlray.tools.source import Caller, CallError, tool_schema

RECONNECT_PAUSE = 0.5


class McpServer:
    """The tool source for one MCP server. Its results and errors end up in the run's folder, so they are redacted.

    At a url, a connection for each episode keeps episodes apart only if the server keeps its state by session.
    """

    def __init__(self, config: McpTool, timeout: float) -> None:
        self._config = config
        self._timeout = timeout
        address = config.url or shlex.join(config.command or ())
        self._label = f"the MCP server {address}"
        self._session_slots = contextlib.nullcontext() if config.shared else asyncio.Semaphore(config.max_sessions)
        self._connections: set[Connection] = set()

    async def start(self) -> list[dict[str, Any]]:
        for name in self._config.secrets:
            check_secret("env.tools", name, in_header=bool(self._config.url))
        connection = self._connect()
        try:
            tools = {tool.name: tool for tool in await connection.list_tools()}
        except UnreachableError as error:
            raise UserError(redact(f"env.tools: cannot use {self._label}: {error}")) from None
        finally:
            await self._release(connection)
        if not tools:
            raise UserError(f"env.tools: {self._label} has no tools")

        schemas = []
        for name in self._config.only or tools:
            if name not in tools:
                raise UserError(f"env.tools: {self._label} has no tool {name}, only {', '.join(tools)}")
            tool = tools[name]
            schemas.append(tool_schema(name, tool.description or "", tool.input_schema))
        return schemas

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Caller]:
        """Opens a session, which connects at its first call.

        The session never reconnects, because the server could have forgotten what the episode did.
        """
        connection: Connection | None = None
        connect_lock = asyncio.Lock()

        async def call(name: str, arguments: dict[str, Any]) -> str:
            nonlocal connection
            try:
                async with connect_lock:
                    if connection is None:
                        connection = await self._connect_with_retries()
                result = await connection.call(name, arguments, self._timeout)
                if result.is_error:
                    raise CallError(_result_text(result))
            except UnreachableError as error:
                raise EnvLostError(redact(f"{self._label} failed: {error}")) from None
            except CallError as error:
                raise CallError(redact(str(error))) from None
            return redact(_result_text(result))

        async with self._session_slots:
            try:
                yield call
            finally:
                if connection is not None:
                    await self._release(connection)

    async def aclose(self) -> None:
        await asyncio.gather(*(connection.aclose() for connection in self._connections))

    async def _connect_with_retries(self) -> Connection:
        """Returns an open connection. A server at a url has `connect_timeout` to come back.

        Without that wait, a short outage would use up the attempts of every task.
        """
        deadline = time.monotonic() + self._config.connect_timeout
        while True:
            connection = self._connect()
            try:
                await connection.client()
                return connection
            except BaseException as error:
                await self._release(connection)
                may_come_back = isinstance(error, UnreachableError) and self._config.url
                if not may_come_back or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(RECONNECT_PAUSE)

    def _connect(self) -> Connection:
        """Returns the live connection of a shared server, or else a new connection."""
        if self._config.shared:
            for connection in self._connections:
                if connection.alive:
                    return connection
        connection = Connection(self._config)
        self._connections.add(connection)
        return connection

    async def _release(self, connection: Connection) -> None:
        """Closes the connection, unless other episodes can still use it."""
        if self._config.shared and connection.alive:
            return
        await connection.aclose()
        self._connections.discard(connection)


def _result_text(result: CallToolResult) -> str:
    """Returns a tool's result as the model sees it."""
    parts = []
    for block in result.content:
        if isinstance(block, TextContent):
            parts.append(block.text)
        elif isinstance(block, EmbeddedResource) and isinstance(block.resource, TextResourceContents):
            parts.append(block.resource.text)
        elif isinstance(block, ResourceLink):
            parts.append(str(block.uri))
        else:
            parts.append(f"[{block.type} not shown]")
    if not parts and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(parts)
