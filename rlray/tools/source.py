"""The interface that every source of tools implements, and the schema format in which tools are offered."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

Caller = Callable[[str, dict[str, Any]], Awaitable[str]]
"""Takes a tool's name and arguments. Raises CallError if the call was at fault, and TaskError if the tool was."""

# The keywords of JSON Schema, other than `properties`, whose value is a schema or a list of schemas.
_SUBSCHEMA_KEYS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


class CallError(Exception):
    """A tool call went wrong through its own fault. The model is told, and the episode goes on."""


class Source(Protocol):
    """A provider of tools, such as an MCP server, that a generator keeps for the length of a run."""

    async def start(self) -> list[dict[str, Any]]:
        """Returns the tools' schemas. Raises a UserError if the tools cannot work."""

    def open(self) -> AbstractAsyncContextManager[Caller]:
        """Opens a session for one episode, and yields the function that calls the tools."""

    async def aclose(self) -> None:
        """Ends the processes and connections that outlast an episode."""


def timeout_message(seconds: float) -> str:
    """Returns what the model is told of a call that timed out."""
    return f"the call took more than {seconds:g} s and was stopped"


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool's schema in OpenAI's format.

    Each `$ref` in `parameters` is inlined, since chat templates and tool-call parsers do not follow references.
    """
    inlined = _inline_references(parameters, parameters.get("$defs", {}), enclosing=())
    return {"type": "function", "function": {"name": name, "description": description, "parameters": inlined}}


def _inline_references(schema: Any, definitions: dict[str, Any], enclosing: tuple[str, ...]) -> Any:
    """Returns a copy of a JSON schema without references, and without titles, which only repeat a name.

    `enclosing` names the definitions that are being inlined. A recursive reference to one becomes a plain object.
    """
    if isinstance(schema, list):
        return [_inline_references(item, definitions, enclosing) for item in schema]
    if not isinstance(schema, dict):
        return schema

    target = str(schema.get("$ref")).removeprefix("#/$defs/")
    if target in definitions:
        definition = {"type": "object"} if target in enclosing else definitions[target]
        siblings = {key: value for key, value in schema.items() if key != "$ref"}
        return _inline_references(definition | siblings, definitions, (*enclosing, target))

    inlined = {}
    for key, value in schema.items():
        if key in _SUBSCHEMA_KEYS:
            inlined[key] = _inline_references(value, definitions, enclosing)
        elif key == "properties" and isinstance(value, dict):
            inlined[key] = {name: _inline_references(field, definitions, enclosing) for name, field in value.items()}
        elif key not in ("$defs", "title"):
            inlined[key] = value
    return inlined
