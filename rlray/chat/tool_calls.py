"""Tool calls in a reply's text, and tools in the prompt of a model whose template has no place for them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json
from transformers.utils.chat_parsing import parse_response

from rlray.chat.call_formats import CallFormat
from rlray.chat.reasoning import Notation
from rlray.data.history import Message, ToolCall, system, user

INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write
<tool_call>
{{"name": "NAME", "arguments": {{"PARAMETER": "VALUE"}}}}
</tool_call>
and end your message. The result comes back between <tool_response> tags. A message without a call is your answer."""


@dataclass(frozen=True)
class Reading:
    rest: str
    """The text without its calls."""
    calls: tuple[ToolCall, ...] = ()
    problem: str | None = None
    """Why a call cannot be read. Then there are no calls, and the text is whole."""


class CallReader:
    def __init__(self, format: CallFormat, notation: Notation) -> None:
        self.format = format
        opening, closing = re.escape(notation.open), re.escape(notation.close)
        # A closing tag without an opening one makes all before it thinking. gpt-oss ends any message with its own.
        stray = "(?!)" if notation.answer else closing
        call = rf"(?P<call>(?:{format.start}).*?(?:(?P<closed>{format.end})|\Z))"
        self._parts = re.compile(rf"{opening}.*?(?:{closing}|\Z)|(?P<stray>{stray})|{call}", re.DOTALL)
        self._template = {"start_anchor": "unused", "fields": {"calls": format.field | {"repeats": True}}}

    def read(self, text: str, tools: Sequence[dict[str, Any]]) -> Reading:
        """`text` has its special tokens. What looks like a call inside thinking is none."""
        blocks: list[re.Match[str]] = []
        for found in self._parts.finditer(text):
            if found["stray"]:
                blocks.clear()
            elif found["call"]:
                blocks.append(found)
        if any(block["closed"] is None for block in blocks):
            return Reading(text, problem="the call is not closed")
        try:
            calls = tuple(call for block in blocks for call in self._parse(block[0], tools))
        except (ValueError, RecursionError) as error:
            cause = error.__cause__
            broken = isinstance(cause, json.JSONDecodeError)
            return Reading(text, problem=f"its JSON is invalid: {cause}" if broken else str(error)[:200])
        edges = [0, *(edge for block in blocks for edge in block.span()), len(text)]
        return Reading("".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)), calls)

    def _parse(self, block: str, tools: Sequence[dict[str, Any]]) -> list[ToolCall]:
        typed = list(tools) if self.format.field.get("content") == "xml-inline" else None  # JSON has its own types.
        found = parse_response(block, self._template, prefix="", tools=typed).get("calls")
        if not found:
            raise ValueError("it does not follow the format for calls")
        # This stricter parser refuses what would break later steps: NaN, half a surrogate pair, endless nesting.
        found = from_json(json.dumps(found), allow_inf_nan=False)
        items = [item for each in found for item in (each if isinstance(each, list) else [each])]
        calls = [replace(ToolCall.from_dict(item), id=None) for item in items]
        if not all(isinstance(call.arguments, dict) for call in calls):
            raise ValueError("its arguments should be a JSON object")
        return calls


def as_plain_messages(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """The conversation with tools in the system message, calls in the text, and results as the user's."""
    plain: list[Message] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            text = f"<tool_response>\n{message.content}\n</tool_response>"
            follows_one = index and messages[index - 1].role == "tool"
            plain.append(user(f"{plain.pop().content}\n{text}" if follows_one else text))
        elif message.tool_calls:
            calls = (_json({"name": call.name, "arguments": call.arguments}) for call in message.tool_calls)
            parts = [message.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            plain.append(replace(message, content="\n".join(filter(None, parts)), tool_calls=()))
        else:
            plain.append(message)
    if not tools:
        return plain
    offer = INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    if plain and plain[0].role == "system":
        return [replace(plain[0], content=f"{plain[0].content}\n\n{offer}"), *plain[1:]]
    return [system(offer), *plain]


def with_callers(messages: Sequence[Message]) -> list[Message]:
    """Gives each result its tool's name. One that answers no call, which templates refuse or drop, is the user's."""
    result: list[Message] = []
    calls: tuple[ToolCall, ...] = ()
    for message in messages:
        if message.role != "tool":
            calls = message.tool_calls
            result.append(message)
        elif calls:
            name = next((call.name for call in calls if call.id == message.extra.get("tool_call_id")), calls[0].name)
            result.append(replace(message, extra={"name": name} | message.extra))
        else:
            result.append(user(message.content))
    return result


def complete_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """With the keys that are optional for OpenAI, but that templates take for granted."""
    function = dict(tool.get("function", tool))
    function["description"] = function.get("description") or ""
    function["parameters"] = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    return {"type": "function", "function": function}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
