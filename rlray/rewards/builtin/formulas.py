"""Finds the formula that a reply or a reference gives as its answer, for the reward `math`."""

import re
from dataclasses import dataclass

from rlray.rewards.builtin.markers import after_hashes, after_statement, final_boxes
from rlray.rewards.builtin.reading import in_answer_tag
from rlray.rewards.builtin.units import is_unit_word

# A dollar sign before a digit closes nothing, as in "$5 and $6".
_DELIMITED = (
    r"\$\$[^$]{1,2000}\$\$|\\\[(?:(?!\\\[).){1,2000}?\\\]|\\\((?:(?!\\\().){1,2000}?\\\)"
    r"|(?<![\\\d])\$(?:\\\$|[^$\n]){1,2000}+\$(?!\d)"
)
_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[\[\]()])")
_TOKEN = re.compile(rf"(?:{_DELIMITED}|\\(?:text|mathrm|mbox)\w*\{{[^{{}}]*\}}|\S)++|\n", re.DOTALL)
_MARKDOWN = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])|`|<<[^<>\n]*>>|^[ \t]*(?:[-*] |#+)", re.MULTILINE)
_PROSE = re.compile(r"[(\"]*(?:[^\W\d_]+(?:['\u2019/-][^\W\d_]+)+|[^\W\d_]{2,}|[aAI])[)\"]*")
_NAMES_IN_FORMULAS = {"pi", "sqrt", "sin", "cos", "tan", "log", "ln", "thousand", "million", "billion", "trillion"}
_OPERATORS = ("+", "-", "*", "/", "=", "^", "<", ">")
_HAS_MATH = re.compile(r"[\d\\$\u03c0\u221e\u00bc-\u00be]|\w\s*[+=^]\s*\w|\w - \w")
_PUNCTUATION = ".,:;?"


@dataclass(frozen=True)
class _Formula:
    text: str
    first_token: int


def reply_answer(reply: str) -> str:
    """Returns the LaTeX of a reply's answer: what it marks as such, or else its last formula. It may be empty."""
    tagged = in_answer_tag(reply)
    if tagged is not None:
        return bare_answer(tagged)
    marked = _marked_answer(reply)
    return _last_formula(reply) if marked is None else marked


def bare_answer(text: str) -> str:
    """Returns the LaTeX of a cell or of an answer tag. That is all of it, unless it marks a part as the answer."""
    marked = _marked_answer(text)
    if marked is not None:
        return marked
    if "####" in text:
        text = text.rpartition("####")[2]
    if re.search(_DELIMITED, text, re.DOTALL):
        return _last_formula(text)
    return _clean(_MARKDOWN.sub("", text) if "**" in text else text)


def _marked_answer(text: str) -> str | None:
    boxes = final_boxes(text)
    if boxes:
        return ", ".join(boxes)
    for rest in (*after_hashes(text)[-1:], after_statement(text)):
        if rest is None:
            continue
        formulas = _formulas(rest)
        if formulas and formulas[0].first_token == 0:
            return formulas[0].text
        sentence = re.split(r"[.,!]\s|\n| because | since ", _MARKDOWN.sub("", rest))[0]
        if sentence and not _HAS_MATH.search(sentence) and len(sentence.split()) <= 3:  # A word or a letter.
            return _clean(sentence)
    return None


def _last_formula(text: str) -> str:
    formulas = _formulas(text)
    return formulas[-1].text if formulas else ""


def _formulas(text: str) -> list[_Formula]:
    """Splits prose into its formulas, with or without delimiters. A formula includes its unit and a list's items."""
    tokens = _TOKEN.findall(_MARKDOWN.sub("", text).strip())
    formulas = []
    start = 0
    while start < len(tokens):
        end = _end_of_formula(tokens, start)
        formula = " ".join(tokens[start:end])
        is_denied = start > 0 and tokens[start - 1] == "not"
        if _HAS_MATH.search(formula) and not is_denied:
            formulas.append(_Formula(_clean(formula), start))
        start = max(end, start + 1)
    return formulas


def _end_of_formula(tokens: list[str], start: int) -> int:
    """Returns the index after the formula that begins at `start`, which is `start` if none begins there."""
    end = start
    while end < len(tokens):
        token = tokens[end]
        word = token.rstrip(_PUNCTUATION + "!")
        if end > start and token.startswith("(") and _starts_a_remark(tokens, end):
            break
        if not _is_math(tokens, end):
            next_is_math = end + 1 < len(tokens) and _is_math(tokens, end + 1)
            joins_a_list = token in ("and", "or") and next_is_math
            is_unit = word != "in" and not tokens[end - 1].endswith(",") and (word == "per" or is_unit_word(word))
            if end == start or not (joins_a_list or is_unit):
                break
        end += 1
        if token.endswith((".", ":", ";", "?")):
            break
    return end


def _is_math(tokens: list[str], index: int) -> bool:
    """A word is prose, unless an operator stands beside it, as in `xy + 1`."""
    token = tokens[index]
    word = token.rstrip(_PUNCTUATION + "!")
    if token == "\n":
        return False
    if not _PROSE.fullmatch(word) or word in _NAMES_IN_FORMULAS:
        return True
    neighbours = tokens[max(0, index - 1) : index + 2]
    return len(word) <= 3 and any(neighbour in _OPERATORS for neighbour in neighbours)


def _starts_a_remark(tokens: list[str], index: int) -> bool:
    """Tells the bracket of `5 (2 + 3)` or `5 (rounded)` from that of `2 + (3 - 1)`."""
    previous = tokens[index - 1]
    return previous[-1].isdigit() or previous[-1] == "$"


def _clean(formula: str) -> str:
    """Removes delimiters and final punctuation. A dollar sign that is no delimiter is a currency."""
    formula = formula.strip().rstrip(_PUNCTUATION)
    if not re.search(_DELIMITED, formula, re.DOTALL):
        formula = re.sub(r"(?<!\\)\$", r"\\$", formula)
    formula = _DELIMITER.sub(" ", formula).strip().rstrip(_PUNCTUATION)
    if formula.endswith(")") and "(" not in formula and "[" not in formula:
        formula = formula[:-1]
    return re.sub(r"\A\*([^*]+)\*\Z", r"\1", formula).lstrip("= ")
