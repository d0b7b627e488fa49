"""The keys of `env` that give the model tools."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationError, model_validator

from rlray.config.section import (
    Count,
    OnResume,
    PathKind,
    Seconds,
    Section,
    as_list,
    refuse_secret_in_headers,
    refuse_unknown_keys,
    variables_in,
)


class FunctionTool(Section):
    """A Python function as an item of `env.tools`. It may be written as `file.py:function` alone."""

    type: Literal["function"] = "function"
    """May be left out."""
    function: Annotated[str, PathKind.CODE] = Field(pattern=r"^.+:\w+$")
    """`file.py:function` or `module:function`. Its signature and docstring describe it to the model."""


class InterpreterTool(Section):
    """The Python interpreter as an item of `env.tools`. It may be written as `python` alone."""

    type: Literal["python"] = "python"
    """The model calls it as `python`."""
    sandbox: Annotated[Literal["bubblewrap", "none"], OnResume.MAY_CHANGE] = "bubblewrap"
    """`none` runs the model's code with your rights, your files and your network."""
    memory_mb: int = Field(1024, ge=64)
    """MiB of address space for each of its processes, and of space for its files."""
    max_processes: Count = 16
    """Processes and threads in one episode's sandbox."""


class McpTool(Section):
    """An MCP server as an item of `env.tools`."""

    type: Literal["mcp"] = "mcp"
    """May be left out."""
    command: Annotated[list[str] | None, PathKind.COMMAND] = Field(None, min_length=1)
    """A program and its arguments, for a server that speaks over stdio. `python` is rlray's own Python."""
    url: Annotated[str | None, OnResume.MAY_CHANGE] = None
    """The address of a server that speaks Streamable HTTP."""
    variables: Annotated[dict[str, str], OnResume.MAY_CHANGE] = {}
    """Environment variables for `command`. A secret is taken from one of rlray's: `{API_KEY: "${MY_KEY}"}`."""
    headers: Annotated[dict[str, str], OnResume.MAY_CHANGE] = {}
    """Sent to `url`. Each value takes its secret from an environment variable: `Bearer ${TOKEN}`."""
    only: list[str] | None = Field(None, min_length=1)
    """The tools to offer, by name. By default all."""
    shared: bool = False
    """Whether a generator's episodes share one process or connection, and so any state that it keeps."""
    max_sessions: Annotated[Count, OnResume.MAY_CHANGE] = 16
    """Episodes per generator that use the server at once, unless it is shared. Others wait before they start."""
    connect_timeout: Annotated[Seconds, OnResume.MAY_CHANGE] = 60
    """Seconds for the server to start or come back, and to list its tools."""

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("an MCP server needs either a command or a url")
        misplaced = self.variables if self.url else self.headers
        if misplaced:
            raise ValueError("variables go with a command, and headers with a url")
        if self.url is not None:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("url should start with http:// or https://")
            if "@" in parts.netloc or parts.query:
                raise ValueError("url may hold no credentials or query, since it is logged. Use headers")
        refuse_secret_in_headers(self.headers)
        return self

    @property
    def secrets(self) -> list[str]:
        """The environment variables that the server's settings name."""
        return variables_in((self.variables | self.headers).values())


ToolConfig = FunctionTool | InterpreterTool | McpTool
_TOOL_TYPES: dict[str, type[ToolConfig]] = {"function": FunctionTool, "python": InterpreterTool, "mcp": McpTool}


def _parse_tool(item: Any) -> ToolConfig:
    """Parses an item of `env.tools` in any of its forms."""
    if isinstance(item, ToolConfig):
        return item
    if item == "python":
        item = {"type": "python"}
    elif isinstance(item, str) and ":" in item:
        item = {"function": item}
    section = _tool_section(item) if isinstance(item, dict) else None
    if section is None:
        raise ValueError("write python, file.py:function, or a mapping with a command, a url or `type: python`")
    refuse_unknown_keys(section, item, "it")
    return section.model_validate(item)


def _tool_section(item: dict[str, Any]) -> type[ToolConfig] | None:
    """The class of a tool: the one that its `type` states, or the one that its keys imply."""
    if "type" in item:
        return _TOOL_TYPES.get(str(item["type"]))
    if "function" in item:
        return FunctionTool
    if "command" in item or "url" in item:
        return McpTool
    return None


class ToolSettings(Section):
    """The tools of an environment, and their limits."""

    tools: Annotated[list[ToolConfig], PathKind.CODE] = []
    """[Tools](environments.md#tools): `python`, `file.py:function`, or an MCP server's `{command}` or `{url}`."""
    max_tool_turns: Annotated[Count, OnResume.RECORDED] = 8
    """Replies with tool calls in one episode. A further one ends the episode as truncated."""
    tool_timeout: Annotated[Seconds, OnResume.MAY_CHANGE] = 30
    """Seconds that one tool call may take."""
    tool_max_chars: int = Field(4000, ge=100)
    """Characters of a tool's result that the model sees. A longer one loses its middle."""
    tool_workers: Annotated[Count, OnResume.MAY_CHANGE] = 4
    """Processes per generator for tools that are Python functions."""

    @model_validator(mode="before")
    @classmethod
    def _parse_tools(cls, data: Any) -> Any:
        """Parses `tools` itself. Pydantic's errors would quote values, which may be secrets, once per type of tool."""
        if not isinstance(data, dict) or "tools" not in data:
            return data
        tools = []
        for index, item in enumerate(as_list(data["tools"])):
            try:
                tools.append(_parse_tool(item))
            except ValidationError as error:
                first = error.errors()[0]
                key = ".".join(str(part) for part in ["tools", index, *first["loc"]])
                raise ValueError(f"{key}: {first['msg'].removeprefix('Value error, ')}") from None
            except ValueError as error:
                raise ValueError(f"tools.{index}: {error}") from None
        return data | {"tools": tools}

    @property
    def secrets(self) -> list[str]:
        """The environment variables that the section names."""
        names = []
        for tool in self.tools:
            if isinstance(tool, McpTool):
                names += tool.secrets
        return names
