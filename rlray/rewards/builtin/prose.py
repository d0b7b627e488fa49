"""Counts words and sentences, and detects languages, for the IFEval instructions.

IFEval's own checker counts with NLTK's English models, which have to be downloaded. These rules imitate them.
"""

import re
from functools import lru_cache

import langdetect

langdetect.DetectorFactory.seed = 0  # It samples n-grams, and would otherwise judge one text differently each time.

_ABBREVIATIONS = re.compile(
    r"mr|mrs|ms|dr|prof|st|jr|sr|gen|col|lt|sen|rep|inc|corp|co|ltd|bros|vs|ft|ave"
    r"|jan|feb|aug|sep|sept|oct|nov|dec|a\.m|p\.m|u\.s|u\.s\.a|u\.k|u\.n|d\.c|n\.y|l\.a|ph\.d"
)
# The words whose capital shows a new sentence after an abbreviation or an ellipsis.
_OPENERS = re.compile(r"(The|This|These|There|It|He|They|I|In|If|But|Yet|So|When|While|However|Some|Many|Most)\b")
# A possible end of a sentence: `.`, `?` or `!` before white space or a closing mark. The match includes closing quotes
# and brackets, which belong to that sentence.
_STOP = re.compile(r"""(?<![.?!])([.?!]++)(?:\s*["')\]}]+(?=\s|$)|(?=[\s"')\]}*:;@(\[{]))\s*""")
_LAST_WORD = re.compile(r"""[^\s"(\[{*]*\Z""")
_WORD_BREAK = re.compile(r"""[\s;@#$%&?!*()\[\]{}<>"`“”«»\u2018\u2019\u2012-\u2015]|[,:](?!\d)|--|\.{2,}""")
# The position at which a contraction splits in two, as in do|n't and can|not.
_CLITIC = re.compile(r"(?<=\w)(?=(?:n't|'(?:s|m|d|ll|re|ve))\.?$)|(?<=^can)(?=not\.?$)", re.IGNORECASE)


def count_words(text: str) -> int:
    return len(re.findall(r"\w+", text))


def count_capital_words(text: str) -> int:
    """Counts the words in capital letters. A hyphenated word is one, and a contraction is two."""
    count = 0
    for word in _WORD_BREAK.split(text):
        count += sum(piece.isupper() for piece in _CLITIC.split(word))
    return count


def count_sentences(text: str) -> int:
    """Counts sentences. Only `.`, `?` and `!` end one; a line break does not."""
    text = text.strip()
    if not text:
        return 0
    inner_stops = (stop for stop in _STOP.finditer(text) if stop.end() < len(text))
    return 1 + sum(_ends_sentence(text, stop) for stop in inner_stops)


def _ends_sentence(text: str, stop: re.Match[str]) -> bool:
    """Returns whether a new sentence starts after this match of `_STOP`."""
    marks = stop[1]
    if "?" in marks or "!" in marks:
        return True
    preceding = text[max(0, stop.start() - 32) : stop.start()]
    following = text[stop.end() : stop.end() + 16]
    last_word = _LAST_WORD.search(preceding)
    word = last_word[0].lower() if last_word else ""

    is_ellipsis = len(marks) > 1
    is_initial = len(word) == 1 and word.isalpha()
    if is_ellipsis or is_initial or _ABBREVIATIONS.fullmatch(word):
        return bool(_OPENERS.match(following))
    if re.fullmatch(r"-?\d[\d,.-]*", word):  # "1. Wash" is two sentences, and "1. wash" is one.
        return not (following[0].islower() or following[0] in ";:,")
    return True


def is_in_language(text: str, language: str) -> bool:
    """Returns whether the text is in this language. A text without letters passes, as in the paper's checker."""
    detected = _detect_language(text)
    if detected is None:
        return True
    without_region = detected.partition("-")[0]  # Chinese is detected as zh-cn or zh-tw.
    return language in (detected, without_region)


@lru_cache(maxsize=64)
def _detect_language(text: str) -> str | None:
    try:
        return str(langdetect.detect(text))
    except langdetect.LangDetectException:
        return None
