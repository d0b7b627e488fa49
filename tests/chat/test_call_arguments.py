"""A tool call's arguments arrive as the model wrote them, or the call is malformed. They are never changed."""

import json

import pytest

from rlray.chat import call_formats
from rlray.chat.reasoning import TAGS
from rlray.chat.tool_calls import CallParser

PARAMETERS = {"properties": {"path": {"type": "string"}, "text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": PARAMETERS}}]
DSML = "\uff5cDSML\uff5c"
# A format, the text around a call's arguments, and the text before and after one value.
TAGGED = [
    (
        call_formats.QWEN_XML,
        "<tool_call>\n<function=write>\n{}</function>\n</tool_call>",
        "<parameter={}>\n",
        "\n</parameter>\n",
    ),
    (call_formats.GLM, "<tool_call>write{}</tool_call>", "<arg_key>{}</arg_key><arg_value>", "</arg_value>"),
    (
        call_formats.DEEPSEEK_V4,
        f'<{DSML}invoke name="write">\n{{}}</{DSML}invoke>',
        f'<{DSML}parameter name="{{}}">',
        f"</{DSML}parameter>\n",
    ),
]


def parse(call_format, text):
    return CallParser(call_format, TAGS).parse(text, TOOLS)


@pytest.mark.parametrize(("call_format", "call", "opening", "closing"), TAGGED)
def test_a_closing_tag_inside_a_value_is_part_of_it(call_format, call, opening, closing):
    value = f"a {closing.strip()} b"
    arguments = opening.format("text") + value + closing + opening.format("path") + value + closing
    assert parse(call_format, call.format(arguments)).calls[0].arguments == {"text": value, "path": value}


@pytest.mark.parametrize(("call_format", "call", "opening", "closing"), TAGGED)
def test_an_argument_that_is_not_closed_or_is_repeated_makes_the_call_malformed(call_format, call, opening, closing):
    path = opening.format("path") + "a.txt"
    text = opening.format("text") + "hello"
    for arguments in (f"{path}\n{text}{closing}", path + closing + text, path + closing + path + closing):
        parsed = parse(call_format, call.format(arguments))
        assert parsed.calls == ()
        assert parsed.problem


@pytest.mark.parametrize(
    ("call_format", "call"),
    [
        (call_formats.HERMES, '<tool_call>\n{{"name": "write", "arguments": {}}}\n</tool_call>'),
        (call_formats.MISTRAL, "[TOOL_CALLS]write[ARGS]{}"),
        (call_formats.MISTRAL_LIST, '[TOOL_CALLS][{{"name": "write", "arguments": {}}}]'),
        (call_formats.HARMONY, "<|channel|>commentary to=functions.write<|message|>{}<|call|>"),
    ],
)
def test_nothing_in_a_json_string_ends_a_call(call_format, call):
    arguments = {"text": 'Write "<tool_call></tool_call>", \\</think>, [TOOL_CALLS] or <|call|>.\\'}
    parsed = parse(call_format, "Twice. " + 2 * call.format(json.dumps(arguments)))
    assert [each.arguments for each in parsed.calls] == [arguments, arguments]
    assert parsed.text == "Twice. "
