"""`${NAME}` in `options`, by which the user's code gets a secret that no file records."""

import os
import re
from typing import Any

from rlray.redaction import check_secret

# Options may also hold templates of the user's own, such as "${question}". So only capitals name a variable.
_VARIABLE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")


def variables_of(options: Any) -> list[str]:
    """The environment variables that options take.

    A value that is nothing but `${NAME}` always takes one. Within longer text it does only if the variable is set.
    """
    if isinstance(options, str):
        is_whole = _VARIABLE.fullmatch(options) is not None
        return [name for name in _VARIABLE.findall(options) if is_whole or name in os.environ]
    if isinstance(options, dict):
        options = list(options.values())
    if isinstance(options, list):
        return [name for item in options for name in variables_of(item)]
    return []


def with_variables(key: str, options: Any) -> Any:
    """Returns options with the variables' values filled in. `key` names the setting in an error."""
    if isinstance(options, dict):
        return {name: with_variables(key, item) for name, item in options.items()}
    if isinstance(options, list):
        return [with_variables(key, item) for item in options]
    if not isinstance(options, str):
        return options
    for name in variables_of(options):
        check_secret(key, name, in_header=False)
    return _VARIABLE.sub(lambda found: os.environ.get(found[1], found[0]).strip(), options)
