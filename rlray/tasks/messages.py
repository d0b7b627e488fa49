"""Reads the conversations of datasets, in OpenAI's layout and in ShareGPT's, into the form that templates expect."""

import re
from typing import Any

from pydantic_core import from_json

from rlray.data.history import Message
from rlray.data.roles import ROLES, standard_role

MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
# The start of a list of objects or of one object: as JSON, as JSON in a JSON string, or as Python or NumPy print it.
_OBJECTS_AS_TEXT = re.compile(r"""\s*(?:"|array\()?\[?\s*\{\s*\\?["']""")
_FIRST_KEY_OF_A_MESSAGE = re.compile(r"""\s*(?:"|array\()?\[\s*\{\s*\\?["'](?:role|content)\\?["']\s*:""")
_KEY = re.compile(r"""["'](role|content|from|value)\\?["']\s*:""")


def messages_in_text(text: str, subject: str = "prompt") -> list[Any] | None:
    """Returns the messages that were saved as this JSON text, or None for any other text.

    Raises a ValueError for messages that are no valid JSON, such as those that Python printed.
    """
    if not _OBJECTS_AS_TEXT.match(text):
        return None
    try:
        value = from_json(text)
    except ValueError:
        keys = set(_KEY.findall(text))
        has_message_keys = keys >= {"role", "content"} or keys >= {"from", "value"}
        is_complete = text.rstrip().endswith(("]", "}", ")"))  # Otherwise a question may follow some data.
        if _FIRST_KEY_OF_A_MESSAGE.match(text) or (has_message_keys and is_complete):
            raise ValueError(
                f"the {subject} is a list of messages saved as text that is not JSON. Save it as a list, in JSONL."
            ) from None
        return None
    if isinstance(value, str):
        return messages_in_text(value, subject)
    if isinstance(value, dict):
        value = value.get("messages") or value.get("conversations") or [value]
    return value if is_conversation(value) else None


def is_conversation(value: Any) -> bool:
    """Whether a value is a list that starts with a message."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    keys = value[0].keys()
    return keys >= {"role", "content"} or keys >= {"role", "tool_calls"} or keys >= {"from", "value"}


def read_messages(messages: list[Any]) -> list[dict[str, Any]]:
    """Returns a prompt's messages with standard roles, text contents and decoded tool calls. Raises a ValueError."""
    read = [message if _is_plain(message) else read_message(message) for message in messages]
    last = read[-1]
    if last["role"] == "assistant" and last.get("tool_calls"):
        raise ValueError(
            "the prompt ends with the assistant's tool call, which the model cannot continue. "
            "If it is the reference reply, move it to a column of its own."
        )
    return read


def _is_plain(message: Any) -> bool:
    """Whether a message is only a standard role and a text, as nearly all are."""
    if type(message) is not dict or len(message) != 2:
        return False
    role = message.get("role")
    return type(role) is str and role in ROLES and type(message.get("content")) is str


def read_message(message: Any) -> dict[str, Any]:
    if isinstance(message, dict) and message.get("role") is None and isinstance(message.get("from"), str):
        message = _from_sharegpt(message)
    if isinstance(message, dict) and message.get("function_call") and not message.get("tool_calls"):
        message = message | {"tool_calls": [message["function_call"]], "function_call": None}  # OpenAI's older form.
    if isinstance(message, dict) and message.get("tool_calls") is not None:
        message = message | {"tool_calls": _read_calls(message["tool_calls"]) or None}
    message = as_written(message)
    for key in MEDIA_KEYS:
        if message.get(key):
            raise ValueError(f"a message has {key!r}, and rlray trains on text only")
    return message | {"role": standard_role(message["role"])}


def as_written(message: Any) -> dict[str, Any]:
    """The message without null keys, and with a content of text parts joined. Raises a ValueError if it is invalid."""
    if isinstance(message, dict):
        # Parquet gives each message the keys of all others, as nulls, and chat templates ask which keys it has.
        message = {key: value for key, value in message.items() if value is not None}
        parts = message.get("content")
        if isinstance(parts, list) and all(_is_text_part(part) for part in parts):
            message["content"] = "".join(part["text"] for part in parts)
    Message.from_dict(message)
    return dict(message)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("type") in _TEXT_PARTS


def _from_sharegpt(message: dict[str, Any]) -> dict[str, Any]:
    others = {key: value for key, value in message.items() if key not in ("from", "value", "role", "content")}
    if message["from"] == "function_call":
        return others | {"role": "assistant", "content": "", "tool_calls": message.get("value")}
    return {"role": message["from"], "content": message.get("value")} | others


def _read_calls(calls: Any) -> list[dict[str, Any]]:
    """Tool calls in OpenAI's layout, each with its arguments as an object."""
    calls = decoded(calls, "a message's tool_calls") or []
    read = []
    for call in calls if isinstance(calls, list) else [calls]:
        call = decoded(call, "a tool call")
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"a tool call needs a name, got {call!r:.80}")
        subject = f"the arguments of the call of {function['name']}"
        arguments = decoded(function.get("arguments") or function.get("parameters") or function.get("args"), subject)
        if not isinstance(arguments, dict | None):
            raise ValueError(f"{subject} should be an object, got {arguments!r:.80}")
        standard = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
        read.append({"id": call["id"], **standard} if call.get("id") else standard)
    return read


def decoded(value: Any, subject: str) -> Any:
    """Decodes a list or an object that was saved as JSON text. Blank text is None, and other values stay."""
    while isinstance(value, str):
        if not value.strip():
            return None
        try:
            value = from_json(value)
        except ValueError as error:
            raise ValueError(f"{subject} should be JSON, got {value!r:.80} ({error})") from None
    return value
