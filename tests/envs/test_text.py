"""Reading actions from replies, and rendering observations as text. No server is needed."""

import json

import pytest

from rlray.config import OpenEnvConfig
from rlray.data.thinking import after_thinking
from rlray.envs.openenv.actions import ActionError, ActionFormat
from rlray.envs.openenv.client import parse_reply
from rlray.envs.openenv.env import tool_result_text
from rlray.envs.openenv.observations import render_observation
from rlray.errors import TaskError

MOVE = {"$ref": "#/$defs/Move"}


def format_of(**fields):
    """Returns the ActionFormat of an action with these fields, beside the `metadata` that every action has."""
    definitions = {"Move": {"enum": ["up", "down", "up left"], "type": "string"}}
    return ActionFormat({"properties": {"metadata": {"type": "object"}, **fields}, "$defs": definitions})


@pytest.mark.parametrize(
    ("field", "reply", "value"),
    [
        ({"type": "string"}, " hello\n", "hello"),
        ({"type": "string"}, "hm</think>hello", "hello"),
        ({"type": "string"}, "<think>never closed", ""),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "Not 3 but -1,200.", -1200),
        ({"type": "integer"}, "column 4.0", 4),
        ({"type": "number"}, "about .5", 0.5),
        ({"type": "boolean"}, "False!", False),
        (MOVE, "Not down. UP.", "up"),
        (MOVE, "up left", "up left"),
        ({"type": "integer"}, 'I play {"x": 3}, not 4', 3),
        ({"type": "string"}, '```json\n{"x": "e2e4"}\n```', "e2e4"),
        ({"type": "string"}, 'print({"x": 1})', 'print({"x": 1})'),
    ],
)
def test_an_action_with_one_field_is_read_from_plain_text(field, reply, value):
    assert format_of(x=field).parse(after_thinking(reply).strip()) == {"x": value}


def test_richer_actions_are_read_from_json_amid_prose():
    action_format = format_of(move=MOVE, to={"type": "object"})
    assert '"move"' in action_format.instruction
    assert "metadata" not in action_format.instruction
    reply = '<think>{"move": "down"}</think>So {this}: ```json\n{"move": "up", "to": {"x": 1}}\n```'
    assert action_format.parse(after_thinking(reply).strip()) == {"move": "up", "to": {"x": 1}}


@pytest.mark.parametrize(
    ("field", "reply"),
    [({"type": "integer"}, "2.5"), ({"type": "integer"}, "<think>3"), (MOVE, "upwards"), ({"type": "array"}, "[1]")],
)
def test_an_unreadable_reply_is_answered_with_the_instruction(field, reply):
    with pytest.raises(ActionError, match="Reply with"):
        format_of(x=field).parse(after_thinking(reply).strip())


def test_the_instruction_has_bounds_and_the_description_and_leaves_out_constants():
    action_format = format_of(
        kind={"const": "drop", "default": "drop"}, x={"type": "integer", "maximum": 6, "description": "Column."}
    )
    assert action_format.instruction == "Reply with your x, as a whole number, at most 6 (Column)."


def test_the_instruction_names_a_text_field_unless_it_is_the_reply_itself():
    assert format_of(move={"type": "string"}).instruction == "Reply with your move only."
    assert format_of(text={"type": "string"}).instruction == ""
    docstring = 'A move.\n\nAttributes:\n    move: In UCI, such as "e2e4".\n    other: Not this.'
    chess = ActionFormat({"description": docstring, "properties": {"move": {"type": "string"}}})
    assert chess.instruction == 'Reply with your move only (In UCI, such as "e2e4").'


CODE = "seen = {}\nif True:\n    print({'code': 1}, '```')"


@pytest.mark.parametrize("others", [{}, {"is_final": {"type": "boolean", "default": False}}])
@pytest.mark.parametrize(
    "reply",
    [
        f"```python\n{CODE}\n```",
        f"First a draft:\n```\nx\n```\nI will run this: ```py\n{CODE}\n```\nDone.",
        f"```python\n{CODE}",
        f"```json\n{json.dumps({'code': CODE})}\n```",
        json.dumps({"code": CODE}),
    ],
)
def test_fenced_code_is_unwrapped_for_a_code_field(others, reply):
    assert format_of(code={"type": "string"}, **others).parse(reply) == {"code": CODE}


def test_braces_in_code_are_no_empty_action():
    assert format_of(code={"type": "string"}).parse(CODE) == {"code": CODE}
    repl = format_of(code={"type": "string"}, is_final={"type": "boolean"})
    with pytest.raises(ActionError):
        repl.parse("seen = {}")
    assert repl.parse('{"is_final": true} and then seen = {}') == {"is_final": True}
    assert repl.parse("{}") == {}


def test_a_fence_stays_in_a_text_that_is_not_code():
    assert format_of(message={"type": "string"}).parse("```\na\n```") == {"message": "```\na\n```"}


def test_a_bare_value_will_do_where_the_other_fields_are_optional():
    action_format = ActionFormat(
        {"properties": {"id": {"type": "integer"}, "game": {"type": "string"}}, "required": ["id"]}
    )
    assert action_format.parse("2") == {"id": 2}
    assert action_format.parse('{"id": 1, "game": "go"}') == {"id": 1, "game": "go"}


@pytest.mark.parametrize(
    ("field", "reply", "pieces"),
    [
        (MOVE, "Going up, my 2 moves:\n1. Up\n2. up left", ["up", "up left"]),
        (MOVE, '["up", "down"]', ["up", "down"]),
        (MOVE, "up down, jump, up", ["up", "down", " jump", "up"]),
        ({"type": "integer"}, "1,200; -3 4", ["1", "200", "-3", "4"]),
        ({"type": "string"}, "go north, quickly\n\nopen door", ["go north, quickly", "open door"]),
        ({"type": "array"}, 'First {"x": [1]}, then {"x": []}', ['{"x": [1]}', '{"x": []}']),
    ],
)
def test_a_reply_is_split_into_actions(field, reply, pieces):
    assert format_of(x=field).split(reply) == pieces


def render(fields, previous=None, **settings):
    return render_observation(OpenEnvConfig(url="http://127.0.0.1", **settings), fields, previous or {})


def test_observations_read_plainly_without_empty_or_reward_fields():
    assert render({"text": "Hi", "hint": "", "metadata": {"answer": 4}, "info": {"reward_signals": {"a": 1}}}) == "Hi"
    assert render({"board": [[0], [1]], "lives": 0, "won": False}) == "board:\n[0]\n[1]\nlives: 0\nwon: false"


def test_the_user_can_choose_observation_fields_or_give_a_template():
    fields = {"text": "{{lives}}", "lives": 0, "metadata": {"hints": ["a", "b"]}}
    assert render(fields, observation_fields=["metadata.hints.-1", "lives"]) == "metadata.hints.-1: b\nlives: 0"
    assert render(fields, observation_template="{{text}} ({{ lives }} left{{absent}})") == "{{lives}} (0 left)"


def dialogue(*texts):
    return [{"sender_id": -1, "content": text} for text in texts]


@pytest.mark.parametrize(
    ("before", "now", "shown"),
    [
        ({"text": "Guess\n"}, {"text": "Guess\nToo low"}, "Too low"),
        ({"text": "Guess."}, {"text": "Guess. Too low."}, "Too low."),
        ({"messages": dialogue("Guess")}, {"messages": dialogue("Guess", "Too low")}, "Too low"),
        ({"messages": dialogue("Guess")}, {"messages": dialogue("Guess\nToo low")}, "Too low"),
        ({"history": ["a"]}, {"history": ["a", "b"]}, 'history: ["b"]'),
        ({"rules": "r" * 300, "at": 1}, {"rules": "r" * 300, "at": 2}, "at: 2"),
        ({"word": "ca"}, {"word": "cat"}, "cat"),
        ({"legal": ["a"]}, {"legal": ["a", "b"]}, 'legal: ["a", "b"]'),
        ({"text": "No."}, {"text": "No."}, "No."),
    ],
)
def test_of_a_transcript_only_the_new_part_is_shown_but_other_values_stay_intact(before, now, shown):
    assert render(now, before) == shown


def test_half_a_surrogate_pair_from_the_server_is_replaced():
    reply = r'{"type": "observation", "data": {"a": "\uD83D", "b": "\ud83d\ude00"}}'
    assert parse_reply(reply) == {"a": "?", "b": "😀"}


def test_a_tool_that_the_server_cannot_reach_fails_the_episode_and_is_not_told_to_the_model():
    assert tool_result_text({"error": {"error_type": "timeout", "message": "too slow"}}) == "Error: too slow"
    with pytest.raises(TaskError, match="could not reach"):
        tool_result_text({"error": {"error_type": "transport_error", "message": "gone"}})


@pytest.mark.parametrize(
    ("reply", "choice"),
    [("B, as a whale is a mammal", "B"), ("C. I'd say so", "C"), ("A is wrong, so d", "D"), ("a then", "A")],
)
def test_a_letter_that_is_part_of_prose_is_not_read_as_a_choice(reply, choice):
    assert ActionFormat({"properties": {"pick": {"enum": list("ABCD")}}}).parse(reply) == {"pick": choice}
