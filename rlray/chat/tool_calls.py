"""Parses tool calls from a reply's text, and describes tools in the prompt where a template has no support for them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json
from transformers.utils.chat_parsing import parse_response

from rlray.chat.call_formats import CallFormat
from rlray.chat.reasoning import NEVER_MATCHES, ThinkingFormat
from rlray.data.history import Message, ToolCall, system, user

INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write
<tool_call>
{{"name": "NAME", "arguments": {{"PARAMETER": "VALUE"}}}}
</tool_call>
and end your message. The result comes back between <tool_response> tags. A message without a call is your answer."""
_JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"'


@dataclass(frozen=True)
class ParsedReply:
    text: str
    """The reply without its calls."""
    calls: tuple[ToolCall, ...] = ()
    problem: str | None = None
    """Why a call cannot be parsed. If this is set, there are no calls and `text` is the complete reply."""


class CallParser:
    """Finds and parses the tool calls in a reply, for one call format and one thinking format."""

    def __init__(self, call_format: CallFormat, thinking_format: ThinkingFormat) -> None:
        self._call_format = call_format
        opening = re.escape(thinking_format.open)
        closing = re.escape(thinking_format.close)
        think_block = rf"{opening}.*?(?:{closing}|\Z)"
        # A closing tag without an opening one makes everything before it thinking. That does not hold for gpt-oss,
        # which ends every message with its closing tag.
        stray_closing = NEVER_MATCHES if thinking_format.answer_prefix else closing
        piece = rf"(?:{_JSON_STRING}|\\.|.)" if call_format.is_json else "."  # Nothing in a string ends the call.
        call = rf"(?:{call_format.start}){piece}*?(?:(?P<closed>{call_format.end})|\Z)"
        self._pattern = re.compile(rf"{think_block}|(?P<stray>{stray_closing})|(?P<call>{call})", re.DOTALL)
        calls_field = call_format.field | {"repeats": True}
        self._response_template = {"start_anchor": "unused", "fields": {"calls": calls_field}}

    def parse(self, text: str, tools: Sequence[dict[str, Any]]) -> ParsedReply:
        """Parses a reply that was decoded with its special tokens. A call inside thinking does not count."""
        blocks = self._find_call_blocks(text)
        if any(block["closed"] is None for block in blocks):
            return ParsedReply(text, problem="the call is not closed")

        calls: list[ToolCall] = []
        try:
            for block in blocks:
                calls += self._parse_block(block[0], tools)
        except (ValueError, RecursionError) as error:
            if isinstance(error.__cause__, json.JSONDecodeError):
                return ParsedReply(text, problem=f"its JSON is invalid: {error.__cause__}")
            return ParsedReply(text, problem=str(error)[:200])
        return ParsedReply(_text_outside(text, blocks), tuple(calls))

    def _find_call_blocks(self, text: str) -> list[re.Match[str]]:
        blocks: list[re.Match[str]] = []
        for match in self._pattern.finditer(text):
            if match["stray"]:
                blocks.clear()
            elif match["call"]:
                blocks.append(match)
        return blocks

    def _parse_block(self, block: str, tools: Sequence[dict[str, Any]]) -> list[ToolCall]:
        """Returns the calls in one block of text. Raises ValueError or RecursionError if it is malformed."""
        # Arguments between tags get their types from the tools' schemas. JSON has its own types.
        schemas = list(tools) if self._call_format.field.get("content") == "xml-inline" else None
        if self._call_format.is_json:  # Transformers' parser would take a tag in a string for the end of the call.
            block = re.sub(_JSON_STRING, _with_escaped_brackets, block)
        parsed = parse_response(block, self._response_template, prefix="", tools=schemas).get("calls")
        if parsed and self._call_format.read_text:
            parsed = [self._call_format.read_text(text) for text in parsed]
        if not parsed or parsed == [[]]:
            raise ValueError("it does not follow the format for calls")
        # This stricter parser refuses what would break later steps: NaN, half a surrogate pair, endless nesting.
        parsed = from_json(json.dumps(parsed), allow_inf_nan=False)

        call_dicts = []
        for item in parsed:
            if isinstance(item, list):
                call_dicts.extend(item)
            else:
                call_dicts.append(item)
        calls = [ToolCall.from_dict(call_dict) for call_dict in call_dicts]
        if not all(isinstance(call.arguments, dict) for call in calls):
            raise ValueError("its arguments should be a JSON object")
        argument_start = self._call_format.argument_start
        if argument_start and len(re.findall(argument_start, block)) != sum(len(call.arguments) for call in calls):
            raise ValueError("an argument is not closed, or is given twice")
        return calls


def _with_escaped_brackets(string: re.Match[str]) -> str:
    escapes = {"<": "\\u003c", "[": "\\u005b"}
    return re.sub(r"\\.|[<\[]", lambda match: escapes.get(match[0], match[0]), string[0])


def _text_outside(text: str, blocks: list[re.Match[str]]) -> str:
    pieces = []
    position = 0
    for block in blocks:
        pieces.append(text[position : block.start()])
        position = block.end()
    pieces.append(text[position:])
    return "".join(pieces)


def as_plain_messages(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Rewrites a conversation for a template without tool support.

    The tools are described in the system message, calls become text, and their results become user messages.
    """
    plain: list[Message] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            text = f"<tool_response>\n{message.content}\n</tool_response>"
            if index > 0 and messages[index - 1].role == "tool":  # Consecutive results share one message.
                text = f"{plain.pop().content}\n{text}"
            plain.append(user(text))
        elif message.tool_calls:
            parts = [message.content] if message.content else []
            for call in message.tool_calls:
                call_json = _to_json({"name": call.name, "arguments": call.arguments})
                parts.append(f"<tool_call>\n{call_json}\n</tool_call>")
            plain.append(replace(message, content="\n".join(parts), tool_calls=()))
        else:
            plain.append(message)
    if not tools:
        return plain

    instructions = INSTRUCTIONS.format(tools="\n".join(_to_json(tool["function"]) for tool in tools))
    if plain and plain[0].role == "system":
        plain[0] = replace(plain[0], content=f"{plain[0].content}\n\n{instructions}")
    else:
        plain.insert(0, system(instructions))
    return plain


def with_tool_names(messages: Sequence[Message]) -> list[Message]:
    """Adds the tool's name to each tool result.

    A result that answers no call becomes a user message, because templates would refuse it or drop it.
    """
    named: list[Message] = []
    latest_calls: tuple[ToolCall, ...] = ()
    for message in messages:
        if message.role != "tool":
            latest_calls = message.tool_calls
            named.append(message)
        elif latest_calls:
            answered = [call for call in latest_calls if call.id == message.extra.get("tool_call_id")]
            call = answered[0] if answered else latest_calls[0]
            named.append(replace(message, extra={"name": call.name} | message.extra))
        else:
            named.append(user(message.content))
    return named


def complete_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool's schema with the keys that are optional for OpenAI, but that templates take for granted."""
    function = dict(tool.get("function", tool))
    function["description"] = function.get("description") or ""
    function["parameters"] = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    return {"type": "function", "function": function}


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
