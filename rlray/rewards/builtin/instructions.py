"""IFEval's 25 kinds of instruction. Each check takes the reply, and the task's kwargs under their published names.

They keep the quirks of the paper's checker, such as finding a keyword inside a longer word, so that scores compare.
"""

import json
import re
from collections.abc import Callable
from typing import Literal

from pydantic import PositiveInt

from rlray.rewards.builtin.prose import count_capital_words, count_sentences, count_words, is_in_language

Relation = Literal["less than", "at least"]


def _compare(count: int, relation: Relation, bound: int) -> bool:
    if relation == "less than":
        return count < bound
    return count >= bound


def _split_at_dividers(text: str, divider: str) -> list[str] | None:
    """Returns the pieces between dividers, or None if two dividers are in a row. One may open or close the text."""
    pieces = [piece.strip() for piece in text.split(divider)]
    if not all(pieces[1:-1]):
        return None
    return [piece for piece in pieces if piece]


def has_keywords(text: str, keywords: list[str]) -> bool:
    return all(re.search(re.escape(keyword), text, re.IGNORECASE) for keyword in keywords)


def keyword_frequency(text: str, keyword: str, relation: Relation, frequency: int) -> bool:
    occurrences = re.findall(re.escape(keyword.strip()), text, re.IGNORECASE)
    return _compare(len(occurrences), relation, frequency)


def avoids_words(text: str, forbidden_words: list[str]) -> bool:
    return not any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE) for word in forbidden_words)


def letter_frequency(text: str, letter: str, let_relation: Relation, let_frequency: int) -> bool:
    return _compare(text.lower().count(letter.lower()), let_relation, let_frequency)


def sentence_count(text: str, relation: Relation, num_sentences: int) -> bool:
    return _compare(count_sentences(text), relation, num_sentences)


def paragraph_count(text: str, num_paragraphs: int) -> bool:
    paragraphs = _split_at_dividers(text, "***")
    return paragraphs is not None and len(paragraphs) == num_paragraphs


def word_count(text: str, relation: Relation, num_words: int) -> bool:
    return _compare(count_words(text), relation, num_words)


def paragraph_starts_with(text: str, num_paragraphs: int, nth_paragraph: PositiveInt, first_word: str) -> bool:
    # An empty paragraph is not counted, but it does take up a position.
    paragraphs = [paragraph.split() for paragraph in text.split("\n\n")]
    count = sum(1 for words in paragraphs if words)
    if count != num_paragraphs or nth_paragraph > num_paragraphs:
        return False
    words = paragraphs[nth_paragraph - 1]
    if not words:
        return False
    unquoted = words[0].lstrip("'").lstrip('"')
    before_punctuation = re.split("[.,?!'\"]", unquoted)[0]
    return before_punctuation.lower() == first_word.lower()


def has_placeholders(text: str, num_placeholders: int) -> bool:
    return len(re.findall(r"\[[^\[\]\n]*\]", text)) >= num_placeholders


def has_postscript(text: str, postscript_marker: str) -> bool:
    marker = postscript_marker.strip()
    with_optional_spaces = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}
    pattern = with_optional_spaces.get(marker, re.escape(marker.lower()))
    return bool(re.search(pattern, text.lower()))


def bullet_count(text: str, num_bullets: int) -> bool:
    asterisk_bullets = re.findall(r"^[^\S\n]*\*[^*].*", text, re.MULTILINE)
    hyphen_bullets = re.findall(r"^[^\S\n]*-", text, re.MULTILINE)
    return len(asterisk_bullets) + len(hyphen_bullets) == num_bullets


def gives_fixed_answer(text: str) -> bool:
    return bool(re.search(r"My answer is (yes|no|maybe)\.", text))


def has_highlights(text: str, num_highlights: int) -> bool:
    italic = re.findall(r"\*([^\n*]*)\*", text)
    bold = re.findall(r"\*\*([^\n*]*)\*\*", text)
    highlights = [span for span in italic + bold if span.strip()]
    return len(highlights) >= num_highlights


def has_sections(text: str, section_spliter: str, num_sections: int) -> bool:
    label = re.escape(section_spliter.strip())
    headings = re.findall(rf"{label}\s?\d+", text)
    return len(headings) >= num_sections


def is_json(text: str) -> bool:
    body = re.sub(r"\A```(json|Json|JSON)?", "", text.strip()).removesuffix("```")
    try:
        json.loads(body.strip())
    except (ValueError, RecursionError):
        return False
    return True


def has_title(text: str) -> bool:
    return any(title.lstrip("<").rstrip(">").strip() for title in re.findall("<<.+>>", text))


def gives_two_responses(text: str) -> bool:
    responses = _split_at_dividers(text, "******")
    if responses is None or len(responses) != 2:
        return False
    return responses[0] != responses[1]


def repeats_prompt(text: str, prompt_to_repeat: str) -> bool:
    return text.strip().lower().startswith(prompt_to_repeat.strip().lower())


def ends_with(text: str, end_phrase: str) -> bool:
    return text.strip().strip('"').lower().endswith(end_phrase.strip().lower())


def is_quoted(text: str) -> bool:
    return bool(re.fullmatch('".*"', text.strip(), re.DOTALL))


def capital_word_frequency(text: str, capital_relation: Relation, capital_frequency: int) -> bool:
    return _compare(count_capital_words(text), capital_relation, capital_frequency)


def is_capital_english(text: str) -> bool:
    return text.isupper() and is_in_language(text, "en")


def is_lowercase_english(text: str) -> bool:
    return text.islower() and is_in_language(text, "en")


def has_no_comma(text: str) -> bool:
    return "," not in text


KINDS: dict[str, Callable[..., bool]] = {
    "keywords:existence": has_keywords,
    "keywords:frequency": keyword_frequency,
    "keywords:forbidden_words": avoids_words,
    "keywords:letter_frequency": letter_frequency,
    "language:response_language": is_in_language,
    "length_constraints:number_sentences": sentence_count,
    "length_constraints:number_paragraphs": paragraph_count,
    "length_constraints:number_words": word_count,
    "length_constraints:nth_paragraph_first_word": paragraph_starts_with,
    "detectable_content:number_placeholders": has_placeholders,
    "detectable_content:postscript": has_postscript,
    "detectable_format:number_bullet_lists": bullet_count,
    "detectable_format:constrained_response": gives_fixed_answer,
    "detectable_format:number_highlighted_sections": has_highlights,
    "detectable_format:multiple_sections": has_sections,
    "detectable_format:json_format": is_json,
    "detectable_format:title": has_title,
    "combination:two_responses": gives_two_responses,
    "combination:repeat_prompt": repeats_prompt,
    "startend:end_checker": ends_with,
    "startend:quotation": is_quoted,
    "change_case:capital_word_frequency": capital_word_frequency,
    "change_case:english_capital": is_capital_english,
    "change_case:english_lowercase": is_lowercase_english,
    "punctuation:no_comma": has_no_comma,
}
