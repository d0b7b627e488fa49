"""The reward `gsm8k`: compares the number that a reply gives as its answer with the task's."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from rlray.config import Section
from rlray.data.thinking import after_thinking
from rlray.errors import UserError
from rlray.rewards.builtin.markers import after_hashes, after_statement, final_boxes
from rlray.rewards.builtin.numerals import plain_numerals, to_decimal
from rlray.rewards.builtin.reading import Completion, in_answer_tag, reference_of, references, reply_text

_DIGITS = (
    r"(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?!\d)(?:\.\d+)?"  # 1,200.5 and 1,20,000
    r"|(?<!\d,)(?:\d{1,3}(?:\.\d{3})+|\d+),\d+(?!\d|[,.]\d)"  # 2,5 and 1.200,5
    r"|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
)
# A hyphen right after a word, a number or a bracket is a dash or a subtraction, and no minus sign.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)\-])-[$€£]?)?(?:(?<!\d)(?P<whole>\d+)[ \u00a0]+(?=\d+/\d))?"
    rf"(?P<digits>{_DIGITS})(?:/(?P<divisor>{_DIGITS}))?"
)
_FRACTION = re.compile(r"(?P<whole>\d ?)?\\[dt]?frac\s*(?:\{\s*(-?[\d.,]+)\s*\}|(\d))\s*(?:\{\s*([\d.,]+)\s*\}|(\d))")
_UNIT_EXPONENT = re.compile(r"(?<=[a-z}])\^(?:[23]|\{[23]\})")
_LATEX_TEXT = re.compile(r"\\(?:text|mbox|mathrm)\s*\{[^{}]*\}")
# A number with one of these before or after it is a piece of a formula, or one of several guesses.
_PIECE_BEFORE = re.compile(r"(?:\^|sqrt|\u221a|\d:|\d[^\d\n.]{0,20}\bor\b(?: maybe| perhaps)?)[\s{}(*$]*\Z")
_PIECE_AFTER = re.compile(
    r"\^(?!\{?\\circ)|:\d|\s*(?:\\?(?:sqrt|pi)\b|[\u221a\u03c0])|[^\d\n.]{0,20}\bor\b[\s}*$]*-?\d"
)
_LEADING_SIGNS = " \t\n*$€£\\([{"
# What may follow the number of "The answer is": a unit, and the end of the clause.
_REST_OF_STATEMENT = re.compile(r"[*$%\\)\]}]*(?: [a-z]+){0,3}\**(?:[.,!](?!\d)|[ \t]*(?:\n|\(|\Z)| because| since)")
_ONE_NUMBER_CELL = re.compile(r"[^\d(]*0(?![kKMB]\b|-\s*\Z)\D*")
_PLAIN_REFERENCE = re.compile(r"(?:\A|\n#### )(?P<number>-?\d{1,18})\Z")
_TAGS = re.compile(r"</?(?:think|answer)>")
# A cell that a program has computed may be off in the last digits of a float.
_FLOAT_ERROR = Fraction(1, 10**15)


class Gsm8k(Section):
    column: str = "answer"
    """The column with the answer: a number, or a solution that ends in `#### number`."""
    format_credit: float = 0
    """What a reply earns for being a think block and then an answer tag."""

    def __call__(self, completions: list[Completion], **columns: Any) -> list[dict[str, float]]:
        pairs = zip(completions, references(columns, self.column), strict=False)
        return [self._score(reply_text(completion), reference) for completion, reference in pairs]

    def check_row(self, row: Mapping[str, Any]) -> None:
        self.read_reference(reference_of(row, self.column))

    def _score(self, reply: str, reference: str) -> dict[str, float]:
        expected = self.read_reference(reference)
        number = final_number(after_thinking(reply))
        tolerance = 0 if expected.denominator == 1 else abs(expected) * _FLOAT_ERROR
        correct = number is not None and abs(number - expected) <= tolerance
        formatted = is_formatted(reply)
        return {"reward": correct + self.format_credit * formatted, "correct": correct, "format": formatted}

    def read_reference(self, reference: str) -> Fraction:
        """Returns the number in a cell. Raises a UserError if it has none, or if it is not clear which is meant."""
        plain = _PLAIN_REFERENCE.search(reference, max(0, len(reference) - 30))
        if plain and "box" not in reference and "<answer>" not in reference:  # As most are. This is much faster.
            return Fraction(int(plain["number"]))
        number = final_number(reference)
        if number is None and not re.search(r"\d", reference):
            raise UserError(f"the column {self.column!r} holds no number: {reference!r:.80}")
        if number is None or _is_ambiguous(reference):
            raise UserError(
                f"the column {self.column!r} should hold one plain number, or a solution that ends in one, "
                f"not {reference!r:.80}. The reward `math` takes formulas and lists"
            )
        return number


def final_number(text: str) -> Fraction | None:
    r"""Returns the number in the answer tag, else in `\boxed{}`, else after `####` or "answer is", else the last one.

    There is none if that place holds a formula or several guesses.
    """
    tagged = in_answer_tag(text)
    if tagged is not None:
        text = tagged
    boxes = final_boxes(text)
    if boxes:
        numbers = {_number_in_box(_plain(box)) for box in boxes}
        return numbers.pop() if len(numbers) == 1 else None

    text = _plain(text)
    for line in reversed(after_hashes(text)):
        if _NUMBER.match(line.lstrip(_LEADING_SIGNS)):
            return _value(_NUMBER.search(line.rpartition("=")[2]))
    statement = (after_statement(text) or "").lstrip(_LEADING_SIGNS)
    stated = _NUMBER.match(statement)
    if stated and _REST_OF_STATEMENT.match(statement, stated.end()):
        return _value(stated)
    matches = list(_NUMBER.finditer(text))
    return _value(matches[-1]) if matches else None


def _plain(text: str) -> str:
    text = plain_numerals(text).replace("\\$", "$").replace("\\,", "")
    text = _UNIT_EXPONENT.sub("", text)
    return _FRACTION.sub(_with_slash, text)


def _with_slash(fraction: re.Match[str]) -> str:
    whole = f"{fraction['whole']} " if fraction["whole"] else ""
    return f"{whole}{fraction[2] or fraction[3]}/{fraction[4] or fraction[5]}"


def _number_in_box(contents: str) -> Fraction | None:
    """Returns a box's only number, or the one after its last `=`. Numbers in the words beside it do not count."""
    right_side = contents.rpartition("=")[2]
    matches = list(_NUMBER.finditer(_LATEX_TEXT.sub(" ", right_side))) or list(_NUMBER.finditer(right_side))
    return _value(matches[0]) if len(matches) == 1 else None


def _value(match: re.Match[str] | None) -> Fraction | None:
    """Returns the value of a match of `_NUMBER`, unless it is only a piece of the answer."""
    if match is None:
        return None
    text = match.string
    if _PIECE_BEFORE.search(text, max(0, match.start() - 40), match.start()) or _PIECE_AFTER.match(text, match.end()):
        return None
    divisor = Fraction(to_decimal(match["divisor"] or "1"))
    if divisor == 0:
        return None
    number = Fraction(to_decimal(match["whole"] or "0")) + Fraction(to_decimal(match["digits"])) / divisor
    return -number if match["minus"] else number


def _is_ambiguous(cell: str) -> bool:
    """Returns whether a cell is neither a solution nor one number, as with `3-5`, `1,2,3`, `(5)`, `5k` or a date."""
    text = _plain(cell)
    is_solution = re.search(r"####|\\boxed|<answer>|=|answer", text, re.I) or len(re.findall(r"[^\W\d]{2,}", text)) > 2
    return not is_solution and not _ONE_NUMBER_CELL.fullmatch(_NUMBER.sub("0", text))


def is_formatted(reply: str) -> bool:
    """Returns whether the reply is `<think>…</think><answer>…</answer>` and nothing else.

    The first tag may be missing, because the chat template may have written it.
    """
    text = reply.strip().removeprefix("<think>")
    if _TAGS.findall(text) != ["</think>", "<answer>", "</answer>"]:
        return False
    thought, between, answer, after = (piece.strip() for piece in _TAGS.split(text))
    return bool(thought and answer and not between and not after)
