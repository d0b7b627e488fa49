"""The keys of `env` that give the model tools."""

from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationError, model_validator

from rlray.config.section import VARIABLE, Count, Seconds, Section


class FunctionTool(Section):
    """A Python function as an item of `env.tools`. It may be written as `file.py:function` alone."""

    type: Literal["function"] = "function"
    """May be left out."""
    function: str = Field(pattern=r"^.+:\w+$")
    """`file.py:function` or `module:function`. Its signature and docstring describe it to the model."""


class InterpreterTool(Section):
    """The Python interpreter as an item of `env.tools`. It may be written as `python` alone."""

    type: Literal["python"] = "python"
    """The model calls it as `python`."""
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    """`none` runs the model's code with your rights, your files and your network."""
    memory_mb: int = Field(1024, ge=64)
    """MiB of address space for each of its processes, and of space for its files."""
    max_processes: Count = 16
    """Processes and threads in one episode's sandbox."""


class McpTool(Section):
    """An MCP server as an item of `env.tools`."""

    type: Literal["mcp"] = "mcp"
    """May be left out."""
    command: list[str] | None = Field(None, min_length=1)
    """A program and its arguments, for a server that speaks over stdio. `python` is rlray's own Python."""
    url: str | None = None
    """The address of a server that speaks Streamable HTTP."""
    variables: dict[str, str] = {}
    """Environment variables for `command`. A secret is taken from one of rlray's: `{API_KEY: "${MY_KEY}"}`."""
    headers: dict[str, str] = {}
    """Sent to `url`. Each value takes its secret from an environment variable: `Bearer ${TOKEN}`."""
    only: list[str] | None = Field(None, min_length=1)
    """The tools to offer, by name. By default all."""
    shared: bool = False
    """Whether a generator's episodes share one process or connection, and so any state that it keeps."""
    max_sessions: Count = 16
    """Episodes per generator that use the server at once, unless it is shared. Others wait before they start."""
    connect_timeout: Seconds = 60
    """Seconds for the server to start or come back, and to list its tools."""

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("an MCP server needs either a command or a url")
        if self.variables if self.url else self.headers:
            raise ValueError("variables go with a command, and headers with a url")
        if self.url is not None:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("url should start with http:// or https://")
            if "@" in parts.netloc or parts.query:
                raise ValueError("url may hold no credentials or query, since it is logged. Use headers")
        if not all(map(VARIABLE.search, self.headers.values())):
            raise ValueError('each of headers should name a variable, as in {Authorization: "Bearer ${TOKEN}"}')
        return self

    @property
    def secrets(self) -> list[str]:
        """The environment variables that it names."""
        return [name for text in (self.variables | self.headers).values() for name in VARIABLE.findall(text)]


ToolConfig = FunctionTool | InterpreterTool | McpTool
_KINDS: dict[str, type[ToolConfig]] = {"function": FunctionTool, "python": InterpreterTool, "mcp": McpTool}


def _tool(item: Any) -> ToolConfig:
    if isinstance(item, ToolConfig):
        return item
    if isinstance(item, str) and (item == "python" or ":" in item):
        item = {"type": item} if item == "python" else {"function": item}
    keys = item if isinstance(item, dict) else {}
    implied = "function" if "function" in keys else "mcp" if keys.keys() & {"command", "url"} else None
    if (kind := _KINDS.get(str(keys.get("type", implied)))) is None:
        raise ValueError("write python, file.py:function, or a mapping with a command, a url or `type: python`")
    if unknown := [key for key in keys if key not in kind.model_fields]:
        raise ValueError(f"it has the keys {', '.join(kind.model_fields)}; {unknown[0]} is none of them")
    return kind.model_validate(item)


class ToolSettings(Section):
    tools: list[ToolConfig] = []
    """[Tools](environments.md#tools): `python`, `file.py:function`, or an MCP server's `{command}` or `{url}`."""
    max_tool_turns: Count = 8
    """Replies with tool calls in one episode. One more ends it as truncated."""
    tool_timeout: Seconds = 30
    """Seconds that one tool call may take."""
    tool_max_chars: int = Field(4000, ge=100)
    """Characters of a tool's result that the model sees. A longer one loses its middle."""
    tool_workers: Count = 4
    """Processes per generator for tools that are Python functions."""

    @model_validator(mode="before")
    @classmethod
    def _parse_tools(cls, data: Any) -> Any:
        """Here an error quotes no value, which could be a secret, and is not repeated for each kind of tool."""
        if not isinstance(data, dict) or "tools" not in data:
            return data
        given, tools = data["tools"], []
        for index, item in enumerate(given if isinstance(given, list | tuple) else [] if given is None else [given]):
            try:
                tools.append(_tool(item))
            except ValidationError as error:
                first = error.errors()[0]
                key = ".".join(map(str, ["tools", index, *first["loc"]]))
                raise ValueError(f"{key}: {first['msg'].removeprefix('Value error, ')}") from None
            except ValueError as error:
                raise ValueError(f"tools.{index}: {error}") from None
        return data | {"tools": tools}

    @property
    def secrets(self) -> list[str]:
        """The environment variables that the section names."""
        return [name for tool in self.tools if isinstance(tool, McpTool) for name in tool.secrets]
