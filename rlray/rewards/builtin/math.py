"""The reward `math`: compares a reply's answer with the task's as mathematics, through math-verify."""

import time
from functools import lru_cache
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

from rlray.config import Count, Section
from rlray.errors import UserError
from rlray.rewards.builtin.reading import Completion, after_thinking, in_answer_tag, in_box, references, reply_text

_EXTRACTION = (LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig())
_DELIMITERS = ("$", "\\(", "\\[", "\\boxed")


class Math(Section):
    column: str = "answer"
    r"""The column with the answer: LaTeX, a number, or a solution with `\boxed{}` or `####`."""
    timeout: Count = 5
    """Seconds for reading one answer, and for each comparison. A reply that needs longer is not scored."""

    def __call__(self, completions: list[Completion], **columns: Any) -> list[dict[str, float] | None]:
        pairs = zip(completions, references(columns, self.column), strict=False)
        return [self._score(reply_text(completion), reference) for completion, reference in pairs]

    def _score(self, reply: str, reference: str) -> dict[str, float] | None:
        expected = _parse_reference(reference, self.timeout)
        if not expected:
            raise UserError(f"the column {self.column!r} holds no answer: {reference!r:.80}")

        started = time.monotonic()
        text = after_thinking(reply)
        tagged = in_answer_tag(text)
        if tagged is not None:
            text = _with_delimiters(tagged)
        answer = parse(text, _EXTRACTION, parsing_timeout=self.timeout)
        correct = verify(expected, answer, timeout_seconds=self.timeout)
        # math-verify reports its timeout as a wrong answer.
        if not correct and time.monotonic() - started >= self.timeout:
            return None
        return {"reward": correct, "correct": correct}


@lru_cache(maxsize=64)
def _parse_reference(reference: str, timeout: int) -> list[Any]:
    """Returns math-verify's readings of the reference answer, or an empty list if it has none."""
    answer = in_box(reference) or reference.rpartition("####")[2]
    if not answer.strip():
        return []
    return parse(_with_delimiters(answer), _EXTRACTION, parsing_timeout=timeout)


def _with_delimiters(answer: str) -> str:
    """Puts a bare answer in a box, because math-verify looks for LaTeX only between delimiters."""
    without_escapes = answer.replace("\\$", "").replace("\\\\", "")
    if any(delimiter in without_escapes for delimiter in _DELIMITERS):
        return answer
    return f"\\boxed{{{answer.strip()}}}"
