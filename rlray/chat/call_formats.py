"""How each family of models writes a tool call, as fields of Transformers' response templates."""

import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CallFormat:
    start: str
    """A pattern for the first sign of a call. Text that has it and cannot be parsed is a malformed call."""
    end: str
    field: dict[str, Any]
    """What `parse_response` needs to read the text from `start` to `end`."""


def _json(opening: str, closing: str, **dialect: Any) -> dict[str, Any]:
    """The name is in the opening, and the arguments are JSON."""
    call = {"function": {"name": "{name}", "arguments": "{content}"}}
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "content": "json",
        "content_args": dialect,
        "transform": call,
    }


def _tagged(opening: str, closing: str, argument: str) -> dict[str, Any]:
    """Each argument is text between tags, which the tool's schema gives a type."""
    return _json(opening, closing) | {"content": "xml-inline", "content_args": {"tag_pattern": argument}}


_DSML = "\uff5cDSML\uff5c ?"
_RECIPIENT = r"to=(?:functions\.)?"

HERMES = CallFormat("<tool_call>", "</tool_call>", {"open": "<tool_call>", "close": "</tool_call>", "content": "json"})
QWEN_XML = CallFormat(
    "<tool_call>",
    "</tool_call>",
    _tagged(
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>(?=\s*(?:<parameter=.*</parameter>\s*)?</function>)",
        r"</function>\s*</tool_call>",
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
)
GLM = CallFormat(
    "<tool_call>",
    "</tool_call>",
    _tagged(
        r"<tool_call>\s*(?P<name>[\w.-]+)\s*(?=(?:<arg_key>.*</arg_value>\s*)?</tool_call>)",
        "</tool_call>",
        r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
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
# The recipient stands before the channel in the template, and after it in what the model samples.
HARMONY = CallFormat(
    rf"(?:<\|channel\|>\w+ ?{_RECIPIENT}| ?{_RECIPIENT}(?=[\w.-]+ ?<\|channel\|>))",
    r"(?:<\|call\|>|\Z)",
    _json(rf"{_RECIPIENT}(?P<name>[\w.-]+).*?<\|message\|>", r"<\|call\|>"),
)
GEMMA = CallFormat(
    r"<\|tool_call>",
    r"<tool_call\|>",
    _json(
        r"<\|tool_call>call:(?P<name>[\w.-]+)", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>', '<|"|>']]
    ),
)
MISTRAL = CallFormat(
    r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\]|\Z)", _json(r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]", r"\[TOOL_CALLS\]")
)
DEEPSEEK_V4 = CallFormat(
    rf"(?:<{_DSML}\w*calls>\s*)?<{_DSML}invoke",
    rf"</{_DSML}invoke>(?:\s*</{_DSML}\w*calls>)?",
    _tagged(
        rf'<{_DSML}invoke name="(?P<name>[^"]+)">(?=\s*(?:<{_DSML}parameter.*</{_DSML}parameter>\s*)?</{_DSML}invoke>)',
        rf"</{_DSML}invoke>",
        rf'<{_DSML}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{_DSML}parameter>',
    ),
)
FORMATS = (HERMES, QWEN_XML, GLM, LLAMA, HARMONY, GEMMA, MISTRAL, DEEPSEEK_V4)


def declared_formats(response_template: dict[str, Any] | None) -> list[CallFormat]:
    """The format in a tokenizer's own response template, if it has one."""
    field = (response_template or {}).get("fields", {}).get("tool_calls", {})

    def pattern(key: str) -> str:
        literals = [field[key]] if isinstance(field.get(key), str) else field.get(key, [])
        return str(field.get(f"{key}_pattern") or "|".join(map(re.escape, literals)))

    return [CallFormat(pattern("open"), pattern("close") or r"\Z", field)] if pattern("open") else []
