"""A server's observations as the model reads them."""

import json
import re
from typing import Any

from rlray.config import PLACEHOLDER, OpenEnvConfig
from rlray.data.fields import field_at

_HIDDEN = re.compile(r"^(metadata|done)$|(^|_)rewards?(_|$)")
_RECORD = re.compile("history|transcript|messages|conversation|logs?$")
_EMPTY: tuple[Any, ...] = (None, "", [], {})
# Text that grows may be a word being spelled, and text that stays may be a board. From this length it is prose.
_PROSE = 200


def render_observation(config: OpenEnvConfig, fields: dict[str, Any], before: dict[str, Any]) -> str:
    """What `fields` adds to the observation that the model saw `before`."""
    if config.observation_template:

        def fill(name: re.Match[str]) -> str:
            return _text(_new_part(name[1], field_at(fields, name[1]), field_at(before, name[1])))

        return PLACEHOLDER.sub(fill, config.observation_template).strip()
    now, earlier = _chosen(config, fields), _chosen(config, before)
    shown: dict[str, Any] = {}
    for name, value in now.items():
        prose = isinstance(value, str) and len(value) >= _PROSE
        if prose and value == earlier.get(name) and now != earlier:
            continue  # The rules, repeated with every step.
        value = _new_part(name, value, earlier.get(name))
        if value not in _EMPTY and not (len(_text(value)) >= _PROSE and _text(value) in map(_text, shown.values())):
            shown[name] = value
    if len(now) == 1 and all(isinstance(value, str) or _is_dialogue(value) for value in shown.values()):
        return "".join(map(_text, shown.values()))
    texts = {name: _text(value) for name, value in shown.items()}
    return "\n".join(f"{name}:\n{text}" if "\n" in text else f"{name}: {text}" for name, text in texts.items())


def _chosen(config: OpenEnvConfig, fields: dict[str, Any]) -> dict[str, Any]:
    if config.observation_fields is None:
        return dict(_pruned(fields))
    return {path: value for path in config.observation_fields if (value := field_at(fields, path)) not in _EMPTY}


def _pruned(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = {name: _pruned(inner) for name, inner in value.items() if not _HIDDEN.search(name)}
    return {name: inner for name, inner in kept.items() if inner not in _EMPTY}


def _new_part(name: str, value: Any, before: Any) -> Any:
    """Without the start of a transcript that the model has already read."""
    if _is_dialogue(value) and _is_dialogue(before):
        return value[len(before) :] if value[: len(before)] == before else _new_text(_text(value), _text(before))
    if isinstance(value, list) and isinstance(before, list) and _RECORD.search(name):
        return value[len(before) :] if value[: len(before)] == before else value
    return _new_text(value, before) if isinstance(value, str) and isinstance(before, str) else value


def _new_text(text: str, before: str) -> str:
    before = before.rstrip()
    if not before or not text.startswith(before) or not (added := text[len(before) :]).strip():
        return text
    if added.lstrip(" \r").startswith("\n"):
        return added
    ended = len(before) >= _PROSE or (added[0].isspace() and before[-1] in ".?!")
    return added.lstrip() if ended else text


def _is_dialogue(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and isinstance(item.get("content"), str) for item in value)
        and all(any(re.match("role|sender|speaker", key) for key in item) for item in value)
    )


def _text(value: Any) -> str:
    if value in _EMPTY:
        return ""
    if isinstance(value, str):
        return value.strip("\n")
    if _is_dialogue(value):
        return "\n".join((f"{item['role']}: " if "role" in item else "") + _text(item["content"]) for item in value)
    if isinstance(value, list) and len(value) > 1 and all(isinstance(row, list) for row in value):
        return "\n".join(json.dumps(row, ensure_ascii=False) for row in value)  # A board.
    return json.dumps(value, ensure_ascii=False)
