"""`Tools` holds a run's tools, and opens a `Toolbox` through which one episode calls them."""

import contextlib
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from rlray.config import FunctionTool, InterpreterTool, McpTool, ToolSettings
from rlray.data.history import Message, ToolCall, tool_result
from rlray.errors import UserError
from rlray.extras import require
from rlray.tools.functions import Functions
from rlray.tools.interpreter import Interpreter
from rlray.tools.source import Caller, CallError, Source

MAX_CALLS = 32
"""The most tool calls of one reply that are run."""


def name_of(schema: Mapping[str, Any]) -> str:
    """Returns a tool's name, from its schema with or without OpenAI's `function` wrapper."""
    function = schema.get("function", schema)
    return str(function["name"])


def clipped(text: str, max_chars: int) -> str:
    """Keeps at most `max_chars` characters of a text, by replacing its middle with a note."""
    excess = len(text) - max_chars
    if excess <= 0:
        return text
    half = max_chars // 2
    return f"{text[:half]}\n[{excess} characters left out]\n{text[half + excess :]}"


def refusals(reply: Message) -> list[Message]:
    """Returns an error result for each of the reply's calls beyond MAX_CALLS."""
    text = f"Error: only the first {MAX_CALLS} calls of a message are run"
    return [tool_result(call, text) for call in reply.tool_calls[MAX_CALLS:]]


class Toolbox:
    """One episode's tools. A TaskError from either method means that the episode should be run again."""

    def __init__(self, schemas: list[dict[str, Any]], callers: Mapping[str, Caller], max_chars: int) -> None:
        self.schemas = schemas
        self._callers = callers
        self._max_chars = max_chars

    async def answer(self, reply: Message) -> list[Message]:
        """Runs the reply's calls in order, and returns their results. A malformed call gets one error result."""
        if reply.malformed_call:
            return [tool_result(None, f"Error: the tool call cannot be read: {reply.malformed_call}")]
        results = [await self.call(call) for call in reply.tool_calls[:MAX_CALLS]]
        return results + refusals(reply)

    async def call(self, call: ToolCall) -> Message:
        """Runs one call, and returns a tool message with its result or with the error that it caused."""
        try:
            if call.name not in self._callers:
                raise CallError(f"there is no tool named {call.name!r}")
            caller = self._callers[call.name]
            text = await caller(call.name, _parse_arguments(call))
        except CallError as error:
            text = f"Error: {error}"
        return tool_result(call, clipped(text, self._max_chars))


def _parse_arguments(call: ToolCall) -> dict[str, Any]:
    """Returns a call's arguments as a dict. OpenAI's messages hold them as JSON text."""
    with contextlib.suppress(ValueError):
        arguments = json.loads(call.arguments) if isinstance(call.arguments, str) else call.arguments
        if isinstance(arguments, dict):
            return arguments
    raise CallError("the arguments should be a JSON object")


class Tools:
    """All the tools of `env.tools`, which a generator keeps for the length of a run. Use it from one event loop."""

    def __init__(self, settings: ToolSettings) -> None:
        self._max_chars = settings.tool_max_chars
        self._sources = _make_sources(settings)
        self._source_by_tool: dict[str, Source] = {}
        self.schemas: list[dict[str, Any]] = []
        """The schemas of all tools. `start` fills the list."""

    async def start(self) -> None:
        """Starts every source and collects the schemas. Raises a UserError if a tool cannot work."""
        for source in self._sources:
            for schema in await source.start():
                name = name_of(schema)
                if name in self._source_by_tool:
                    raise UserError(f"env.tools: two tools are named {name}")
                self._source_by_tool[name] = source
                self.schemas.append(schema)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Toolbox]:
        """Yields the tools for one episode. The episode's own processes start at their first call.

        If an MCP server has no free session, this waits until another episode ends.
        """
        async with contextlib.AsyncExitStack() as stack:
            caller_by_source = {}
            for source in self._sources:
                caller_by_source[source] = await stack.enter_async_context(source.open())
            callers = {name: caller_by_source[source] for name, source in self._source_by_tool.items()}
            yield Toolbox(list(self.schemas), callers, self._max_chars)

    async def aclose(self) -> None:
        for source in self._sources:
            await source.aclose()


def _make_sources(settings: ToolSettings) -> list[Source]:
    """Returns one source for all the Python functions, and one for each interpreter and MCP server."""
    sources: list[Source] = []
    functions = [tool.function for tool in settings.tools if isinstance(tool, FunctionTool)]
    if functions:
        sources.append(Functions(functions, settings))
    for tool in settings.tools:
        if isinstance(tool, InterpreterTool):
            sources.append(Interpreter(tool, settings))
        elif isinstance(tool, McpTool):
            require("mcp")
            from rlray.tools.servers import McpServer  # The SDK takes a second to import.

            sources.append(McpServer(tool, settings.tool_timeout))
    return sources
