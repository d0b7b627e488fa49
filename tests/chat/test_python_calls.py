"""Tool calls in Python's syntax."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlray.chat.python_calls import read_calls, write_calls
from rlray.data.history import ToolCall

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("f()", {}),
        ("[f(a=1, b = -2.5,),]", {"a": 1, "b": -2.5}),
        ("f(a=true, b=None, c=[null, False, 'true'])", {"a": True, "b": None, "c": [None, False, "true"]}),
        ("f(from='a', max-size=1)", {"from": "a", "max-size": 1}),
        ("f(a='), b=\"(', b={'c': (1, ']')})", {"a": '), b="(', "b": {"c": [1, "]"]}}),
        ("f(a='one\ntwo\\nthree \\d')", {"a": "one\ntwo\nthree \\d"}),
        ('f(a="""say "hi"\n""")', {"a": 'say "hi"\n'}),
        ('f(a="\\/\\ud83d\\ude00")', {"a": "/\U0001f600"}),
    ],
)
def test_values_are_read_as_python_or_json(text, arguments):
    assert read_calls(text) == [{"name": "f", "arguments": arguments}]


@pytest.mark.parametrize("text", ["get-time()\nfiles.read(a=1)", "[get-time(), files.read(a=1)]"])
def test_calls_come_as_lines_or_as_a_list(text):
    assert [call["name"] for call in read_calls(text)] == ["get-time", "files.read"]


@pytest.mark.parametrize(
    "text",
    ["f", "f(1)", "f(a=)", "f(a=1", "f(a=1, a=2)", "f(a=b)", "f(a=g())", "f(a={1})", "f(a='it's')", "f() and", "[f()"],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError):
        read_calls(text)


@settings(derandomize=True, database=None, max_examples=40, deadline=None)
@given(VALUES)
def test_any_value_is_read_back_from_json_and_from_python(value):
    expected = [{"name": "f", "arguments": {"a": value}}]
    assert read_calls(write_calls([ToolCall("f", {"a": value})])) == expected
    assert read_calls(f"f(a={value!r})") == expected
