"""Extracts the text of replies and of reference answers, for the built-in rewards."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from rlray.errors import UserError
from rlray.rewards.function import missing_column

Completion = str | list[dict[str, Any]]

# Matches `\boxed{`, an escaped brace (which opens and closes nothing) or a plain brace.
_BRACE = re.compile(r"(?P<box>\\boxed\s*\{)|\\[{}]|[{}]")


def reply_text(completion: Completion) -> str:
    """Returns the text of the model's last reply."""
    if isinstance(completion, str):
        return completion
    for message in reversed(completion):
        if message["role"] == "assistant":
            return message["content"] or ""
    return ""


def after_thinking(text: str) -> str:
    """Returns the text after the last think block. A block that is never closed hides the rest of the text.

    The opening tag may be missing, because the chat template may have written it.
    """
    _, closing_tag, rest = text.rpartition("</think>")
    if closing_tag:
        rest = rest.lstrip()
    return rest.partition("<think>")[0]


def in_answer_tag(text: str) -> str | None:
    """Returns the contents of the last complete `<answer>` tag."""
    before_closing_tag = text.rpartition("</answer>")[0]
    _, opening_tag, contents = before_closing_tag.rpartition("<answer>")
    return contents if opening_tag else None


def in_box(text: str) -> str | None:
    r"""Returns the contents of the last complete `\boxed{}`."""
    # For each open brace: where its contents start if it opens a box, and otherwise None.
    open_braces: list[int | None] = []
    contents = None
    for brace in _BRACE.finditer(text):
        if brace["box"]:
            open_braces.append(brace.end())
        elif brace[0] == "{":
            open_braces.append(None)
        elif brace[0] == "}" and open_braces:
            start = open_braces.pop()
            if start is not None:
                contents = text[start : brace.start()]
    return contents


def references(columns: Mapping[str, Any], name: str) -> list[str]:
    """Returns the reference answers in the column `name`, as text."""
    if name not in columns:
        raise missing_column(name, columns)
    return [_reference_text(value, name) for value in columns[name]]


def _reference_text(value: Any, column: str) -> str:
    if isinstance(value, str | int) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float) and not math.isnan(value):
        return f"{Decimal(str(value)):f}"  # str() alone would write a small or large float with an exponent.
    raise UserError(f"the column {column!r} should hold text or a number, not {value!r:.80}")
