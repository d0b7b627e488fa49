"""Keeps the values of secrets out of all that leaves a process: the terminal, files, trackers and the model's context.

A process names its secrets once, with `keep_secret`. Whatever writes text then passes it through `redact`.
"""

import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlray.errors import UserError

# Hiding a shorter value, such as a display's number, would garble results.
SHORTEST_SECRET = 8
# The settings whose values are hidden even where the user has written them out, and no variable names them.
_MAPPINGS_OF_SECRETS = ("headers", "variables", "server_variables")
_SECRET_OPTION = re.compile(r"(?:^|_)(?:key|apikey|token|secret|password|authorization|credentials?)$", re.IGNORECASE)
HIDDEN = "(hidden)"

_names: set[str] = {"WANDB_API_KEY", "HF_TOKEN", "RAY_AUTH_TOKEN"}


def keep_secret(names: Iterable[str]) -> None:
    """From now on, `redact` hides the values of these environment variables."""
    global _names
    _names = _names | set(names)  # Another thread may be going through the old set.


def check_secret(key: str, name: str, in_header: bool) -> None:
    """Keeps a variable secret. Raises a UserError if it is unset, or unfit for the HTTP header that it goes in.

    `key` is the setting that names the variable.
    """
    keep_secret([name])
    value = os.environ.get(name, "").strip()
    if not value:
        raise UserError(f"{key}: the environment variable {name} is not set")
    if in_header and not (value.isascii() and value.isprintable()):  # The HTTP libraries' own errors would quote it.
        raise UserError(f"{key}: the environment variable {name} holds characters that no header may")


def redact(text: str) -> str:
    """Replaces each secret with `${NAME}`, also where it is escaped for JSON, Python or a URL."""
    values = {name: os.environ.get(name, "").strip() for name in _names}
    # The longest goes first, since one secret may hold another.
    for name in sorted(values, key=lambda name: (-len(values[name]), name)):
        if len(values[name]) >= SHORTEST_SECRET:
            text = _any_spelling(values[name]).sub(f"${{{name}}}", text)
    return text


def redact_within(value: Any) -> Any:
    """Returns a copy of a JSON value with all of its strings redacted."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list):
        return [redact_within(item) for item in value]
    if isinstance(value, dict):
        return {redact_within(key): redact_within(item) for key, item in value.items()}
    return value


def redact_file(path: Path) -> None:
    """Rewrites a log file that another program wrote, if it holds a secret."""
    with path.open(errors="replace", newline="") as file:
        if all(redact(line) == line for line in file):
            return
        file.seek(0)
        clean = path.with_name(f".{path.name}.redacted")
        with clean.open("w", newline="") as target:
            target.writelines(map(redact, file))
    clean.replace(path)


def public_settings(value: Any, in_options: bool = False) -> Any:
    """Returns a config's plain data, or a part of it, in the form in which others may see it."""
    if isinstance(value, list):
        return [public_settings(item, in_options) for item in value]
    if not isinstance(value, dict):
        return redact_within(value)
    public: dict[str, Any] = {}
    for key, item in value.items():
        if key in _MAPPINGS_OF_SECRETS and isinstance(item, dict):
            public[key] = dict.fromkeys(item, HIDDEN)
        elif in_options and isinstance(item, str) and _SECRET_OPTION.search(key.replace("-", "_")):
            public[key] = HIDDEN
        else:
            public[key] = public_settings(item, in_options or key == "options")
    return public


@functools.cache
def _any_spelling(secret: str) -> re.Pattern[str]:
    return re.compile("".join(map(_spellings, secret)))


def _spellings(character: str) -> str:
    """A pattern for one character. JSON inside JSON doubles the backslashes of an escape."""
    if character.isascii() and character.isalnum():
        return rf"(?:{character}|\\{{1,8}}u(?i:{ord(character):04x}))"
    units = character.encode("utf-16-be", errors="surrogatepass").hex(" ", 2).split()
    in_json = "".join(rf"\\{{1,8}}u{unit}" for unit in units)
    in_url = "".join(f"%{byte:02x}" for byte in character.encode(errors="surrogatepass"))
    others = {" ": r"|\+", "\n": r"|\\{1,8}n", "\t": r"|\\{1,8}t", "&": "|&amp;"}.get(character, "")
    return rf"(?i:{in_json}|{in_url}{others}|\\{{0,7}}{re.escape(character)})"
