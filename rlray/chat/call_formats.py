"""How each family of models writes a tool call, as fields of Transformers' response templates."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlray.chat.python_calls import read_calls, write_calls
from rlray.data.history import ToolCall


@dataclass(frozen=True)
class CallFormat:
    """One syntax for tool calls."""

    start: str
    """A pattern for the first sign of a call. Text that has it and cannot be parsed is a malformed call."""
    end: str
    """A pattern for the end of a call."""
    field: dict[str, Any]
    """The field of a response template with which Transformers' `parse_response` reads from `start` to `end`."""
    read_text: Callable[[str], list[dict[str, Any]]] | None = None
    """Reads the calls from the field's text, if Transformers has no parser for that."""
    argument_start: str | None = None
    """Where arguments stand between tags, a pattern for the start of one."""

    @property
    def is_json(self) -> bool:
        return self.field.get("content") == "json" and not self.field.get("content_args", {}).get("string_delims")


def _json_field(opening: str, closing: str, **dialect: Any) -> dict[str, Any]:
    """Returns the field for a call whose name is in its opening, and whose arguments are JSON."""
    call = {"function": {"name": "{name}", "arguments": "{content}"}}
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "content": "json",
        "content_args": dialect,
        "transform": call,
    }


def _tagged_field(opening: str, closing: str, argument: str) -> dict[str, Any]:
    """Returns the field for a call whose arguments are each text between tags. The tool's schema gives their types.

    A closing tag ends a value only before the next argument or the end of the call. Elsewhere it is part of the value.
    """
    return _json_field(opening, closing) | {"content": "xml-inline", "content_args": {"tag_pattern": argument}}


def _python_format(opening: str, closing: str) -> CallFormat:
    field = {"open": opening, "close": closing, "content": "text"}
    return CallFormat(re.escape(opening), re.escape(closing), field, read_calls)


_DSML = "\uff5cDSML\uff5c ?"
_RECIPIENT = r"to=(?:functions\.)?"

HERMES = CallFormat("<tool_call>", "</tool_call>", {"open": "<tool_call>", "close": "</tool_call>", "content": "json"})
QWEN_XML = CallFormat(
    "<tool_call>",
    "</tool_call>",
    _tagged_field(
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>(?=\s*(?:<parameter=.*</parameter>\s*)?</function>)",
        r"</function>\s*</tool_call>",
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
    ),
    argument_start="<parameter=",
)
GLM = CallFormat(
    "<tool_call>",
    "</tool_call>",
    _tagged_field(
        r"<tool_call>\s*(?P<name>[\w.-]+)\s*(?=(?:<arg_key>.*</arg_value>\s*)?</tool_call>)",
        "</tool_call>",
        r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))",
    ),
    argument_start="<arg_key>",
)
LLAMA = CallFormat(
    r'<\|python_tag\|>|\A\s*\{(?=\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters")',
    r"\Z",
    {
        "open_pattern": r"\A(?:<\|python_tag\|>|(?=\s*\{))",
        "content": "json",
        "transform": {"name": "{content.name}", "arguments": "{content.parameters}"},
    },
)
# gpt-oss. Its template writes the recipient before the channel, and the model samples it after the channel.
HARMONY = CallFormat(
    rf"(?:<\|channel\|>\w+ ?{_RECIPIENT}| ?{_RECIPIENT}(?=[\w.-]+ ?<\|channel\|>))",
    r"(?:<\|call\|>|\Z)",
    _json_field(rf"{_RECIPIENT}(?P<name>[\w.-]+).*?<\|message\|>", r"<\|call\|>"),
)
GEMMA = CallFormat(
    r"<\|tool_call>",
    r"<tool_call\|>",
    _json_field(
        r"<\|tool_call>call:(?P<name>[\w.-]+)", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']]
    ),
)
# Mistral's tokenizers up to version 7 have one JSON list. Version 11 has an id after each name, and later ones do not.
MISTRAL_LIST = CallFormat(r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\]|\Z)", {"open": "[TOOL_CALLS]", "content": "json"})
MISTRAL = CallFormat(
    MISTRAL_LIST.start,
    MISTRAL_LIST.end,
    {
        "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[\w.-]+)(?:\[CALL_ID\]|(?=\[ARGS\]))(?P<id>[^[]*)\[ARGS\]",
        "content": "json",
        "transform": {"id": "{id}", "function": {"name": "{name}", "arguments": "{content}"}},
    },
)
OLMO = _python_format("<function_calls>", "</function_calls>")
LFM_START = "<|tool_call_start|>"
LFM_END = "<|tool_call_end|>"
LFM = _python_format(LFM_START, LFM_END)
DEEPSEEK_V4 = CallFormat(
    rf"(?:<{_DSML}\w*calls>\s*)?<{_DSML}invoke",
    rf"</{_DSML}invoke>(?:\s*</{_DSML}\w*calls>)?",
    _tagged_field(
        rf'<{_DSML}invoke name="(?P<name>[^"]+)">(?=\s*(?:<{_DSML}parameter.*</{_DSML}parameter>\s*)?</{_DSML}invoke>)',
        rf"</{_DSML}invoke>",
        rf'<{_DSML}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{_DSML}parameter>(?=\s*(?:<{_DSML}param|\Z))',
    ),
    argument_start=f"<{_DSML}parameter",
)
FORMATS = (HERMES, QWEN_XML, GLM, LLAMA, HARMONY, GEMMA, MISTRAL, MISTRAL_LIST, DEEPSEEK_V4, OLMO, LFM)


def lfm_call_text(calls: Sequence[ToolCall]) -> str:
    """Returns calls as an LFM2 model writes them. The first templates of that family do not write calls themselves."""
    return LFM_START + write_calls(calls) + LFM_END


def declared_formats(response_template: dict[str, Any] | None) -> list[CallFormat]:
    """Returns the call format that a tokenizer's own response template declares: a list of one, or an empty list."""
    if not response_template:
        return []
    field = response_template.get("fields", {}).get("tool_calls", {})
    start = _delimiter_pattern(field, "open")
    if not start:
        return []
    end = _delimiter_pattern(field, "close") or r"\Z"
    return [CallFormat(start, end, field)]


def _delimiter_pattern(field: dict[str, Any], key: str) -> str:
    """Returns a field's "open" or "close" as a pattern. The field may give a pattern, one literal or several."""
    pattern = field.get(f"{key}_pattern")
    if pattern:
        return str(pattern)
    literals = field.get(key, [])
    if isinstance(literals, str):
        literals = [literals]
    return "|".join(re.escape(literal) for literal in literals)
