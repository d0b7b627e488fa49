"""Makes untrusted text safe to show and to store: escapes control characters, and hides secrets."""

import os
import re
from collections.abc import Iterable

from rlray.errors import UserError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Hiding a shorter value, such as a display's number, would garble results.
SHORTEST_SECRET = 8


def printable(text: str) -> str:
    """Escapes control characters, so that text from a model, a server or a file cannot control the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def check_secret(key: str, name: str, in_header: bool) -> None:
    """Raises a UserError if the environment variable `name` is unset, or unfit for the HTTP header that it goes in.

    `key` is the setting that names the variable.
    """
    value = os.environ.get(name, "").strip()
    if not value:
        raise UserError(f"{key}: the environment variable {name} is not set")
    if in_header and not (value.isascii() and value.isprintable()):  # The HTTP libraries' own errors would quote it.
        raise UserError(f"{key}: the environment variable {name} holds characters that no header may")


def without_secrets(text: str, names: Iterable[str]) -> str:
    """Replaces the value of each of these environment variables with `${NAME}`."""
    for name in names:
        value = os.environ.get(name, "").strip()
        if len(value) >= SHORTEST_SECRET:
            text = text.replace(value, f"${{{name}}}")
    return text
