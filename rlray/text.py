"""Makes text from elsewhere safe to show."""

import os
import re
from collections.abc import Iterable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Hiding a shorter value, such as a display's number, would garble results.
SHORTEST_SECRET = 8


def printable(text: str) -> str:
    """Spells out control characters, so that text from a model, a server or a file cannot steer the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def without_secrets(text: str, names: Iterable[str]) -> str:
    """Puts `${NAME}` in place of each of these environment variables' values."""
    for name in names:
        if len(value := os.environ.get(name, "").strip()) >= SHORTEST_SECRET:
            text = text.replace(value, f"${{{name}}}")
    return text
