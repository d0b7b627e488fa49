import pytest

from rlray.envs.openenv.text import ActionError, ActionFormat, render_observation

MOVE = {"$ref": "#/$defs/Move"}


def actions(**fields):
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
    ],
)
def test_a_lone_field_is_read_from_plain_text(field, reply, value):
    assert actions(x=field).parse(reply) == {"x": value}


def test_richer_actions_are_read_from_json_amid_prose():
    format = actions(move=MOVE, to={"type": "object"})
    assert '"move"' in format.instruction and "metadata" not in format.instruction
    reply = '<think>{"move": "down"}</think>So {this}: ```json\n{"move": "up", "to": {"x": 1}}\n```'
    assert format.parse(reply) == {"move": "up", "to": {"x": 1}}


@pytest.mark.parametrize(
    ("field", "reply"),
    [({"type": "integer"}, "2.5"), ({"type": "integer"}, "<think>3"), (MOVE, "upwards"), ({"type": "array"}, "[1]")],
)
def test_anything_else_is_answered_with_the_instruction(field, reply):
    with pytest.raises(ActionError, match="Reply with"):
        actions(x=field).parse(reply)


def test_observations_read_plainly_without_empty_or_bookkeeping_fields():
    assert render_observation({"text": "Hi", "hint": "", "metadata": {"answer": 4}}) == "Hi"
    assert render_observation({"board": [[0, 1]], "lives": 0, "won": False}) == "board: [[0, 1]]\nlives: 0\nwon: false"
