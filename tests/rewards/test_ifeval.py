"""The built-in reward `ifeval`."""

import langdetect
import pytest

from rlray import UserError
from rlray.rewards.builtin.ifeval import IfEval
from rlray.rewards.builtin.instructions import KINDS
from rlray.rewards.builtin.prose import count_capital_words, count_sentences

ENGLISH = "The weather is very nice today, and we are going for a walk."
GERMAN = "Das Wetter ist heute sehr schön, und wir gehen spazieren."
# Each kind's kwargs, replies that pass, and replies that fail.
CASES = {
    "keywords:existence": ({"keywords": ["cat", "c++"]}, ["Cats like C++"], ["cat c"]),
    "keywords:frequency": ({"keyword": "cat", "relation": "at least", "frequency": 2}, ["Cat, cats"], ["cat"]),
    "keywords:forbidden_words": ({"forbidden_words": ["cat", "dog"]}, ["cats"], ["A Dog."]),
    "keywords:letter_frequency": ({"letter": "#", "let_relation": "less than", "let_frequency": 2}, ["#a"], ["#a #b"]),
    "language:response_language": ({"language": "de"}, [GERMAN, "123"], [ENGLISH]),
    "length_constraints:number_sentences": ({"relation": "less than", "num_sentences": 2}, ["Go on."], ["Go. On."]),
    "length_constraints:number_paragraphs": (
        {"num_paragraphs": 2},
        ["a\n***\nb", "*** a *** b ***"],
        ["a\n\nb", "a *** *** b", "a *** b *** c"],
    ),
    "length_constraints:number_words": ({"relation": "at least", "num_words": 3.0}, ["it's here"], ["is - here"]),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "Elm"},
        ['a\n\n"ELM, oak"'],
        ["a\n\nElms", "a\n\nelm\n\nc", "a\n\n\n\nelm", "elm"],
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, ["[a] []"], ["[a] [b\n]"]),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, ["Bye\np. s. hi"], ["PS hi", "P.S hi"]),
    "detectable_format:number_bullet_lists": (
        {"num_bullets": 2},
        ["**T**\n* a\n  - b"],
        ["* a", "* a\n* b\n---", "1. a\n2. b"],
    ),
    "detectable_format:constrained_response": ({}, ["Well. My answer is maybe."], ["my answer is yes."]),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, ["*a* **b**"], ["**a**", "*a* * *"]),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Day", "num_sections": 2},
        ["Day 1 a Day2 b"],
        ["Day 1 a DAY 2", "Day 1 a Day two"],
    ),
    "detectable_format:json_format": ({}, ['```json\n{"a": 1}\n```', "[]"], ["Here: {}", "[" * 9999]),
    "detectable_format:title": ({}, ["<<A>> b"], ["<< >>", "<<A\n>>"]),
    "combination:two_responses": ({}, ["a\n******\nb"], ["a ****** a", "a", "a ****** ****** b"]),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi. "}, [" say hi. Hi!"], ["Sure. Say hi."]),
    "startend:end_checker": ({"end_phrase": "Peace!"}, ['"Bye. peace!"\n'], ["Peace! Bye."]),
    "startend:quotation": ({}, [' "a\nb" '], ['"', '"a" b']),
    "change_case:capital_word_frequency": (
        {"capital_relation": "at least", "capital_frequency": 2},
        ["I say NO."],
        ["WELL-KNOWN Name"],
    ),
    "change_case:english_capital": ({}, [ENGLISH.upper()], [ENGLISH, GERMAN.upper()]),
    "change_case:english_lowercase": ({}, [ENGLISH.lower()], [ENGLISH, GERMAN.lower()]),
    "punctuation:no_comma": ({}, ["a b"], ["a, b"]),
}


def score(reply, kinds, kwargs, **options):
    return IfEval(**options)([reply], [kinds], [kwargs])[0]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_instruction_tells_passing_replies_from_failing_ones(kind):
    kwargs, passing, failing = CASES[kind]
    assert len(KINDS) == 25
    for reply in [*passing, *failing, " \n"]:
        assert score(reply, [kind], [kwargs])["prompt_strict"] == (reply in passing), reply


@pytest.mark.parametrize("before", ["", "Sure:\n"])
@pytest.mark.parametrize("after", ["", "\nBye."])
@pytest.mark.parametrize("stars", ["", "**"])
def test_the_loose_check_overlooks_a_first_line_a_last_line_and_asterisks(before, after, stars):
    result = score(f'{before}{stars}"a"{stars}{after}', ["startend:quotation"], [{}])
    is_bare = not (before or after or stars)
    assert result["prompt_strict"] == is_bare
    assert result["prompt_loose"] is True


def test_all_four_parts_are_reported_and_the_option_picks_the_reward():
    task = ("Well, yes:\n<<A>>", ["punctuation:no_comma", "detectable_format:title"], [{}, None])
    parts = {"prompt_strict": 0, "prompt_loose": 1, "instruction_strict": 0.5, "instruction_loose": 1}
    assert score(*task) == parts | {"reward": 0}
    assert score(*task, part="instruction_strict") == parts | {"reward": 0.5}


@pytest.mark.parametrize(
    ("reply", "passes"),
    [("<think>a, b</think>\n\nc", 1), ("a, b</think>c", 1), ("<think>a</think>", 0), ("<think>a", 0), ("a, b", 0)],
)
def test_a_think_block_is_ignored_and_an_empty_reply_fails(reply, passes):
    result = score(reply, '["punctuation:no_comma"]', '[{"num_words": null}]')
    assert set(result.values()) == {passes}


@pytest.mark.parametrize(
    ("kinds", "kwargs", "message"),
    [
        (["punctuation:no_dash"], [{}], "no instruction 'punctuation:no_dash'"),
        (["startend:end_checker"], [{"end_phrase": None}], "end_phrase: Missing"),
        (["length_constraints:number_words"], [{"relation": "about", "num_words": 3}], "relation: .*'at least'"),
        (["punctuation:no_comma"], [{}, {}], "1 instructions, and kwargs for 2"),
        ([], [], "'instruction_id_list' should be a list"),
    ],
)
def test_a_malformed_task_is_an_error_whatever_the_reply(kinds, kwargs, message):
    with pytest.raises(UserError, match=message):
        score("", kinds, kwargs)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("Dr. J. Doe paid $3.50 at a.com. Why?! No idea", 3),
        ('She said "Go." He went... slowly.', 2),
        ("It is in the U.S. The rest is not.", 2),
        ("1. Wash\n2. Dry", 3),
        ("A title\n\nA line", 1),
        ('"\nHello.\n"', 1),
        pytest.param("So" + "." * 10**6 + "on", 1, id="a reply stuck on one token"),
    ],
)
def test_sentences_are_counted(text, count):
    assert count_sentences(text) == count


def test_a_contraction_is_two_words():
    assert count_capital_words("I'm sure: DON'T go,NOW") == 4


def test_language_detection_is_deterministic_for_an_ambiguous_text():
    assert len({langdetect.detect("Otec matka syn.") for _ in range(30)}) == 1
