"""Renders a server's observations as text for the model, leaving out what the model has already read."""

import json
import re
from typing import Any

from rlray.config import PLACEHOLDER, OpenEnvConfig
from rlray.data.observation import field_at

# Fields that the model does not see by default.
_HIDDEN_NAME = re.compile(r"^(metadata|done)$|(^|_)rewards?(_|$)")
# Lists that record the episode so far, and so only grow.
_TRANSCRIPT_NAME = re.compile("history|transcript|messages|conversation|logs?$")
_INCIDENTAL = re.compile(
    r"(^|_)((episode|session|request|run|trace)_id|uuid|seed|time|timestamp|elapsed|count|at)(_|$)"
)
_EMPTY: tuple[Any, ...] = (None, "", [], {})
# Short text that grows may be a word being spelled, and short text that stays may be a board. From this length on,
# text counts as prose, which is not shown twice.
_PROSE_LENGTH = 200


def without_incidentals(value: Any) -> Any:
    """Removes the fields that differ between two episodes without being part of the problem."""
    if isinstance(value, dict):
        return {name: without_incidentals(inner) for name, inner in value.items() if not _INCIDENTAL.search(name)}
    if isinstance(value, list):
        return [without_incidentals(item) for item in value]
    return value


def render_observation(config: OpenEnvConfig, fields: dict[str, Any], previous: dict[str, Any]) -> str:
    """Returns the text of what the observation `fields` adds to the `previous` one that the model saw."""
    if config.observation_template:
        return _fill_template(config.observation_template, fields, previous)
    visible = _visible_fields(config, fields)
    shown = _new_fields(visible, _visible_fields(config, previous))
    is_all_text = all(isinstance(value, str) or _is_dialogue(value) for value in shown.values())
    if len(visible) == 1 and is_all_text:  # A single text needs no label.
        return "".join(_as_text(value) for value in shown.values())
    lines = []
    for name, value in shown.items():
        text = _as_text(value)
        separator = "\n" if "\n" in text else " "
        lines.append(f"{name}:{separator}{text}")
    return "\n".join(lines)


def _fill_template(template: str, fields: dict[str, Any], previous: dict[str, Any]) -> str:
    def fill(placeholder: re.Match[str]) -> str:
        path = placeholder[1]
        return _as_text(_new_part(path, field_at(fields, path), field_at(previous, path)))

    return PLACEHOLDER.sub(fill, template).strip()


def _visible_fields(config: OpenEnvConfig, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the non-empty fields among `env.observation_fields`, or by default among those that are not hidden."""
    if config.observation_fields is None:
        return dict(_without_hidden(fields))
    chosen = {path: field_at(fields, path) for path in config.observation_fields}
    return {path: value for path, value in chosen.items() if value not in _EMPTY}


def _without_hidden(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = {name: _without_hidden(inner) for name, inner in value.items() if not _HIDDEN_NAME.search(name)}
    return {name: inner for name, inner in kept.items() if inner not in _EMPTY}


def _new_fields(fields: dict[str, Any], previous: dict[str, Any]) -> dict[str, Any]:
    """Returns the new part of each field. Prose is left out if it is unchanged, or if another field has it too."""
    shown: dict[str, Any] = {}
    for name, value in fields.items():
        is_prose = isinstance(value, str) and len(value) >= _PROSE_LENGTH
        if is_prose and value == previous.get(name) and fields != previous:
            continue  # Such as the rules, repeated with every step.
        new_part = _new_part(name, value, previous.get(name))
        if new_part in _EMPTY:
            continue
        text = _as_text(new_part)
        is_duplicate = len(text) >= _PROSE_LENGTH and any(text == _as_text(other) for other in shown.values())
        if not is_duplicate:
            shown[name] = new_part
    return shown


def _new_part(name: str, value: Any, previous: Any) -> Any:
    """If `value` is a transcript that continues `previous`, returns the continuation. Otherwise returns `value`."""
    if isinstance(value, str) and isinstance(previous, str):
        return _new_text(value, previous)
    if not (isinstance(value, list) and isinstance(previous, list)):
        return value
    is_dialogue = _is_dialogue(value) and _is_dialogue(previous)
    has_grown = value[: len(previous)] == previous
    if has_grown and (is_dialogue or _TRANSCRIPT_NAME.search(name)):
        return value[len(previous) :]
    if is_dialogue:  # Its last message may have grown.
        return _new_text(_as_text(value), _as_text(previous))
    return value


def _new_text(text: str, previous: str) -> str:
    """Returns what `text` adds to `previous`, if that starts a new line or sentence. Otherwise returns all of it."""
    previous = previous.rstrip()
    if not previous or not text.startswith(previous):
        return text
    added = text[len(previous) :]
    if not added.strip():
        return text
    if added.lstrip(" \r").startswith("\n"):
        return added
    starts_a_sentence = added[0].isspace() and previous[-1] in ".?!"
    if starts_a_sentence or len(previous) >= _PROSE_LENGTH:
        return added.lstrip()
    return text


def _is_dialogue(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(_is_message(item) for item in value)


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("content"), str):
        return False
    return any(key.startswith(("role", "sender", "speaker")) for key in item)


def _as_text(value: Any) -> str:
    if value in _EMPTY:
        return ""
    if isinstance(value, str):
        return value.strip("\n")
    if _is_dialogue(value):
        return "\n".join(_message_text(message) for message in value)
    is_board = isinstance(value, list) and len(value) > 1 and all(isinstance(row, list) for row in value)
    if is_board:
        return "\n".join(json.dumps(row, ensure_ascii=False) for row in value)
    return json.dumps(value, ensure_ascii=False)


def _message_text(message: dict[str, Any]) -> str:
    content = _as_text(message["content"])
    return f"{message['role']}: {content}" if "role" in message else content
