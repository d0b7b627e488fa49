"""What the kinds of tools have in common."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

Caller = Callable[[str, dict[str, Any]], Awaitable[str]]
"""Takes a tool's name and arguments. Raises CallError if the call was at fault, and TaskError if the tool was."""


class CallError(Exception):
    """The call itself went wrong. The model is told, and the episode goes on."""


class Source(Protocol):
    """Some tools, as a generator holds them for a whole run."""

    async def start(self) -> list[dict[str, Any]]:
        """The tools' schemas. Fails with a UserError if they cannot work."""

    def open(self) -> AbstractAsyncContextManager[Caller]:
        """One episode's use of them."""

    async def aclose(self) -> None: ...


def too_slow(seconds: float) -> str:
    return f"the call took more than {seconds:g} s and was stopped"


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """References are written out, since templates and parsers do not follow them."""
    definitions = parameters.get("$defs", {})

    def plain(schema: Any, within: tuple[str, ...]) -> Any:
        if isinstance(schema, list):
            return [plain(item, within) for item in schema]
        if not isinstance(schema, dict):
            return schema
        if (target := str(schema.get("$ref")).removeprefix("#/$defs/")) in definitions:
            rest = {key: value for key, value in schema.items() if key != "$ref"}
            return plain(({"type": "object"} if target in within else definitions[target]) | rest, (*within, target))
        kept = {key: value for key, value in schema.items() if key not in ("$defs", "title")}  # A title repeats a name.
        for key in kept.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}:
            kept[key] = plain(kept[key], within)
        if isinstance(kept.get("properties"), dict):
            kept["properties"] = {key: plain(value, within) for key, value in kept["properties"].items()}
        return kept

    function = {"name": name, "description": description, "parameters": plain(parameters, ())}
    return {"type": "function", "function": function}
