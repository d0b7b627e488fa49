"""Derives from a server's action schema how the model is told to act, and how its reply is parsed."""

import json
import math
import re
from typing import Any

from rlray.envs.macro import nonblank_lines

# A number, with or without thousands separators, or a fraction such as ".5".
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,100})(?:\.\d+)?|(?<![\w.])-?\.\d+")
_BULLET = re.compile(r"^(?:[-*]|\d+[.)])\s+")
# The letters of "a whale" and "I'd", which are no choices.
_PROSE_LETTER = re.compile(r"\ba (?=[a-z]{2})|\b\w+['\u2019]\w+")
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}
# The kinds of field that can be read from plain text.
_PLAIN_KINDS = ("string", "integer", "number", "choice")
# A field of one of these names is the reply itself, which needs no instruction.
_REPLY_NAMES = ("text", "message", "content", "reply", "response")
_CODE_NAME = re.compile(r"(?:^|_)(?:code|script|program|source|command|cmd|query|sql)$")
# A block of code, which may have been cut off before its closing fence.
_FENCED = re.compile(r"^[^\n`]*?(?P<fence>`{3,})[\w+-]*[ \t]*\n(?P<code>.*?)(?:\n?(?P=fence)[ \t]*$|\Z)", re.S | re.M)
# Made-up text actions. Word and number games often want brackets.
_EXAMPLE_TEXTS = ("[5]", "[crane]", "50", "[13]", "e", "3")


class ActionError(Exception):
    """A reply is not a valid action. The message is written for the model."""


class ActionFormat:
    """How the model writes one server's actions.

    An action whose only field is a text, a number or a choice is read from plain text. Any richer action is read from a
    JSON object. The "main field" is one that makes an action by itself: the only field, or the only required one.
    """

    def __init__(self, schema: dict[str, Any]) -> None:
        self._definitions: dict[str, Any] = schema.get("$defs", {})
        if "$ref" in schema:  # The action is defined in terms of itself.
            schema = self._resolve(schema)
        self._fields: dict[str, Any] = {}
        for name, field in schema.get("properties", {}).items():
            # A constant with a default, such as a type tag, leaves the model nothing to decide.
            is_fixed = "const" in field and "default" in field
            if name != "metadata" and not is_fixed:
                self._fields[name] = field
        self._required: list[str] = schema.get("required", [])

        has_one_field = len(self._fields) == 1
        self._needed = list(self._fields) if has_one_field else self._required
        self._main_name = ""
        if len(self._needed) == 1 and self._needed[0] in self._fields:
            self._main_name = self._needed[0]
        self._main_field = self._resolve(self._fields.get(self._main_name, {}))
        self._choices = _choices(self._main_field)
        self._kind = "choice" if self._choices else self._main_field.get("type")
        """The kind of the main field. It is None without one."""
        self._is_plain = has_one_field and self._kind in _PLAIN_KINDS
        """Whether the model is asked for plain text, and not for JSON."""
        self._docstring: str = schema.get("description", "")
        self._code_name = self._find_code_field()

    def _find_code_field(self) -> str | None:
        """Returns the text field that takes code, if it makes an action by itself."""
        for name, field in self._fields.items():
            is_text = self._resolve(field).get("type") == "string" and not _choices(self._resolve(field))
            if is_text and _CODE_NAME.search(name) and set(self._required) <= {name}:
                return name
        return None

    def _resolve(self, field: dict[str, Any]) -> dict[str, Any]:
        """Returns a field's schema with a `$ref` followed, and with the null of an optional field removed."""
        own_keys = {key: value for key, value in field.items() if key not in ("anyOf", "allOf", "$ref")}
        alternatives = field.get("anyOf", field.get("allOf", []))
        not_null = [option for option in alternatives if option.get("type") != "null"]
        if len(not_null) == 1:
            return self._resolve(not_null[0]) | own_keys
        if "$ref" in field:
            name = field["$ref"].rpartition("/")[2]
            return dict(self._definitions.get(name, {})) | own_keys
        return field

    @property
    def instruction(self) -> str:
        """The sentence in the first prompt that says how to act. It names the field, and says what that means."""
        if not self._is_plain:
            parts = {"properties": self._fields, "required": self._required, "$defs": self._definitions}
            described = {"description": " ".join(self._docstring.split())} | parts
            schema = _without_titles({key: part for key, part in described.items() if part})
            return f"Reply with a JSON object that fits this schema: {json.dumps(schema, ensure_ascii=False)}"
        meaning = self._meaning()
        if meaning:
            return f"Reply with {self._expected_value()} ({meaning})."
        if self._kind == "string" and self._main_name in _REPLY_NAMES:
            return ""
        return f"Reply with {self._expected_value()}."

    def _meaning(self) -> str:
        """The main field's description. Many servers have it only in their action's docstring, under `Attributes`."""
        entry = re.search(
            rf"^([ \t]*){re.escape(self._main_name)}(?: \(.*\))?:(?P<text>.*(?:\n\1[ \t]+\S.*)*)", self._docstring, re.M
        )
        text = self._main_field.get("description") or (entry["text"] if entry else self._docstring.split("\n\n")[0])
        return " ".join(text.split()).rstrip(".")

    def _expected_value(self) -> str:
        if self._kind == "string":
            return f"your {self._main_name} only"
        if self._kind == "choice":
            return f"your {self._main_name}, one of: " + ", ".join(_spelling(choice) for choice in self._choices)
        noun = f"your {self._main_name}, as " + ("a whole number" if self._kind == "integer" else "a number")
        bounds = [f"{words} {self._main_field[key]:g}" for key, words in _BOUNDS.items() if key in self._main_field]
        if not bounds:
            return noun
        return f"{noun}, {' and '.join(bounds)}"

    def parse(self, text: str) -> dict[str, Any]:
        """Returns the action in `text`: the last, if it has several. Raises an ActionError if it has none."""
        blocks = self._code_blocks(text)
        if blocks:
            return {str(self._code_name): blocks[-1]["code"]}
        objects = self._action_objects(text)
        if objects and self._accepts_object(objects[-1], text):
            return objects[-1]
        if self._accepts_bare_value(text):
            values = [text] if self._kind == "string" else self._values(text)
            if values and values[-1] is not None:
                return {self._main_name: values[-1]}
        raise ActionError(f"That is not a valid action. {self.instruction}")

    def _code_blocks(self, text: str) -> list[re.Match[str]]:
        """Returns the fenced blocks that are meant for the code field. One that holds the action as JSON is not."""
        blocks = list(_FENCED.finditer(text)) if self._code_name else []
        return [
            block for block in blocks if not (_is_only_json(block["code"].strip()) and self._has_action(block["code"]))
        ]

    def _has_action(self, text: str) -> bool:
        return any(self._fields.keys() & found.keys() for found in _json_objects(text))

    def _action_objects(self, text: str) -> list[dict[str, Any]]:
        """Returns the JSON objects that may be actions. Amid other text, as the `{}` of code, one needs a field."""
        objects = _json_objects(text)
        if not self._fields or _is_only_json(text.strip()):
            return objects
        return [found for found in objects if self._fields.keys() & found.keys()]

    def _accepts_object(self, found: dict[str, Any], text: str) -> bool:
        """A plain action may be written as JSON too. Free text that merely contains JSON stays text."""
        if not self._is_plain:
            return True
        if list(found) != [self._main_name]:
            return False
        return self._kind != "string" or _is_only_json(text)

    def _accepts_bare_value(self, text: str) -> bool:
        """Where the other fields are optional, a bare number or choice will do. Broken JSON does not count as one."""
        if self._is_plain:
            return True
        return self._kind in _PLAIN_KINDS and self._kind != "string" and "{" not in text

    def split(self, text: str) -> list[str]:
        """Returns the text of each action in a reply that may hold several. Prose before the first is left out."""
        blocks = self._code_blocks(text)
        if blocks:
            return [block[0] for block in blocks]
        if self._is_plain and self._kind == "string":
            return nonblank_lines(text)
        objects = self._action_objects(text)
        if objects:
            return [json.dumps(found) for found in objects]
        if self._kind not in _PLAIN_KINDS:
            return [text]
        return self._split_values(text) or [text]

    def _split_values(self, text: str) -> list[str]:
        """Splits a list of numbers or choices. An unreadable item is kept, so that the actions stop there."""
        choices_have_commas = any("," in _spelling(choice) for choice in self._choices)
        separator = ";" if choices_have_commas else "[;,]"
        pieces: list[str] = []
        for line in nonblank_lines(text):
            if line.endswith(":") and not pieces:
                continue
            for item in re.split(separator, _BULLET.sub("", line)):
                values = self._values(item)
                if values:
                    pieces += [item if value is None else _spelling(value) for value in values]
                elif pieces and re.search(r"\w", item):
                    pieces.append(item)
        return pieces

    def _values(self, text: str) -> list[Any]:
        """Returns the choices or numbers that `text` names, in order. A number of the wrong kind gives None."""
        if self._kind == "choice":
            return self._named_choices(text)
        return [_parse_number(digits, integer=self._kind == "integer") for digits in _NUMBER.findall(text)]

    def _named_choices(self, text: str) -> list[Any]:
        by_spelling = {_spelling(choice): choice for choice in self._choices}
        longest_first = sorted(by_spelling, key=len, reverse=True)
        alternatives = "|".join(re.escape(spelling) for spelling in longest_first)
        pattern = re.compile(rf"(?<!\w)(?:{alternatives})(?!\w)", re.IGNORECASE)
        names = []
        if all(len(spelling) == 1 for spelling in by_spelling):
            names = pattern.findall(_PROSE_LETTER.sub("", text))
        if not names:
            names = pattern.findall(text)
        # Case is ignored, but an exact spelling wins.
        known = {spelling.casefold(): choice for spelling, choice in by_spelling.items()} | by_spelling
        return [known.get(name, known.get(name.casefold())) for name in names]

    def example(self, index: int) -> dict[str, Any]:
        """Makes up an action that is probably valid. It varies with `index`."""
        return {name: self._example_value(self._fields.get(name, {}), index, depth=4) for name in self._needed}

    def _example_value(self, field: dict[str, Any], index: int, depth: int) -> Any:
        field = self._resolve(field)
        choices = _choices(field)
        if choices:
            return choices[index % len(choices)]
        if depth == 0:
            return None
        alternatives = field.get("anyOf") or field.get("oneOf")
        if alternatives:
            return self._example_value(alternatives[0], index, depth - 1)
        match field.get("type"):
            case "integer" | "number":
                return _example_number(field, index)
            case "array":
                item = self._example_value(field.get("items", {}), index, depth - 1)
                return [item] * field.get("minItems", 1)
            case "object":
                properties = field.get("properties", {})
                required = field.get("required", ())
                return {name: self._example_value(properties.get(name, {}), index, depth - 1) for name in required}
        return _EXAMPLE_TEXTS[index % len(_EXAMPLE_TEXTS)]


def _example_number(field: dict[str, Any], index: int) -> int:
    low = field.get("minimum", 0)
    high = field.get("maximum")
    if high is None:
        return int(low + index)
    # Start in the middle of the range, and go on in strides that spread over all of it.
    offset = (high - low) * (index * 0.38 + 0.5)
    return int(low + offset % (high - low + 1))


def _choices(field: dict[str, Any]) -> list[Any]:
    """Returns the values that a field allows, or an empty list if it does not enumerate them."""
    if "const" in field:
        return [field["const"]]
    if "enum" in field:
        return list(field["enum"])
    if field.get("type") == "boolean":
        return [True, False]
    return []


def _spelling(choice: Any) -> str:
    return choice if isinstance(choice, str) else json.dumps(choice)


def _without_titles(schema: Any) -> Any:
    """Removes a schema's titles, which repeat the names and would cost tokens in every prompt."""
    if isinstance(schema, list):
        return [_without_titles(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    # A property that is named "title" has a schema as its value, and stays.
    return {key: _without_titles(part) for key, part in schema.items() if key != "title" or not isinstance(part, str)}


def _parse_number(digits: str, integer: bool) -> int | float | None:
    """Returns the number, or None if it is absurdly large, or has a fraction where an `integer` is wanted."""
    digits = digits.replace(",", "")
    if "." not in digits:
        return int(digits) if len(digits) <= 100 else None
    number = float(digits)
    if integer:
        return int(number) if number.is_integer() else None
    return number if math.isfinite(number) else None


def _is_only_json(text: str) -> bool:
    """Tells whether `text` is nothing but objects, with or without a code fence."""
    found = re.fullmatch(r"(?:```(?:json)?\s*)?(\{.*\})(?:\s*```)?", text, re.DOTALL)
    if not found:
        return False
    rest = found[1]
    while rest:
        try:
            _, end = json.JSONDecoder(parse_constant=str).raw_decode(rest)
        except (ValueError, RecursionError):
            return False
        rest = rest[end:].lstrip(", \t\r\n")
    return True


def _json_objects(text: str) -> list[dict[str, Any]]:
    """Returns the outermost JSON objects in `text`."""
    decoder = json.JSONDecoder(parse_constant=str)
    objects = []
    start = text.find("{")
    while start >= 0:
        try:
            value, end = decoder.raw_decode(text, start)
            objects.append(value)
        except (ValueError, RecursionError):
            end = start + 1
        start = text.find("{", end)
    return objects
