"""Extracts the text of replies and of reference answers, for the built-in rewards."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from rlray.errors import UserError
from rlray.rewards.function import missing_column

Completion = str | list[dict[str, Any]]
_SPREADSHEET_ERROR = re.compile(r"#[^\W\d][\w/]*[!?]|#N/A|Err:\d{3}")


def reply_text(completion: Completion) -> str:
    """Returns the text of the model's last reply."""
    if isinstance(completion, str):
        return completion
    for message in reversed(completion):
        if message["role"] == "assistant":
            return message["content"] or ""
    return ""


def in_answer_tag(text: str) -> str | None:
    """Returns the contents of the last complete `<answer>` tag."""
    before_closing_tag = text.rpartition("</answer>")[0]
    _, opening_tag, contents = before_closing_tag.rpartition("<answer>")
    return contents if opening_tag else None


def references(columns: Mapping[str, Any], name: str) -> list[str]:
    """Returns the reference answers in the column `name`, as text."""
    if name not in columns:
        raise missing_column(name, columns)
    return [_reference_text(value, name) for value in columns[name]]


def reference_of(row: Mapping[str, Any], name: str) -> str:
    """Returns one row's reference answer, as text."""
    return _reference_text(row.get(name), name)


def _reference_text(value: Any, column: str) -> str:
    if isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value.strip()):
        raise UserError(f"the column {column!r} holds a spreadsheet's error: {value!r}")
    if isinstance(value, str | int) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float) and math.isfinite(value):
        return f"{Decimal(str(value)):f}"  # str() alone would write a small or large float with an exponent.
    raise UserError(f"the column {column!r} should hold text or a number, not {value!r:.80}")
