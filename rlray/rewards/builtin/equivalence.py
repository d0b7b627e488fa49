"""Compares two answers in LaTeX through math-verify, and refuses what that would wrongly accept.

By itself it drops units and the letters that look like units, reads a word as a product of its letters, and takes any
two small numbers for equal.
"""

import re
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from math_verify.utils import timeout as with_timeout

from rlray.rewards.builtin.numerals import plain_numerals
from rlray.rewards.builtin.units import split_units, units_agree

_EXTRACTION = LatexExtractionConfig(
    boxed_match_priority=0, normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)
_TO_LATEX = {
    r"(?<![a-zA-Z\\])pi\b|\u03c0": r"\\pi ",
    r"\u221e": r"\\infty ",
    r"\u221a\s*(?:\(([^()]*)\)|(\d+|[a-z]))": r"\\sqrt{\1\2}",
    r"[\u00d7\u00b7]": r"\\times ",
    r"\*\*": "^",
    r"(?<![\w.^/])(\d+)[ \u00a0]+(\d+)/(\d+)": r"\1\\frac{\2}{\3}",  # A mixed number.
    r"\\text\s*\{\s*(?:and|or)\s*\}|\s(?:and|or)\s": ",",
    r",\s*,": ",",
    r"\\q?quad\b": " ",
    r"\A\s*\\(?:mathbf|textbf|text)\s*\{([^a-zA-Z{}]*)\}": r"\1",
}
_REPEATING_DECIMAL = re.compile(r"(?<![\d.])(\d{0,20})\.(\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}")
# Letters that make up an answer or an item of it: a word, an ordering, or the corners of a figure.
_NAME = re.compile(r"(?:^|[,(=]|\\angle|\\triangle|\\text\w*\{)\s*([A-Za-z]{2,})(?=[\s}]*(?:[,)]|$))")
# math-verify's defaults: the decimal places to which it rounds, and the places from which a difference is nothing.
_ROUNDING = 6
_PRECISION = 15
# However small a number is, this many of its significant digits are compared, and at most those that a float keeps.
_MIN_DIGITS = 5
_MAX_DIGITS = 12


def are_equivalent(reference: str, answer: str, timeout: int) -> bool:
    """Each step gives up after `timeout` seconds. It then returns False, or raises math-verify's TimeoutException."""
    reference = _to_latex(reference)
    answer = _to_latex(answer)
    reference_value, reference_units = split_units(reference)
    answer_value, answer_units = split_units(answer)
    if not units_agree(reference_units, answer_units) or _names_differ(reference_value, answer_value):
        return False
    if _values_are_equal(reference_value, answer_value, timeout):
        return True
    # What looked like a unit on one side may be a variable, as with `5 m` and `5m`.
    return bool(reference_units) != bool(answer_units) and _values_are_equal(reference, answer, timeout)


def _to_latex(text: str) -> str:
    text = plain_numerals(text)
    for pattern, replacement in _TO_LATEX.items():
        text = re.sub(pattern, replacement, text)
    return _REPEATING_DECIMAL.sub(_as_fraction, text).strip()


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, repeating = decimal.groups()
    numerator = int(whole + fixed + repeating) - int(whole + fixed or "0")
    return f"\\frac{{{numerator}}}{{{'9' * len(repeating)}{'0' * len(fixed)}}}"


def _names_differ(reference: str, answer: str) -> bool:
    """Returns whether one has `ABC` or `listen` where the other has `BAC` or `silent`. `xy` and `yx` are products."""
    reference_names = _names(reference)
    answer_names = _names(answer)
    return bool(reference_names and answer_names) and reference_names != answer_names


def _names(latex: str) -> set[str]:
    return {name.lower() for name in _NAME.findall(latex) if len(name) > 4 or re.search("[A-Zeio]", name)}


def _values_are_equal(reference: str, answer: str, timeout: int) -> bool:
    expected = _parse(reference, timeout)
    given = _parse(answer, timeout)
    if not verify(expected, given, timeout_seconds=timeout):
        return False
    zeros = with_timeout(timeout)(_leading_zeros)([*expected, *given])
    rounding = _decimal_places([reference, answer], zeros)
    if zeros == 0 and rounding == _ROUNDING:
        return True
    return bool(verify(expected, given, rounding, _PRECISION + zeros, timeout_seconds=timeout))


def _parse(latex: str, timeout: int) -> list[Any]:
    """Returns math-verify's readings: an expression if it can make one, and the normalised text."""
    boxed = f"\\boxed{{{latex}}}"
    return list(parse(boxed, [_EXTRACTION], extraction_mode="first_match", parsing_timeout=timeout))


def _leading_zeros(readings: list[Any]) -> int:
    """Returns how many zeros follow the decimal point in the smallest number of these expressions."""
    zeros = 0
    for reading in readings:
        if isinstance(reading, str):
            continue
        for node in sympy.preorder_traversal(sympy.sympify(reading)):
            if not isinstance(node, sympy.Expr) or not node.is_number:
                continue
            size = abs(node.evalf())
            if size.is_Float and 0 < size < 1:
                zeros = max(zeros, int(-sympy.log(size) / sympy.log(10.0)))
    return zeros


def _decimal_places(answers: list[str], zeros: int) -> int:
    """Returns the places to which decimals are compared. A long decimal may be rounded, but all its digits count."""
    least = max(_ROUNDING, zeros + _MIN_DIGITS)
    written = [len(digits) for answer in answers for digits in re.findall(r"\.(\d+)", answer)]
    rounded = [places for places in written if places >= least]
    return min(*rounded, zeros + _MAX_DIGITS) if rounded else least
