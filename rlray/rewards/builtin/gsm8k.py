"""The reward `gsm8k`: compares the number that a reply gives as its answer with the task's."""

import re
from decimal import Decimal
from typing import Any

from rlray.config import Section
from rlray.errors import UserError
from rlray.rewards.builtin.reading import Completion, after_thinking, in_answer_tag, in_box, references, reply_text

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A hyphen right after a word, a number or a bracket is a dash or a subtraction, and no minus sign.
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)\-])-[$€£]?)?(?P<digits>{_DIGITS})(?:/(?P<divisor>\d+))?")
# `####` also starts a Markdown heading, so it marks an answer only if a number follows.
_MARKED_NUMBER = re.compile(rf"####[\s*:$€£]*{_NUMBER.pattern}")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LATEX_TO_PLAIN = {"{,}": ",", "\\!": "", "\\,": "", "\\$": "$", "\N{MINUS SIGN}": "-"}
_TAGS = re.compile(r"</?(?:think|answer)>")


class Gsm8k(Section):
    column: str = "answer"
    """The column with the answer: a number, or a solution that ends in `#### number`."""
    format_credit: float = 0
    """What a reply earns for being a think block and then an answer tag."""

    def __call__(self, completions: list[Completion], **columns: Any) -> list[dict[str, float]]:
        pairs = zip(completions, references(columns, self.column), strict=False)
        return [self._score(reply_text(completion), reference) for completion, reference in pairs]

    def _score(self, reply: str, reference: str) -> dict[str, float]:
        expected = final_number(reference)
        if expected is None:
            raise UserError(f"the column {self.column!r} holds no number: {reference!r:.80}")
        correct = final_number(after_thinking(reply)) == expected
        formatted = is_formatted(reply)
        return {"reward": correct + self.format_credit * formatted, "correct": correct, "format": formatted}


def final_number(text: str) -> Decimal | None:
    r"""Returns the number in the answer tag, else in `\boxed{}`, else after `####`, else the last one."""
    tagged = in_answer_tag(text)
    if tagged is not None:
        text = tagged
    for latex, plain in _LATEX_TO_PLAIN.items():
        text = text.replace(latex, plain)
    text = _FRACTION.sub(r"\1/\2", text)

    match = _find_answer(text)
    if match is None:
        return None
    sign = "-" if match["minus"] else ""
    number = Decimal(sign + match["digits"].replace(",", ""))
    if match["divisor"] is None:
        return number
    divisor = Decimal(match["divisor"])
    if divisor == 0:
        return None
    return number / divisor


def _find_answer(text: str) -> re.Match[str] | None:
    boxed = in_box(text)
    if boxed is not None:
        right_side = boxed.rpartition("=")[2]
        return _NUMBER.search(right_side)  # The first number, since a unit such as m^2 may follow.
    matches = list(_MARKED_NUMBER.finditer(text))
    if not matches:
        matches = list(_NUMBER.finditer(text))
    return matches[-1] if matches else None


def is_formatted(reply: str) -> bool:
    """Returns whether the reply is `<think>…</think><answer>…</answer>` and nothing else.

    The first tag may be missing, because the chat template may have written it.
    """
    text = reply.strip().removeprefix("<think>")
    if _TAGS.findall(text) != ["</think>", "<answer>", "</answer>"]:
        return False
    thought, between, answer, after = (piece.strip() for piece in _TAGS.split(text))
    return bool(thought and answer and not between and not after)
