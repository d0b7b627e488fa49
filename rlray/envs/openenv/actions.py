"""From a server's action schema: how the model is told to act, and how its reply is read."""

import json
import math
import re
from typing import Any

from rlray.envs.macro import nonblank_lines

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,100})(?:\.\d+)?|(?<![\w.])-?\.\d+")
_BULLET = re.compile(r"^(?:[-*]|\d+[.)])\s+")
# The letters of "a whale" and "I'd", which are no choices.
_PROSE_LETTER = re.compile(r"\ba (?=[a-z]{2})|\b\w+['\u2019]\w+")
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}
_PLAIN = ("string", "integer", "number", "choice")


class ActionError(Exception):
    """A reply that is no action. The message is for the model."""


class ActionFormat:
    """A lone text, number or choice is read from plain text; anything richer from a JSON object."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._definitions: dict[str, Any] = schema.get("$defs", {})
        if "$ref" in schema:  # The action is defined in terms of itself.
            schema = self._resolve(schema)
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        # A constant with a default, such as a type tag, leaves the model nothing to decide.
        self._fields = {name: field for name, field in fields.items() if not {"const", "default"} <= field.keys()}
        self._required: list[str] = schema.get("required", [])
        self._lone = len(self._fields) == 1
        needed = list(self._fields) if self._lone else self._required
        self._name = needed[0] if len(needed) == 1 and needed[0] in self._fields else ""
        """The field that makes an action by itself, if there is one."""
        self._field = self._resolve(self._fields.get(self._name, {}))
        self._choices = _choices(self._field)
        self._kind = "choice" if self._choices else self._field.get("type")

    def _resolve(self, field: dict[str, Any]) -> dict[str, Any]:
        rest = {key: value for key, value in field.items() if key not in ("anyOf", "allOf", "$ref")}
        options = [option for option in field.get("anyOf", field.get("allOf", [])) if option.get("type") != "null"]
        if len(options) == 1:
            return self._resolve(options[0]) | rest
        if "$ref" in field:
            return dict(self._definitions.get(field["$ref"].rpartition("/")[2], {})) | rest
        return field

    @property
    def instruction(self) -> str:
        """How to act, for the first prompt. Free text needs none, unless the schema describes it."""
        if not (self._lone and self._kind in _PLAIN):
            schema = {"properties": self._fields, "required": self._required, "$defs": self._definitions}
            shown = json.dumps(_untitled({key: part for key, part in schema.items() if part}), ensure_ascii=False)
            return f"Reply with a JSON object that fits this schema: {shown}"
        bounds = " and ".join(f"{words} {self._field[key]:g}" for key, words in _BOUNDS.items() if key in self._field)
        what = {
            "string": f"your {self._name} only",
            "integer": ", ".join(filter(None, ["a whole number", bounds])),
            "number": ", ".join(filter(None, ["a number", bounds])),
            "choice": f"one of: {', '.join(map(_spelling, self._choices))}",
        }[str(self._kind)]
        if description := " ".join(self._field.get("description", "").split()).rstrip("."):
            return f"Reply with {what} ({description})."
        return "" if self._kind == "string" else f"Reply with {what}."

    def parse(self, text: str) -> dict[str, Any]:
        found = _objects(text)[-1:]
        if found and not (self._lone and self._kind in _PLAIN):
            return found[0]
        if found and list(found[0]) == [self._name] and (self._kind != "string" or _is_only_json(text)):
            return found[0]
        # Where the other fields are optional, a bare value will do. Broken JSON is none.
        if self._kind in _PLAIN and (self._lone or (self._kind != "string" and "{" not in text)):
            values = [text] if self._kind == "string" else self._values(text)
            if values and values[-1] is not None:
                return {self._name: values[-1]}
        raise ActionError(f"That is not a valid action. {self.instruction}")

    def split(self, text: str) -> list[str]:
        """The text of each action in a reply that may hold several. Prose before the first is left out."""
        found = _objects(text)
        if self._kind == "string" and self._lone:
            return nonblank_lines(text)
        if found or self._kind not in _PLAIN:
            return [json.dumps(each) for each in found] or [text]
        pieces: list[str] = []
        for line in nonblank_lines(text):
            if line.endswith(":") and not pieces:
                continue
            commas = "," if self._kind != "choice" or not any("," in _spelling(c) for c in self._choices) else ""
            for piece in re.split(f"[;{commas}]", _BULLET.sub("", line)):
                if values := self._values(piece):
                    pieces += [piece if value is None else _spelling(value) for value in values]
                elif pieces and re.search(r"\w", piece):
                    pieces.append(piece)
        return pieces or [text]

    def _values(self, text: str) -> list[Any]:
        """The choices or numbers that `text` names, in order. None for a number of the wrong kind."""
        if self._kind != "choice":
            return [_number(digits, whole=self._kind == "integer") for digits in _NUMBER.findall(text)]
        exact = {_spelling(choice): choice for choice in self._choices}
        known = {spelling.casefold(): choice for spelling, choice in exact.items()} | exact
        pattern = "|".join(map(re.escape, sorted(exact, key=len, reverse=True)))
        find = re.compile(rf"(?<!\w)(?:{pattern})(?!\w)", re.IGNORECASE).findall
        lettered = all(len(spelling) == 1 for spelling in exact)
        named = (lettered and find(_PROSE_LETTER.sub("", text))) or find(text)
        return [known.get(name, known.get(name.casefold())) for name in named]

    def example(self, index: int) -> dict[str, Any]:
        """An action that may well be valid. It varies with `index`."""
        names = list(self._fields) if self._lone else self._required
        return {name: self._example(self._fields.get(name, {}), index, depth=4) for name in names}

    def _example(self, field: dict[str, Any], index: int, depth: int) -> Any:
        field = self._resolve(field)
        if choices := _choices(field):
            return choices[index % len(choices)]
        if not depth:
            return None
        if options := field.get("anyOf") or field.get("oneOf"):
            return self._example(options[0], index, depth - 1)
        match field.get("type"):
            case "integer" | "number":
                low, high = field.get("minimum", 0), field.get("maximum")
                return int(
                    low + index if high is None else low + (high - low) * (index * 0.38 + 0.5) % (high - low + 1)
                )
            case "array":
                return [self._example(field.get("items", {}), index, depth - 1)] * field.get("minItems", 1)
            case "object":
                inner = field.get("properties", {})
                return {key: self._example(inner.get(key, {}), index, depth - 1) for key in field.get("required", ())}
        return ("[5]", "[crane]", "50", "[13]", "e", "3")[index % 6]  # Word and number games often want brackets.


def _choices(field: dict[str, Any]) -> list[Any]:
    if "const" in field:
        return [field["const"]]
    return list(field.get("enum", [True, False] if field.get("type") == "boolean" else []))


def _spelling(choice: Any) -> str:
    return choice if isinstance(choice, str) else json.dumps(choice)


def _untitled(schema: Any) -> Any:
    """Titles repeat the names, and would cost tokens in every prompt."""
    if isinstance(schema, dict):
        return {key: _untitled(part) for key, part in schema.items() if key != "title" or not isinstance(part, str)}
    return list(map(_untitled, schema)) if isinstance(schema, list) else schema


def _number(digits: str, whole: bool) -> int | float | None:
    digits = digits.replace(",", "")
    if "." not in digits:
        return int(digits) if len(digits) <= 100 else None
    number = float(digits)
    if whole:
        return int(number) if number.is_integer() else None
    return number if math.isfinite(number) else None


def _is_only_json(text: str) -> bool:
    return bool(re.fullmatch(r"(```(json)?\s*)?\{.*\}(\s*```)?", text, re.DOTALL))


def _objects(text: str) -> list[dict[str, Any]]:
    """The outermost JSON objects in `text`."""
    decoder, found, start = json.JSONDecoder(parse_constant=str), [], text.find("{")
    while start >= 0:
        try:
            value, end = decoder.raw_decode(text, start)
            found.append(value)
        except (ValueError, RecursionError):
            end = start + 1
        start = text.find("{", end)
    return found
