r"""Finds where a text marks its final answer: in `\boxed{}`, after `####`, or after words such as "The answer is"."""

import re
from typing import NamedTuple

# Matches `\boxed{`, an escaped brace (which opens and closes nothing) or a plain brace.
_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\[{}]|[{}]")
_WORD = re.compile(r"(?<![\\a-z])[a-z]{2,}")
_SENTENCE_END = re.compile(r"[.!?][\s*$]|\n")
_RETRACTION = re.compile(
    r"\b(?:wait|wrong|mistake|error|incorrect|actually|oops|sorry|instead|correct(?:ion|ed)|recheck|I meant?|no[,.!]"
    r"|not (?:right|correct)|should be)(?!\w)",
    re.IGNORECASE,
)
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|could|might|alternatively|also|guess|option|else)\b")
_CONCLUSION = re.compile(r"\b(?:so|therefore|thus|hence|gives|giving|final|finally)\b")
# Boxes with more characters than this between them are no list.
_LIST_GAP = 70
_VARIABLE_BEFORE = re.compile(r"(?<![\w\\])[A-Za-z]\s*=\s*\Z")

_HASHES = re.compile(r"####(?!#)[\s*:]*(?P<line>.*)")
# As in `1. Add`, `2) add`, `1.2 Add` and `2nd step`.
_NUMBERED_TITLE = re.compile(
    r"\d+(?:\.\d+)*(?:(?:\s*[.):\u2013\u2014]|\s+-)[\s*]*[^\W\d]|[\s*]+[A-Z][a-z]|[a-z]{2} step)"
)
_STARTS_WITH_WORD = re.compile(r"[^\W\d]{2}")
_STATEMENT = re.compile(r"\banswer[*_ ]*(?:is\b[*_ ]*:?|[:=]|(?=\n))[\s*_]*", re.IGNORECASE)


class Box(NamedTuple):
    start: int
    end: int
    contents: str


def final_boxes(text: str) -> list[str]:
    """Returns the distinct contents of the last box, and of those that form a list with it.

    A list is an answer in several parts, or several guesses. An earlier box that the text takes back, or that holds an
    intermediate result, is left out. No box is left if the text takes back the last one and states another answer.
    """
    boxes = _boxes(text)
    if not boxes:
        return []
    retraction = _RETRACTION.search(text, boxes[-1].end)
    if retraction and _STATEMENT.search(text, retraction.end()):
        return []

    first = len(boxes) - 1
    while first > 0 and _are_listed(text, boxes[first - 1], boxes[first]):
        first -= 1
    listed = {box.contents: box for box in boxes[first:]}
    if len(listed) == 1:
        return list(listed)
    return [_variable_before(text, box) + box.contents for box in listed.values()]


def _boxes(text: str) -> list[Box]:
    """Returns the complete boxes in order. Of nested boxes it returns the innermost."""
    open_braces: list[re.Match[str]] = []
    boxes: list[Box] = []
    for brace in _BRACE.finditer(text):
        if brace["box"] or brace[0] == "{":
            open_braces.append(brace)
        elif brace[0] == "}" and open_braces:
            opening = open_braces.pop()
            holds_a_box = bool(boxes) and boxes[-1].start > opening.start()
            if opening["box"] and not holds_a_box:
                boxes.append(Box(opening.start(), brace.end(), text[opening.end() : brace.start()].strip()))
    return boxes


def _are_listed(text: str, earlier: Box, later: Box) -> bool:
    """Returns whether two consecutive boxes are items of one list, by the words between them."""
    between = text[earlier.end : later.start].lower()
    if len(between) > _LIST_GAP or not earlier.contents or _RETRACTION.search(between):
        return False
    if _HEDGE.search(between):
        return True
    if _CONCLUSION.search(between):
        return False
    words = _WORD.findall(between)
    if not _SENTENCE_END.search(between) or set(words) <= {"and", "text", "part"}:
        return True
    # Sentences are a list if each leads up to its box with the same words.
    words_before = _WORD.findall(text[max(0, earlier.start - _LIST_GAP) : earlier.start].lower())
    return words_before[-len(words) :] == words


def _variable_before(text: str, box: Box) -> str:
    r"""Returns the `x =` of `x = \boxed{2}`, which tells the parts of an answer apart."""
    match = _VARIABLE_BEFORE.search(text, max(0, box.start - 8), box.start)
    return match[0] if match and "=" not in box.contents else ""


def after_hashes(text: str) -> list[str]:
    """Returns the rest of the line after each `####` that is no Markdown heading."""
    lines = []
    next_section = 1
    for match in _HASHES.finditer(text):
        line = match["line"].strip()
        if _NUMBERED_TITLE.match(line) or _STARTS_WITH_WORD.match(line):
            continue
        is_last_line = match.end() >= len(text.rstrip())
        if line.rstrip(".):*") == str(next_section) and not is_last_line:
            next_section += 1
        lines.append(line)
    sections = next_section - 1
    if sections > 1:  # Bare numbers that count up from 1 are headings too.
        return lines[sections:]
    return lines


def after_statement(text: str) -> str | None:
    """Returns the text after the last "answer is" or "Answer:"."""
    statements = list(_STATEMENT.finditer(text))
    return text[statements[-1].end() :] if statements else None
