"""Between a server's JSON and a model's text: observations as messages, replies as actions."""

import json
import math
import re
from typing import Any

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,100})(?:\.\d+)?|(?<![\w.])-?\.\d+")


class ActionError(Exception):
    """A reply that is no action. The message is for the model."""


def render_observation(fields: dict[str, Any]) -> str:
    """A lone text as it is; otherwise a line per field. Empty and bookkeeping fields are left out."""
    shown = {
        name: value
        for name, value in fields.items()
        if name not in ("metadata", "reward", "done") and value not in (None, "", [], {})
    }
    lines = {name: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for name, v in shown.items()}
    if [type(value) for value in shown.values()] == [str]:
        return str(*lines.values())
    return "\n".join(f"{name}: {text}" for name, text in lines.items()) or "(no observation)"


class ActionFormat:
    """A lone text, number or choice is read from plain text; anything richer from a JSON object."""

    def __init__(self, schema: dict[str, Any]) -> None:
        properties = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        self._schema = {key: schema[key] for key in ("required", "$defs") if key in schema} | {"properties": properties}
        self._name = next(iter(properties), "")
        field = self._resolve(properties[self._name]) if len(properties) == 1 else {}
        self._choices: list[Any] = field.get("enum", [True, False] if field.get("type") == "boolean" else [])
        self._kind = "choice" if self._choices else field.get("type")

    def _resolve(self, field: dict[str, Any]) -> dict[str, Any]:
        options = [option for option in field.get("anyOf", []) if option.get("type") != "null"]
        if len(options) == 1:
            return self._resolve(options[0])
        if "$ref" in field:
            return dict(self._schema.get("$defs", {}).get(field["$ref"].rpartition("/")[2], {}))
        return field

    @property
    def instruction(self) -> str:
        """How to act, for the first prompt. Free text needs none."""
        match self._kind:
            case "string":
                return ""
            case "integer":
                return "Reply with a whole number."
            case "number":
                return "Reply with a number."
            case "choice":
                return f"Reply with one of: {', '.join(map(_spelling, self._choices))}."
        return f"Reply with one JSON object that fits this schema: {json.dumps(self._schema, ensure_ascii=False)}"

    def parse(self, reply: str) -> dict[str, Any]:
        # Thinking is never an action, whether the template or the model opened the block, closed or not.
        text = reply.rpartition("</think>")[2].partition("<think>")[0].strip()
        match self._kind:
            case "string":
                return {self._name: text}
            case "integer" | "number":
                value = _last_number(text, whole=self._kind == "integer")
            case "choice":
                value = self._last_choice(text)
            case _:
                value = _last_object(text)
                if value is not None:
                    return value
        if value is None:
            raise ActionError(f"That is not a valid action. {self.instruction}")
        return {self._name: value}

    def _last_choice(self, text: str) -> Any:
        found = [
            (match.end(), -match.start(), match[0] == _spelling(choice), index)
            for index, choice in enumerate(self._choices)
            for match in re.finditer(rf"(?<!\w){re.escape(_spelling(choice))}(?!\w)", text, re.IGNORECASE)
        ]
        return self._choices[max(found)[-1]] if found else None


def _spelling(choice: Any) -> str:
    return choice if isinstance(choice, str) else json.dumps(choice)


def _last_number(text: str, whole: bool) -> Any:
    if not (numbers := _NUMBER.findall(text)):
        return None
    digits = numbers[-1].replace(",", "")
    if "." not in digits:
        return int(digits) if len(digits) <= 100 else None
    number = float(digits)
    if whole:
        return int(number) if number.is_integer() else None
    return number if math.isfinite(number) else None


def _last_object(text: str) -> Any:
    decoder, found, start = json.JSONDecoder(), None, text.find("{")
    while start >= 0:
        try:
            found, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
        start = text.find("{", end)
    return found
