"""Tool calls in Python's syntax, `name(key=value, ...)`, as OLMo 3 and LFM2 write them.

Transformers has no parser for these. Python's own reads only the values: a tool may be named `get-time`, and a
parameter `from`.
"""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from rlray.data.history import ToolCall

_CALL_START = re.compile(r"[\s,]*(?P<name>[\w.-]+)\(")
_CALL_END = re.compile(r"[\s,]*\)")
_KEY = re.compile(r"[\s,]*(?P<key>[\w.$-]+)\s*=")
_STRING = "|".join(rf"{quote}(?:[^\\]|\\.)*?{quote}" for quote in ('"""', "'''", '"', "'"))
_TOKEN = re.compile(rf"{_STRING}|\w+|\S", re.DOTALL)
_JSON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}


def read_calls(text: str) -> list[dict[str, Any]]:
    """Returns the calls in a list or in a sequence of lines. Raises ValueError if the text holds anything else."""
    text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1].rstrip().removesuffix(",")
    calls = []
    position = 0
    while position < len(text):
        start = _CALL_START.match(text, position)
        if not start:
            raise ValueError("it should have the form name(parameter=value)")
        arguments, position = _read_arguments(text, start.end())
        calls.append({"name": start["name"], "arguments": arguments})
    return calls


def write_calls(calls: Sequence[ToolCall]) -> str:
    """Returns the calls as a Python list. Arguments that are given as JSON text stay that text."""
    texts = []
    for call in calls:
        arguments = call.arguments
        if isinstance(arguments, dict):
            arguments = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
        texts.append(f"{call.name}({arguments})")
    return f"[{', '.join(texts)}]"


def _read_arguments(text: str, position: int) -> tuple[dict[str, Any], int]:
    """Returns the arguments that start at `position`, and the position after their closing bracket."""
    arguments: dict[str, Any] = {}
    while True:
        end = _CALL_END.match(text, position)
        if end:
            return arguments, end.end()
        key = _KEY.match(text, position)
        if not key or key["key"] in arguments:
            raise ValueError("each argument should be given once, as parameter=value")
        position = _end_of_value(text, key.end())
        arguments[key["key"]] = _read_value(text[key.end() : position].strip())


def _end_of_value(text: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if depth == 0 and token[0] in (",", ")"):
            return token.start()
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth -= 1
    raise ValueError("a bracket is not closed")


def _read_value(source: str) -> Any:
    """Reads a value in JSON, in Python's syntax or in a mix of both. It is never run."""
    try:
        return json.loads(source, strict=False)
    except json.JSONDecodeError:
        python_source = _TOKEN.sub(_as_python, source)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps it.
            value = ast.literal_eval(python_source)
        return json.loads(json.dumps(value))  # This refuses what JSON cannot hold, such as a set.
    except (ValueError, SyntaxError, TypeError, MemoryError):  # Python's parser has the last for deep nesting.
        raise ValueError(f"{source!r:.80} is no number, text, list or object") from None


def _as_python(token: re.Match[str]) -> str:
    # Some templates write a line break within quotes as it is.
    text = token[0].replace("\\\n", "\\\\\n").replace("\n", "\\n").replace("\r", "\\r")
    return _JSON_CONSTANTS.get(text, text)
