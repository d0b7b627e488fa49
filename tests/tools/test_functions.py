"""Python functions as tools, and the settings of all tools."""

import asyncio

import pytest
from pydantic import ValidationError

from rlray.config import ToolSettings
from rlray.data.history import Message, ToolCall
from rlray.errors import TaskError, UserError
from tests.patience import SHORT_TIMEOUT
from tests.tools.kit import FUNCTIONS, call, started

ALL = [f"{FUNCTIONS}:{name}" for name in ("add", "visit", "fault")]


@pytest.fixture(scope="module")
async def toolbox():
    async with started(*ALL, tool_max_chars=100) as tools, tools.open() as toolbox:
        yield toolbox


def test_the_schema_comes_from_the_signature_and_the_docstring(toolbox):
    add, visit, _ = (schema["function"] for schema in toolbox.schemas)
    assert add["name"] == "add"
    assert add["description"] == "Adds two numbers."
    assert add["parameters"]["required"] == ["a"]
    assert add["parameters"]["properties"]["b"] == {"type": "integer", "default": 1, "description": "The second."}
    assert visit["parameters"]["properties"]["place"]["properties"]["title"] == {"type": "string"}
    assert "$" not in str(visit)


async def test_results_answer_their_calls_in_order(toolbox):
    calls = (ToolCall("add", '{"a": 2}', "x"), ToolCall("visit", {"place": {"title": "Köln"}}, "y"))
    results = await toolbox.answer(Message("assistant", tool_calls=calls))
    assert [(result.role, result.extra["tool_call_id"], result.content) for result in results] == [
        ("tool", "x", "3"),
        ("tool", "y", '{"at":"Köln","by":"foot"}'),
    ]


async def test_the_model_is_told_what_its_call_got_wrong(toolbox):
    assert (await call(toolbox, "add", a="two")).startswith("Error: a: Input should be a valid integer")
    assert await call(toolbox, "add", a=1, c=2) == "Error: c: Unexpected keyword argument"
    assert await call(toolbox, "fault", kind="odd") == "Error: KeyError: 'odd'"
    assert await call(toolbox, "sub") == "Error: there is no tool named 'sub'"
    result = await toolbox.call(ToolCall("add", "[1]"))
    assert "JSON object" in result.content


async def test_only_the_first_32_calls_of_a_reply_are_run(toolbox):
    results = await toolbox.answer(Message("assistant", tool_calls=(ToolCall("add", {"a": 1}),) * 33))
    assert results[31].content == "2"
    assert "first 32 calls" in results[32].content


async def test_a_long_result_loses_its_middle_and_can_be_tokenized(toolbox):
    assert await call(toolbox, "fault", kind="long") == f"start{'?' * 45}\n[908 characters left out]\n{'?' * 47}end"


@pytest.mark.parametrize(("kind", "cause"), [("exit", "ended with status 3"), ("offline", "the index is down")])
async def test_a_broken_tool_fails_the_episode(toolbox, kind, cause):
    with pytest.raises(TaskError, match=cause):
        await call(toolbox, "fault", kind=kind)
    assert await call(toolbox, "add", a=1) == "2"


async def test_a_hanging_call_is_killed_and_the_next_call_gets_its_slot():
    async with started(*ALL, tool_timeout=SHORT_TIMEOUT, tool_workers=1) as tools, tools.open() as toolbox:
        hanging = asyncio.create_task(call(toolbox, "fault", kind="hang"))
        queued = asyncio.create_task(call(toolbox, "add", a=1))
        results = [await finished for finished in asyncio.as_completed([hanging, queued])]
    assert results == [f"Error: the call took more than {SHORT_TIMEOUT} s and was stopped", "2"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["missing"], "env.tools: .* missing"),
        (["add", "add"], "two tools are named add"),
        (["by_position"], "all its arguments by name"),
        (["opaque"], "no JSON schema"),
    ],
)
async def test_a_function_that_cannot_be_a_tool_is_refused(names, message):
    with pytest.raises(UserError, match=message):
        async with started(*(f"{FUNCTIONS}:{name}" for name in names)):
            pass


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        ("bash", "tools.0: write python"),
        ({"type": "python", "memory": 1}, "memory is none of them"),
        ({"type": "python", "sandbox": False}, "tools.0.sandbox: Input should be 'bubblewrap' or 'none'"),
        ({"command": ["a"], "url": "http://a"}, "either a command or a url"),
        ({"url": "http://a/mcp?key=hunter2"}, "no credentials"),
        ({"url": "http://a", "headers": {"Authorization": "hunter2"}}, "should name a variable"),
    ],
)
def test_a_wrong_setting_is_named_without_its_value(tool, message):
    with pytest.raises(ValidationError) as raised:
        ToolSettings(tools=[tool])
    (error,) = raised.value.errors()
    assert message in error["msg"]
    assert "hunter2" not in error["msg"]


def test_settings_survive_being_saved():
    settings = ToolSettings(tools=["python", "a.py:f", {"command": ["a"], "variables": {"KEY": "${MINE}"}}])
    assert ToolSettings(**settings.model_dump(mode="json")) == settings
    assert settings.secrets == ["MINE"]
