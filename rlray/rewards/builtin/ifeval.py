"""Checks a reply against the instructions of an IFEval task (Zhou et al. 2023)."""

import inspect
import json
import statistics
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

from pydantic import ValidationError, validate_call

from rlray.config import Section
from rlray.errors import UserError
from rlray.rewards.builtin.instructions import KINDS
from rlray.rewards.builtin.reading import Completion, after_thinking, reply_text

Check = Callable[[str], bool]


class IfEval(Section):
    part: Literal["prompt_strict", "prompt_loose", "instruction_strict", "instruction_loose"] = "prompt_strict"
    """The part that is the reward."""

    def __call__(
        self, completions: list[Completion], instruction_id_list: list[Any], kwargs: list[Any]
    ) -> list[dict[str, float]]:
        return list(map(self._score, map(reply_text, completions), map(_checks, instruction_id_list, kwargs)))

    def _score(self, reply: str, checks: list[Check]) -> dict[str, float]:
        text = after_thinking(reply)
        variants = [variant for variant in _loosened(text) if variant.strip()]
        strict = [bool(text.strip()) and check(text) for check in checks]
        loose = [any(map(check, variants)) for check in checks]
        parts = {
            "prompt_strict": all(strict),
            "prompt_loose": all(loose),
            "instruction_strict": statistics.fmean(strict),
            "instruction_loose": statistics.fmean(loose),
        }
        return {"reward": parts[self.part], **parts}


def _loosened(text: str) -> list[str]:
    """With and without its first line, its last line and its asterisks."""
    lines = text.split("\n")
    trimmed = [text, *("\n".join(kept).strip() for kept in (lines[1:], lines[:-1], lines[1:-1]))]
    return list(dict.fromkeys([*trimmed, *(variant.replace("*", "") for variant in trimmed)]))


def _checks(kinds: Any, arguments: Any) -> list[Check]:
    kinds, arguments = _listed(kinds, "instruction_id_list"), _listed(arguments, "kwargs")
    if len(kinds) != len(arguments):
        raise UserError(f"the task has {len(kinds)} instructions, and kwargs for {len(arguments)}")
    return list(map(_check, kinds, arguments))


def _listed(value: Any, column: str) -> list[Any]:
    try:
        items = json.loads(value) if isinstance(value, str) else value  # As in a CSV file.
    except ValueError:
        items = None
    if not isinstance(items, list) or not items:
        raise UserError(f"the column {column!r} should be a list with an item per instruction, not {value!r:.80}")
    return items


def _check(kind: Any, arguments: Any) -> Check:
    if not isinstance(kind, str) or kind not in KINDS:
        raise UserError(f"IFEval has no instruction {kind!r:.80}")
    if not isinstance(arguments, dict | None):
        raise UserError(f"the kwargs of {kind} should be an object, not {arguments!r:.80}")
    # Columnar copies give each instruction the keys of all the others, as nulls.
    wanted = list(inspect.signature(KINDS[kind]).parameters)[1:]
    given = {name: value for name, value in (arguments or {}).items() if name in wanted and value is not None}
    check = partial(_validated(kind), **given)
    try:
        check("")
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"the kwargs of {kind}, {first['loc'][0]}: {first['msg']}") from None
    return check


@cache
def _validated(kind: str) -> Callable[..., bool]:
    """Checks the arguments against their annotations, and reads 3.0 as 3."""
    return validate_call(KINDS[kind])
