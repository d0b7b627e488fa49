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
from rlray.text import check_secret, without_secrets
from rlray.tools.connection import Connection, UnreachableError
from rlray.tools.source import Caller, CallError, tool_schema


class McpServer:
    def __init__(self, config: McpTool, timeout: float) -> None:
        self._config, self._timeout = config, timeout
        self._what = f"the MCP server {config.url or shlex.join(config.command or ())}"
        self._places = contextlib.nullcontext() if config.shared else asyncio.Semaphore(config.max_sessions)
        self._connections: set[Connection] = set()

    async def start(self) -> list[dict[str, Any]]:
        for name in self._config.secrets:
            check_secret("env.tools", name, in_header=bool(self._config.url))
        connection = self._connect()
        try:
            tools = {tool.name: tool for tool in await connection.tools()}
        except UnreachableError as error:
            raise UserError(self._hidden(f"env.tools: cannot use {self._what}: {error}")) from None
        finally:
            await self._release(connection)
        if not tools:
            raise UserError(f"env.tools: {self._what} has no tools")
        if missing := [name for name in self._config.only or () if name not in tools]:
            raise UserError(f"env.tools: {self._what} has no tool {missing[0]}, only {', '.join(tools)}")
        chosen = [tools[name] for name in self._config.only or tools]
        return [tool_schema(tool.name, tool.description or "", tool.input_schema) for tool in chosen]

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Caller]:
        """An episode keeps its first connection: a new one could have forgotten what the episode did."""
        connection: Connection | None = None
        connecting = asyncio.Lock()

        async def call(name: str, arguments: dict[str, Any]) -> str:
            nonlocal connection
            try:
                async with connecting:
                    connection = connection or await self._reach()
                result = await connection.call(name, arguments, self._timeout)
                if result.is_error:
                    raise CallError(_text(result))
            except UnreachableError as error:
                raise EnvLostError(self._hidden(f"{self._what} failed: {error}")) from None
            except CallError as error:
                raise CallError(self._hidden(str(error))) from None
            return self._hidden(_text(result))

        async with self._places:
            try:
                yield call
            finally:
                if connection:
                    await self._release(connection)

    async def aclose(self) -> None:
        await asyncio.gather(*(connection.aclose() for connection in self._connections))

    async def _reach(self) -> Connection:
        """Waits for a server at a url to come back. Otherwise a short outage would use up every task's tries."""
        deadline = time.monotonic() + self._config.connect_timeout
        while True:
            connection = self._connect()
            try:
                await connection.client()
                return connection
            except BaseException as error:
                await self._release(connection)
                if not (isinstance(error, UnreachableError) and self._config.url) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.5)

    def _connect(self) -> Connection:
        if self._config.shared and (living := [each for each in self._connections if each.alive]):
            return living[0]
        self._connections.add(connection := Connection(self._config))
        return connection

    async def _release(self, connection: Connection) -> None:
        if not (self._config.shared and connection.alive):
            await connection.aclose()
            self._connections.discard(connection)

    def _hidden(self, text: str) -> str:
        """Results and errors end up in the run's folder."""
        return without_secrets(text, self._config.secrets)


def _text(result: CallToolResult) -> str:
    parts = []
    for block in result.content:
        if isinstance(block, TextContent):
            parts.append(block.text)
        elif isinstance(block, EmbeddedResource) and isinstance(block.resource, TextResourceContents):
            parts.append(block.resource.text)
        else:
            parts.append(str(block.uri) if isinstance(block, ResourceLink) else f"[{block.type} not shown]")
    if not parts and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(parts)
