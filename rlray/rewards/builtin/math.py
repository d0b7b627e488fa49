"""Compares a reply's answer with the task's as mathematics, through math-verify."""

import time
from functools import lru_cache
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

from rlray.config import Count, Section
from rlray.errors import UserError
from rlray.rewards.builtin.reading import Completion, after_thinking, in_answer_tag, in_box, references, reply_text

_EXTRACTION = (LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig())


class Math(Section):
    column: str = "answer"
    r"""The column with the answer: LaTeX, a number, or a solution with `\boxed{}` or `####`."""
    timeout: Count = 5
    """Seconds for reading one answer, and for each comparison. A reply that needs longer is not scored."""

    def __call__(self, completions: list[Completion], **columns: Any) -> list[dict[str, float] | None]:
        return list(map(self._score, map(reply_text, completions), references(columns, self.column)))

    def _score(self, reply: str, reference: str) -> dict[str, float] | None:
        if not (expected := _parse_reference(reference, self.timeout)):
            raise UserError(f"the column {self.column!r} holds no answer: {reference!r:.80}")
        began, text = time.monotonic(), after_thinking(reply)
        tagged = in_answer_tag(text)
        given = parse(text if tagged is None else _delimited(tagged), _EXTRACTION, parsing_timeout=self.timeout)
        correct = verify(expected, given, timeout_seconds=self.timeout)
        # math-verify reports its timeout as a wrong answer.
        if not correct and time.monotonic() - began >= self.timeout:
            return None
        return {"reward": correct, "correct": correct}


@lru_cache(maxsize=64)
def _parse_reference(reference: str, timeout: int) -> list[Any]:
    answer = in_box(reference) or reference.rpartition("####")[2]
    return parse(_delimited(answer), _EXTRACTION, parsing_timeout=timeout) if answer.strip() else []


def _delimited(answer: str) -> str:
    """math-verify looks for LaTeX only between delimiters, which a bare answer lacks."""
    delimited = any(mark in answer.replace("\\$", "").replace("\\\\", "") for mark in ("$", "\\(", "\\[", "\\boxed"))
    return answer if delimited else f"\\boxed{{{answer.strip()}}}"
