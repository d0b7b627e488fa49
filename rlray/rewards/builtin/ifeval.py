"""The reward `ifeval`: checks a reply against the instructions of an IFEval task (Zhou et al. 2023).

A logged `instruction` part is a mean over tasks, whereas the paper weights each task by its number of instructions.
Unlike in the paper's checker, keywords are never regular expressions, and a missing argument is an error and is not
drawn at random.
"""

import inspect
import json
import statistics
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, Literal

from pydantic import ValidationError, validate_call

from rlray.config import Section
from rlray.data.thinking import after_thinking
from rlray.errors import UserError
from rlray.rewards.builtin.instructions import KINDS
from rlray.rewards.builtin.reading import Completion, reply_text

Check = Callable[[str], bool]
"""Takes a reply, and returns whether it follows one instruction."""


class IfEval(Section):
    part: Literal["prompt_strict", "prompt_loose", "instruction_strict", "instruction_loose"] = "prompt_strict"
    """The part that is the reward."""

    def __call__(
        self, completions: list[Completion], instruction_id_list: list[Any], kwargs: list[Any]
    ) -> list[dict[str, float]]:
        scores = []
        for completion, kinds, arguments in zip(completions, instruction_id_list, kwargs, strict=False):
            checks = _task_checks(kinds, arguments)
            scores.append(self._score(reply_text(completion), checks))
        return scores

    def check_row(self, row: Mapping[str, Any]) -> None:
        _task_checks(row.get("instruction_id_list"), row.get("kwargs"))

    def _score(self, reply: str, checks: list[Check]) -> dict[str, float]:
        text = after_thinking(reply)
        is_blank = not text.strip()
        variants = _loose_variants(text)
        strict = []
        loose = []
        for check in checks:
            strict.append(not is_blank and check(text))
            loose.append(any(check(variant) for variant in variants))
        parts = {
            "prompt_strict": all(strict),
            "prompt_loose": all(loose),
            "instruction_strict": statistics.fmean(strict),
            "instruction_loose": statistics.fmean(loose),
        }
        return {"reward": parts[self.part], **parts}


def _loose_variants(text: str) -> list[str]:
    """Returns the text with and without its first line, its last line and its asterisks. None is blank or repeated."""
    lines = text.split("\n")
    trimmed = [text]
    for kept_lines in (lines[1:], lines[:-1], lines[1:-1]):
        trimmed.append("\n".join(kept_lines).strip())
    without_asterisks = [variant.replace("*", "") for variant in trimmed]
    distinct = dict.fromkeys(trimmed + without_asterisks)
    return [variant for variant in distinct if variant.strip()]


def _task_checks(kinds: Any, arguments: Any) -> list[Check]:
    """Returns a check for each instruction in a task's columns `instruction_id_list` and `kwargs`."""
    kinds = _as_list(kinds, "instruction_id_list")
    arguments = _as_list(arguments, "kwargs")
    if len(kinds) != len(arguments):
        raise UserError(f"the task has {len(kinds)} instructions, and kwargs for {len(arguments)}")
    return [_instruction_check(kind, kwargs) for kind, kwargs in zip(kinds, arguments, strict=True)]


def _as_list(value: Any, column: str) -> list[Any]:
    items = value
    if isinstance(value, str):  # A CSV file holds the list as JSON text.
        try:
            items = json.loads(value)
        except ValueError:
            items = None
    if not isinstance(items, list) or not items:
        raise UserError(f"the column {column!r} should be a list with an item per instruction, not {value!r:.80}")
    return items


def _instruction_check(kind: Any, kwargs: Any) -> Check:
    if not isinstance(kind, str) or kind not in KINDS:
        raise UserError(f"IFEval has no instruction {kind!r:.80}")
    if kwargs is None:
        kwargs = {}
    if not isinstance(kwargs, dict):
        raise UserError(f"the kwargs of {kind} should be an object, not {kwargs!r:.80}")

    # Columnar copies of the data set give each instruction the keys of all the others, as nulls.
    parameters = list(inspect.signature(KINDS[kind]).parameters)[1:]
    relevant = {name: value for name, value in kwargs.items() if name in parameters and value is not None}
    check = partial(_with_validation(kind), **relevant)
    try:
        check("")  # Wrong kwargs are an error whatever the reply is.
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"the kwargs of {kind}, {first['loc'][0]}: {first['msg']}") from None
    return check


@cache
def _with_validation(kind: str) -> Callable[..., bool]:
    """Returns the kind's function, wrapped to validate its arguments against their annotations and read 3.0 as 3."""
    return validate_call(KINDS[kind])
