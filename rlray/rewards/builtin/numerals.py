"""Rewrites the ways in which people and spreadsheets write a number to plain digits, for `gsm8k` and `math`."""

import re
import unicodedata
from decimal import Decimal

_CHARACTERS = {"{,}": ",", "\\!": "", "\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{FRACTION SLASH}": "/"}
_FRACTION_CHARACTER = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_SUPERSCRIPT = re.compile("\u207b?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
# Spaces of any width, LaTeX's too, and the apostrophes of Swiss numbers.
_GROUP_SEPARATOR = r"(?:[ \u00a0\u2009\u202f'\u2019~]|\\[,; ])"
_GROUPED = re.compile(rf"(?<![\w.,/^])(?<!\\frac )[1-9]\d{{0,2}}(?:{_GROUP_SEPARATOR}\d{{3}})+(?![\d/])")
_MANTISSA = r"(?<![\w.,^/])(?P<mantissa>\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+(?:[.,]\d+)?|\.\d+)"
_E_NOTATION = re.compile(rf"{_MANTISSA}[eE](?P<exponent>[-+]?\d{{1,3}})(?![\w^]|\.\d)")
_POWER_OF_TEN = re.compile(
    rf"{_MANTISSA}\s*(?:\\times|\\cdot|[x*\u00d7\u00b7])\s*10\^(?P<brace>\{{)?(?P<exponent>[-+]?\d{{1,3}})"
    r"(?(brace)\}|(?!\d))(?!\^)"
)
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALED = re.compile(rf"{_MANTISSA}(?:\s|\\[,; ])*(?P<text>\\text\{{\s*)?(?P<scale>{'|'.join(_SCALES)})\b", re.I)


def plain_numerals(text: str) -> str:
    r"""Returns `text` with `2 400`, `2.4e3`, `2.4 \times 10^3` and `2.4 thousand` as `2400`, and `½` as `1/2`."""
    text = _FRACTION_CHARACTER.sub(lambda match: " " + unicodedata.normalize("NFKC", match[0]), text)
    text = _SUPERSCRIPT.sub(lambda match: f"^{{{unicodedata.normalize('NFKC', match[0])}}}", text)
    for written, plain in _CHARACTERS.items():
        text = text.replace(written, plain)
    text = _GROUPED.sub(lambda match: re.sub(r"\D", "", match[0]), text)
    text = _E_NOTATION.sub(lambda match: _shifted(match["mantissa"], int(match["exponent"])), text)
    text = _POWER_OF_TEN.sub(lambda match: _shifted(match["mantissa"], int(match["exponent"])), text)
    return _SCALED.sub(_without_scale_word, text)


def to_decimal(digits: str) -> Decimal:
    """Reads digits with commas and points. A comma is the decimal sign where it cannot separate thousands."""
    if re.fullmatch(r"[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d+)?", digits):
        return Decimal(digits.replace(",", ""))
    if "," in digits:
        return Decimal(digits.replace(".", "").replace(",", "."))
    return Decimal(digits)


def _shifted(mantissa: str, exponent: int) -> str:
    number = Decimal(f"{to_decimal(mantissa):f}e{exponent}")
    return f"{number:f}"


def _without_scale_word(match: re.Match[str]) -> str:
    return _shifted(match["mantissa"], _SCALES[match["scale"].lower()]) + (match["text"] or "")
