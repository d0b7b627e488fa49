"""Tells whether a server's error on a step is the model's bad action or the server's own failure.

The protocol does not say. Its code shows only which kind of exception was raised, anywhere between reading the action
and writing the observation. A bad action is told to the model and scored. A failure never becomes a reward.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from rlray.envs.openenv.client import ServerError

# The server cannot write a validator's own exception as JSON. It says so, and ends the session.
# A validator of the observation looks the same as one of the action.
_UNWRITABLE = re.compile(r"Unable to serialize unknown type: <class '[\w.]*(?:Error|Exception)'>")
_REFUSAL = re.compile(
    r"\b(?:invalid|illegal|unknown|unsupported|out of (?:range|bounds)|must be|not allowed|not in|is required"
    r"|mismatch|doesn't match)\b",
    re.IGNORECASE,
)
_BAD_INDEX = re.compile(r"index out of range|is out of bounds for (?:axis|dimension)")


def ended_by_a_validator(error: ServerError) -> bool:
    return error.code == "SESSION_ERROR" and _UNWRITABLE.search(str(error.data.get("message"))) is not None


def rejection(error: ServerError, action: dict[str, Any], fields: set[str], pattern: str | None) -> str | None:
    """Returns why the action was refused, for the model to read, or None if the server failed.

    `fields` are those of the action's schema, and `pattern` is `env.action_errors`.
    """
    message = str(error.data.get("message"))
    if ended_by_a_validator(error):
        return "The environment does not allow that value."
    if error.code == "VALIDATION_ERROR":
        details = error.data.get("errors") or []
        if not all(_is_about_the_action(detail, action, fields) for detail in details):
            return None
        return "; ".join(f"{_location(detail)}: {detail.get('msg')}" for detail in details) or message
    if error.code == "EXECUTION_ERROR" and pattern and (re.search(pattern, message) or _refuses(message, action)):
        return message
    return None


def _location(detail: dict[str, Any]) -> str:
    return ".".join(map(str, detail.get("loc", ())))


def _is_about_the_action(detail: dict[str, Any], action: dict[str, Any], fields: set[str]) -> bool:
    """A validation error names a field and its input. An observation's has others than the action."""
    location = detail.get("loc", [])[:2]  # The first may be the tag of a union.
    if location and not any(name in action or name in fields for name in location):
        return False
    if "input" not in detail:
        return True
    given = detail["input"]
    if isinstance(given, str):  # A validator may have tidied it.
        return any(given.strip().lower() in part.lower() for part in _parts(action) if isinstance(part, str))
    return given in _parts(action)


def _refuses(message: str, action: dict[str, Any]) -> bool:
    """Whether an exception's message refuses something that the action has: a field, or a value used as an index."""
    values = [part for part in _parts(action) if isinstance(part, str | int | float) and part != ""]
    if message in map(repr, values):  # A KeyError.
        return True
    if _BAD_INDEX.search(message):
        return any(type(value) is int for value in values)
    if not _REFUSAL.search(message):
        return False
    names = ["action", *action, *(value if isinstance(value, str) else json.dumps(value) for value in values)]
    return any(re.search(rf"(?<![a-z\d]){re.escape(name)}(?![a-z\d])", message, re.IGNORECASE) for name in names)


def _parts(value: Any) -> Iterator[Any]:
    """Yields a value, and all values inside it."""
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts(item)
