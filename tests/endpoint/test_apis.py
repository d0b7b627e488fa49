"""The real `openai` and `anthropic` clients against the endpoint."""

import asyncio
import json

import anthropic
import openai
import pytest
import requests

from rlray.endpoint import server
from rlray.errors import WeightsError
from tests.endpoint.serving import Says, call_text, run_agent
from tests.patience import SHORT_TIMEOUT

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}, "required": ["a"]}
FUNCTION = {"name": "look", "description": "Looks.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
QUESTION = [{"role": "user", "content": "Hi"}]
TWO_CALLS = "<think>\nHm.\n</think>\n\n" + call_text("look", '{"b":"é","a":1}') + "\n" + call_text("look", '{"a":2}')
ANSWER = "<think>\nSo.\n</think>\n\nDone."
streams = pytest.mark.parametrize("stream", [False, True])


def openai_client(llm, **options):
    return openai.AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key, _strict_response_validation=True, **options)


def anthropic_client(llm):
    root = llm.base_url.removesuffix("/v1")
    return anthropic.AsyncAnthropic(base_url=root, api_key=llm.api_key, _strict_response_validation=True)


async def complete(llm, messages=QUESTION, stream=False, **options):
    completions = openai_client(llm).chat.completions
    if not stream:
        return await completions.create(model="gpt-any", messages=messages, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await completions.create(model="gpt-any", messages=messages, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


async def respond(llm, stream, **options):
    responses = openai_client(llm).responses
    if not stream:
        return await responses.create(model="gpt-any", **options)
    async with responses.stream(model="gpt-any", **options) as events:
        return await events.get_final_response()


async def message(llm, messages=QUESTION, stream=False, **options):
    api = anthropic_client(llm).messages
    options = {"model": "claude-any", "messages": messages, "max_tokens": 500} | options
    if not stream:
        return await api.create(**options)
    async with api.stream(**options) as events:
        return await events.get_final_message()


async def by_llm_chat(llm):
    first = await llm.chat(QUESTION, TOOLS)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "seen"} for call in first.tool_calls]
    await llm.chat([*QUESTION, first, *results], TOOLS)


async def assert_as_by_llm_chat(trajectory):
    _, expected = await run_agent(by_llm_chat, Says(TWO_CALLS, ANSWER))
    assert len(trajectory.segments) == 1
    assert (trajectory.segments, trajectory.turns) == (expected.segments, expected.turns)


@streams
@pytest.mark.parametrize("keeps_reasoning", [False, True])
async def test_chat_completions_with_parallel_calls_give_the_tokens_of_llm_chat(stream, keeps_reasoning):
    async def agent(llm):
        first = await complete(
            llm, [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], stream, tools=TOOLS
        )
        reply = first.choices[0].message
        respelled = []
        for call in reply.tool_calls:
            arguments = json.dumps(json.loads(call.function.arguments), sort_keys=True, indent=1)
            respelled.append({"id": call.id, "type": "function", "function": {"name": "look", "arguments": arguments}})
        echoed = {"role": "assistant", "content": " ", "tool_calls": respelled}
        if keeps_reasoning:
            echoed["reasoning_content"] = reply.reasoning_content
        results = [{"role": "tool", "tool_call_id": call.id, "content": "seen"} for call in reply.tool_calls]
        return first, await complete(llm, [*QUESTION, echoed, *results], stream, tools=TOOLS)

    (first, second), trajectory = await run_agent(agent, Says(TWO_CALLS, ANSWER))
    assert [json.loads(call.function.arguments) for call in first.choices[0].message.tool_calls] == [
        {"b": "é", "a": 1},
        {"a": 2},
    ]
    assert (first.choices[0].finish_reason, second.choices[0].finish_reason) == ("tool_calls", "stop")
    assert (second.choices[0].message.content, second.choices[0].message.reasoning_content) == ("Done.", "So.")
    turn = trajectory.turns[1]
    assert (second.usage.prompt_tokens, second.usage.total_tokens, second.model) == (turn.start, turn.end, "gpt-any")
    await assert_as_by_llm_chat(trajectory)


@streams
@pytest.mark.parametrize("by_id", [False, True])
async def test_responses_give_the_tokens_of_llm_chat(stream, by_id):
    async def agent(llm):
        tools = [{"type": "function", "strict": False} | FUNCTION]
        first = await respond(llm, stream, input="Hi", tools=tools)
        calls = [item for item in first.output if item.type == "function_call"]
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "seen"} for call in calls]
        if by_id:
            return await respond(llm, stream, input=results, previous_response_id=first.id, tools=tools)
        return await respond(llm, stream, input=[*QUESTION, *first.output, *results], tools=tools)

    second, trajectory = await run_agent(agent, Says(TWO_CALLS, ANSWER))
    assert (second.output_text, second.status, second.output[0].content[0].text) == ("Done.", "completed", "So.")
    await assert_as_by_llm_chat(trajectory)


@streams
async def test_anthropics_messages_give_the_tokens_of_llm_chat(stream):
    async def agent(llm):
        tools = [{"name": "look", "description": "Looks.", "input_schema": PARAMETERS}]
        first = await message(llm, stream=stream, tools=tools)
        calls = [block for block in first.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "seen"} for call in calls]
        later = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        return first, await message(llm, later, stream, tools=tools)

    (first, second), trajectory = await run_agent(agent, Says(TWO_CALLS, ANSWER))
    assert (first.stop_reason, first.content[1].input) == ("tool_use", {"b": "é", "a": 1})
    assert (second.stop_reason, second.content[0].thinking, second.content[1].text) == ("end_turn", "So.", "Done.")
    await assert_as_by_llm_chat(trajectory)


async def test_llm_chat_takes_content_parts_and_the_openai_packages_messages():
    async def agent(llm):
        reply = (await complete(llm, tools=TOOLS)).choices[0].message
        parts = [{"type": "text", "text": "se"}, {"type": "text", "text": "en"}]
        await llm.chat([*QUESTION, reply, {"role": "tool", "content": parts}], TOOLS)

    sampler = Says(call_text("look", '{"a":1}'), "Done.")
    await run_agent(agent, sampler)
    assert '{"name":"look","arguments":{"a":1}}' in sampler.prompts[1]
    assert "<tool_response>\nseen\n</tool_response>" in sampler.prompts[1]


async def test_stops_lengths_choices_and_a_prefill():
    async def agent(llm):
        stopped = (await complete(llm, stop="two")).choices[0]
        cut = (await complete(llm, max_completion_tokens=3)).choices[0]
        several = await complete(llm, n=3)
        prefilled = [*QUESTION, {"role": "assistant", "content": "Zero"}]
        continued = await message(llm, prefilled, stop_sequences=[" three"])
        return [
            (stopped.message.content, stopped.finish_reason),
            (cut.message.content, cut.finish_reason),
            [choice.index for choice in several.choices],
            (continued.content[0].text, continued.stop_reason, continued.stop_sequence),
        ]

    sampler = Says(" one two three")
    returned, trajectory = await run_agent(agent, sampler)
    assert returned == [(" one ", "stop"), (" on", "length"), [0, 1, 2], (" one two", "stop_sequence", " three")]
    assert sampler.prompts[-1].endswith("Zero")
    assert len(trajectory.turns) == 6


async def test_a_sub_agent_and_a_compaction_are_branches():
    async def agent(llm):
        main = [{"role": "system", "content": "Lead."}, *QUESTION]
        main += [(await complete(llm, main)).choices[0].message, {"role": "user", "content": "More"}]
        await complete(llm, [{"role": "system", "content": "Help."}, *QUESTION])
        await complete(llm, main)
        await complete(llm, [main[0], {"role": "user", "content": "A summary"}])

    _, trajectory = await run_agent(agent, Says("Fine."))
    assert [turn.segment for turn in trajectory.turns] == [0, 1, 0, 2]
    assert trajectory.segments[2].shared > len("Lead.")


@streams
async def test_a_full_context_gives_each_apis_own_error_and_the_agent_can_go_on(stream):
    async def agent(llm):
        long = [{"role": "user", "content": "word " * 100}]
        with pytest.raises(openai.BadRequestError) as raised:
            await complete(llm, long, stream)
        assert raised.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            await message(llm, long, stream)
        await complete(llm)

    _, trajectory = await run_agent(agent, Says("a"), context=100)
    assert (trajectory.ending, len(trajectory.turns)) == ("done", 1)


async def test_an_agent_that_dies_of_a_limit_is_truncated():
    async def agent(llm):
        while True:
            await complete(llm)

    _, trajectory = await run_agent(agent, Says("a"), max_turns=2)
    assert (trajectory.ending, len(trajectory.turns), trajectory.reward) == ("max_turns", 2, None)


async def test_a_failure_of_the_engine_fails_the_episode_even_if_the_agent_catches_it():
    async def agent(llm):
        with pytest.raises(openai.InternalServerError):
            await complete(llm)
        await complete(llm)

    with pytest.raises(WeightsError):
        await run_agent(agent, Says(WeightsError("broken"), "a"))


async def test_without_a_live_key_there_is_no_access():
    seen = []

    async def agent(llm):
        seen.append(llm)
        assert [model.id async for model in openai_client(llm).models.list()] == ["policy"]
        assert [model.id async for model in anthropic_client(llm).models.list()] == ["policy"]
        with pytest.raises(openai.AuthenticationError):
            await openai_client(llm).with_options(api_key="guess").models.list()
        assert (await asyncio.to_thread(requests.get, f"{llm.base_url}/models", timeout=60)).status_code == 401
        await complete(llm)

    await run_agent(agent, Says("a"))
    assert seen[0].base_url.startswith("http://127.0.0.1:")
    async with server.open_endpoint("127.0.0.1") as endpoint:
        with endpoint.episode(None) as access:
            client = openai.AsyncOpenAI(base_url=f"{access.root_url}/v1", api_key=access.api_key)
            await client.models.list()
        with pytest.raises(openai.AuthenticationError):
            await client.models.list()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": []}, "there are no messages"),
        ({"messages": [{"content": "a"}]}, "lacks 'role'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "trains on text only"),
        ({"max_tokens": 0}, "max_tokens should be"),
        ({"n": 10**6}, "n should be from 1 to 128"),
        ({"tools": "look"}, "not valid"),
    ],
)
async def test_a_bad_request_is_told_its_fault_and_samples_nothing(options, cause):
    async def agent(llm):
        with pytest.raises(openai.BadRequestError, match=cause):
            await complete(llm, **options)
        await complete(llm)

    _, trajectory = await run_agent(agent, Says("a"))
    assert len(trajectory.turns) == 1


async def test_a_request_that_times_out_and_is_retried_is_trained_once():
    async def agent(llm):
        client = openai_client(llm, timeout=SHORT_TIMEOUT, max_retries=5)
        return await client.chat.completions.create(model="m", messages=QUESTION)

    sampler = Says(None, "second")
    completion, trajectory = await run_agent(agent, sampler)
    assert (completion.choices[0].message.content, len(trajectory.turns), len(sampler.prompts)) == ("second", 1, 2)


async def test_a_retry_after_a_lost_answer_gets_that_answer_but_a_new_request_is_sampled():
    async def agent(llm):
        headers = [{}, {"x-stainless-retry-count": "1"}, {}]
        return [(await complete(llm, extra_headers=each)).choices[0].message.content for each in headers]

    replies, trajectory = await run_agent(agent, Says("a", "b"))
    assert (replies, len(trajectory.turns)) == (["a", "a", "b"], 2)


async def test_a_slow_stream_has_keep_alives(monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.01)

    async def agent(llm):
        create = openai_client(llm).chat.completions.with_streaming_response.create
        async with create(model="m", messages=QUESTION, stream=True) as response:
            return await response.text(), (await message(llm, stream=True)).content[0].text

    (text, reply), _ = await run_agent(agent, Says("a", delay=0.3))
    assert (text.startswith(": keep-alive\n\n"), text.endswith("data: [DONE]\n\n"), reply) == (True, True, "a")


async def test_what_would_bias_the_ratios_is_only_asked_for_and_said_once(caplog):
    async def agent(llm):
        schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": PARAMETERS}}
        await complete(llm, response_format=schema, temperature=0)
        await complete(llm, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "look"}}, top_p=0.5)

    sampler = Says("a")
    await run_agent(agent, sampler)
    assert f"a JSON object that follows this schema: {json.dumps(PARAMETERS)}" in sampler.prompts[0]
    assert "Call the tool look." in sampler.prompts[1]
    assert (caplog.text.count("The run's are used."), caplog.text.count("would bias the ratios")) == (1, 1)
