"""The reward `math`: compares a reply's answer with the task's as mathematics, through math-verify."""

import time
from collections.abc import Mapping
from typing import Any

from math_verify.errors import TimeoutException

from rlray.config import Count, Section
from rlray.data.thinking import after_thinking
from rlray.errors import UserError
from rlray.rewards.builtin.equivalence import are_equivalent
from rlray.rewards.builtin.formulas import bare_answer, reply_answer
from rlray.rewards.builtin.reading import Completion, reference_of, references, reply_text


class Math(Section):
    column: str = "answer"
    r"""The column with the answer: LaTeX, a number, or a solution with `\boxed{}` or `####`."""
    timeout: Count = 5
    """Seconds for reading one answer, and for each comparison. A reply that needs longer is not scored."""

    def __call__(self, completions: list[Completion], **columns: Any) -> list[dict[str, float] | None]:
        pairs = zip(completions, references(columns, self.column), strict=False)
        return [self._score(reply_text(completion), reference) for completion, reference in pairs]

    def check_row(self, row: Mapping[str, Any]) -> None:
        self.read_reference(reference_of(row, self.column))

    def _score(self, reply: str, reference: str) -> dict[str, float] | None:
        expected = self.read_reference(reference)
        answer = reply_answer(after_thinking(reply))
        started = time.monotonic()
        try:
            correct = bool(answer) and are_equivalent(expected, answer, self.timeout)
        except TimeoutException:
            return None
        # math-verify reports its own timeout as a wrong answer.
        if not correct and time.monotonic() - started >= self.timeout:
            return None
        return {"reward": correct, "correct": correct}

    def read_reference(self, reference: str) -> str:
        """Returns the LaTeX of the answer in a cell. Raises a UserError if it has none."""
        answer = bare_answer(reference)
        if not answer:
            raise UserError(f"the column {self.column!r} holds no answer: {reference!r:.80}")
        return answer
