"""Compares the number that a reply gives as its answer with the task's."""

import re
from decimal import Decimal
from typing import Any

from rlray.config import Section
from rlray.errors import UserError
from rlray.rewards.builtin.reading import Completion, after_thinking, in_answer_tag, in_box, references, reply_text

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A hyphen right after a word, a number or a bracket is a dash or a subtraction.
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)\-])-[$€£]?)?(?P<digits>{_DIGITS})(?:/(?P<divisor>\d+))?")
# Only a number may follow the mark, which is also a Markdown heading.
_MARKED = re.compile(rf"####[\s*:$€£]*{_NUMBER.pattern}")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LATEX = {"{,}": ",", "\\!": "", "\\,": "", "\\$": "$", "\N{MINUS SIGN}": "-"}
_TAGS = re.compile(r"</?(?:think|answer)>")


class Gsm8k(Section):
    column: str = "answer"
    """The column with the answer: a number, or a solution that ends in `#### number`."""
    format_credit: float = 0
    """What a reply earns for being a think block and then an answer tag."""

    def __call__(self, completions: list[Completion], **columns: Any) -> list[dict[str, float]]:
        return list(map(self._score, map(reply_text, completions), references(columns, self.column)))

    def _score(self, reply: str, reference: str) -> dict[str, float]:
        if (expected := final_number(reference)) is None:
            raise UserError(f"the column {self.column!r} holds no number: {reference!r:.80}")
        correct, formatted = final_number(after_thinking(reply)) == expected, is_formatted(reply)
        return {"reward": correct + self.format_credit * formatted, "correct": correct, "format": formatted}


def final_number(text: str) -> Decimal | None:
    r"""The number in the answer tag, else in `\boxed{}`, else after `####`, else the last one."""
    if (tagged := in_answer_tag(text)) is not None:
        text = tagged
    for latex, plain in _LATEX.items():
        text = text.replace(latex, plain)
    text = _FRACTION.sub(r"\1/\2", text)
    if (boxed := in_box(text)) is not None:
        match = _NUMBER.search(boxed.rpartition("=")[2])  # The first, since a unit such as m^2 may follow.
    else:
        match = [None, *(list(_MARKED.finditer(text)) or _NUMBER.finditer(text))][-1]
    if match is None:
        return None
    number = Decimal(("-" if match["minus"] else "") + match["digits"].replace(",", ""))
    if match["divisor"] is None:
        return number
    return number / divisor if (divisor := Decimal(match["divisor"])) else None


def is_formatted(reply: str) -> bool:
    """`<think>…</think><answer>…</answer>` and nothing else. The template may have written the first tag."""
    text = reply.strip().removeprefix("<think>")
    if _TAGS.findall(text) != ["</think>", "<answer>", "</answer>"]:
        return False
    thought, between, answer, after = (piece.strip() for piece in _TAGS.split(text))
    return bool(thought and answer and not between and not after)
