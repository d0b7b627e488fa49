"""Makes text from elsewhere safe to show."""

import os
import re
from collections.abc import Iterable

from rlray.errors import UserError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Hiding a shorter value, such as a display's number, would garble results.
SHORTEST_SECRET = 8


def printable(text: str) -> str:
    """Spells out control characters, so that text from a model, a server or a file cannot steer the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def check_secret(key: str, name: str, in_header: bool) -> None:
    """`key` is the setting that names this environment variable."""
    if not (value := os.environ.get(name, "").strip()):
        raise UserError(f"{key}: the environment variable {name} is not set")
    if in_header and not (value.isascii() and value.isprintable()):  # The HTTP libraries' own errors would quote it.
        raise UserError(f"{key}: the environment variable {name} holds characters that no header may")


def without_secrets(text: str, names: Iterable[str]) -> str:
    """Puts `${NAME}` in place of each of these environment variables' values."""
    for name in names:
        if len(value := os.environ.get(name, "").strip()) >= SHORTEST_SECRET:
            text = text.replace(value, f"${{{name}}}")
    return text
