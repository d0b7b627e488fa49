"""A run's tools, and one episode's use of them."""

import contextlib
import json
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from rlray.config import FunctionTool, InterpreterTool, McpTool, ToolSettings
from rlray.data.history import Message, ToolCall, tool_result
from rlray.errors import UserError
from rlray.extras import require
from rlray.tools.functions import Functions
from rlray.tools.interpreter import Interpreter
from rlray.tools.source import Caller, CallError, Source

MAX_CALLS = 32


def name_of(schema: Mapping[str, Any]) -> str:
    return str(schema.get("function", schema)["name"])


def clipped(text: str, max_chars: int) -> str:
    if (surplus := len(text) - max_chars) <= 0:
        return text
    half = max_chars // 2
    return f"{text[:half]}\n[{surplus} characters left out]\n{text[half + surplus :]}"


def refusals(reply: Message) -> list[Message]:
    """The results of the calls beyond MAX_CALLS."""
    text = f"Error: only the first {MAX_CALLS} calls of a message are run"
    return [tool_result(call, text) for call in reply.tool_calls[MAX_CALLS:]]


class Toolbox:
    """One episode's tools. A TaskError from either method means that the episode should be played again."""

    def __init__(self, schemas: list[dict[str, Any]], callers: Mapping[str, Caller], max_chars: int) -> None:
        self.schemas = schemas
        self._callers, self._max_chars = callers, max_chars

    async def answer(self, reply: Message) -> list[Message]:
        """The results of the reply's calls, which run in order; or what was wrong with a malformed one."""
        if reply.malformed_call:
            return [tool_result(None, f"Error: the tool call cannot be read: {reply.malformed_call}")]
        results = [await self.call(call) for call in reply.tool_calls[:MAX_CALLS]]
        return results + refusals(reply)

    async def call(self, call: ToolCall) -> Message:
        """The result, or the error that the call caused."""
        try:
            if call.name not in self._callers:
                raise CallError(f"there is no tool named {call.name!r}")
            text = await self._callers[call.name](call.name, _arguments(call))
        except CallError as error:
            text = f"Error: {error}"
        return tool_result(call, clipped(text, self._max_chars))


def _arguments(call: ToolCall) -> dict[str, Any]:
    """OpenAI's messages have them as JSON text."""
    with contextlib.suppress(ValueError):
        arguments = json.loads(call.arguments) if isinstance(call.arguments, str) else call.arguments
        if isinstance(arguments, dict):
            return arguments
    raise CallError("the arguments should be a JSON object")


class Tools:
    """What a generator holds for a whole run. Use it from one event loop."""

    def __init__(self, settings: ToolSettings) -> None:
        self._max_chars, self._sources = settings.tool_max_chars, list(_sources(settings))
        self._owners: dict[str, Source] = {}
        self.schemas: list[dict[str, Any]] = []
        """Known after `start`."""

    async def start(self) -> None:
        """Fails with a UserError if a tool cannot work."""
        for source in self._sources:
            for schema in await source.start():
                if (name := name_of(schema)) in self._owners:
                    raise UserError(f"env.tools: two tools are named {name}")
                self._owners[name] = source
                self.schemas.append(schema)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Toolbox]:
        """It may wait until another episode leaves an MCP server. Processes start at their first call."""
        async with contextlib.AsyncExitStack() as stack:
            callers = {source: await stack.enter_async_context(source.open()) for source in self._sources}
            by_name = {name: callers[source] for name, source in self._owners.items()}
            yield Toolbox(list(self.schemas), by_name, self._max_chars)

    async def aclose(self) -> None:
        for source in self._sources:
            await source.aclose()


def _sources(settings: ToolSettings) -> Iterable[Source]:
    if functions := [tool.function for tool in settings.tools if isinstance(tool, FunctionTool)]:
        yield Functions(functions, settings)
    for tool in settings.tools:
        if isinstance(tool, InterpreterTool):
            yield Interpreter(tool, settings)
        elif isinstance(tool, McpTool):
            require("mcp")
            from rlray.tools.servers import McpServer  # The SDK takes a second to import.

            yield McpServer(tool, settings.tool_timeout)
