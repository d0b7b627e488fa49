"""The user's own advantage or objective, which runs inside the learner."""

import traceback
from collections.abc import Callable
from typing import Any

from rlray.errors import UserError
from rlray.user_code import find_callable


def users_function(key: str, spec: str) -> Callable[[Any], Any]:
    """Imports it now. Whatever it raises later ends the run, since a restart would only raise it again."""
    function = find_callable(key, spec)

    def call(argument: Any) -> Any:
        try:
            return function(argument)
        except Exception as error:  # noqa: BLE001 - The user's function may raise anything.
            assert error.__traceback__
            trace = traceback.format_exception(type(error), error, error.__traceback__.tb_next)
            raise UserError(f"{key}: {spec} failed:\n{''.join(trace).rstrip()}") from None

    return call
