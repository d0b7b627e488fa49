"""Tool calls under real chat templates. The replies come from a scripted stand-in for the engine."""

import asyncio
import re
from types import SimpleNamespace

import pytest

from rlray.chat.lengths import PromptLimits
from rlray.chat.renderer import Renderer
from rlray.data.history import History, Message, ToolCall, system, tool_result, user
from tests.chat.families import FOLDER, NAMES, family_of, tokenizer_for
from tests.generator.scripted import assert_sampled_contexts, scripted_recorder
from tests.tiny import END, make_tokenizer

PARAMETERS = {
    "code": {"type": "string"},
    "runs": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "files": {"type": "array", "items": {"type": "string"}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "run", "description": "Runs it.", "parameters": {"properties": PARAMETERS}},
    },
    {"type": "function", "function": {"name": "wait"}},
]
ARGUMENTS = {"code": '  print("é")\n7', "runs": 2, "files": ["a"]}
JSON = '{"code":"  print(\\"\\u00e9\\")\\n7","runs":2,"files":["a"]}'  # Not as any template would space it.
ARGUMENTS_AS_TEXT = {"code": ARGUMENTS["code"], "runs": "2", "files": '["a"]'}


def tagged_arguments(form):
    return "".join(form.format(name, text) for name, text in ARGUMENTS_AS_TEXT.items())


# The call of `run` with ARGUMENTS, in each format.
HERMES = f'<tool_call>{{"name":"run","arguments":{JSON}}}</tool_call>'
XML = (
    "<tool_call>\n<function=run>\n"
    + tagged_arguments("<parameter={}>\n{}\n</parameter>\n")
    + "</function>\n</tool_call>"
)
GLM = "<tool_call>run" + tagged_arguments("<arg_key>{}</arg_key><arg_value>{}</arg_value>") + "</tool_call>"
GEMMA = '<|tool_call>call:run{code:<|"|>  print("é")\n7<|"|>,runs:2,files:[<|"|>a<|"|>]}<tool_call|>'
DSML = (
    '<~ calls>\n<~ invoke name="run">\n'
    + tagged_arguments('<~ parameter name="{}">{}</~ parameter>\n')
    + "</~ invoke>\n</~ calls>"
)
OLMO = '<function_calls>run(code="  print(\\"é\\")\\n7",runs=2,files=["a"])</function_calls>'
LFM = """<|tool_call_start|>[run(code='  print("é")\\n7',runs=2,files=['a'])]<|tool_call_end|>"""
# By a pattern for the template's name: the call, and the token after it if that is not the usual stop token.
# The first pattern that fits counts.
NATIVE = {
    r"qwen3_(\d|coder)": (XML, None),
    r"qwen3|qwen2_5(_base|_v2)?$": (HERMES, None),
    r"llama3_[12]$": (f'{{"name": "run", "parameters": {JSON}}}', None),
    "gptoss": (f"<|channel|>commentary to=functions.run <|constrain|>json<|message|>{JSON}", "<|call|>"),
    "glm": (GLM, "<|observation|>"),
    "gemma4_v[26]": (GEMMA, None),
    "gemma4": (GEMMA, "<|tool_response>"),
    "deepseekv4": (DSML.replace("~", "\uff5cDSML\uff5c"), None),
    "mistral_(medium|large)": (f"[TOOL_CALLS]run[ARGS]{JSON}", None),
    "olmo3_instruct": (OLMO, None),
    "lfm2": (LFM, None),
}


def native_format(name):
    """The entry of NATIVE for a template, or None if the template has no call format of its own."""
    for pattern, call_and_stop in NATIVE.items():
        if re.match(pattern, name):
            return call_and_stop
    return None


def call_text(name):
    """The call as a model writes it under this template: in its native format, or else in the fallback's."""
    native = native_format(name)
    return HERMES if native is None else native[0]


def token_after_call(name):
    native = native_format(name)
    if native is None or native[1] is None:
        return family_of(name).stop
    return native[1]


def names_and_arguments(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


async def converse(tokenizer, reply_texts, stop_tokens):
    """Runs a conversation with tools, in which the model samples these replies and every call gets a result."""
    stop_ids = tokenizer.convert_tokens_to_ids(stop_tokens)
    replies = []
    for text, stop_id in zip(reply_texts, stop_ids, strict=True):
        replies.append([*tokenizer.encode(text, add_special_tokens=False), stop_id])
    recorder, script = scripted_recorder(tokenizer, replies, stop_ids)
    history = History([system("Be brief."), user("Go.")], TOOLS)
    for turn in range(len(replies)):
        reply = await recorder.chat(history)
        history.append(reply)
        history.extend(tool_result(call, f"result {turn}") for call in reply.tool_calls)
        if reply.malformed_call:
            history.append(tool_result(None, f"result {turn}"))
    assert_sampled_contexts(recorder, script, replies)
    return SimpleNamespace(
        segments=recorder.segments,
        replies=[message for message in history if message.role == "assistant"],
        last_prompt=tokenizer.decode(script.prompts[-1]),
    )


async def run_episode(name, calls, answer="Done."):
    """Converses under the named template: one reply for each of `calls`, then the answer.

    If the template opens a think block, each reply first fills and closes it.
    """
    tokenizer = tokenizer_for(name)
    first_prompt = Renderer(tokenizer).show(History([user("a")]))
    thought = "idea\n</think>\n\n" if first_prompt.rstrip().endswith("<think>") else ""
    reply_texts = [thought + text for text in [*calls, answer]]
    stop_tokens = [token_after_call(name)] * len(calls) + [family_of(name).stop]
    return await converse(tokenizer, reply_texts, stop_tokens)


@pytest.mark.parametrize("name", NAMES)
async def test_calls_are_parsed_in_the_models_format_or_else_the_fallback(name):
    episode = await run_episode(name, [call_text(name)] * 2, family_of(name).answer.format("Done."))
    first, second, answer = episode.replies
    assert names_and_arguments(first) == [("run", ARGUMENTS)]
    assert names_and_arguments(second) == [("run", ARGUMENTS)]
    assert names_and_arguments(answer) == []
    assert first.tool_calls[0].id != second.tool_calls[0].id

    after_thinking = [reply.content.rpartition("</think>")[2].strip() for reply in episode.replies]
    assert after_thinking == ["", "", "Done."]
    for text in ("Runs it.", "Be brief.", "result 0", "result 1"):
        assert text in episode.last_prompt
    explains_the_fallback = "To call one, write" in episode.last_prompt
    assert explains_the_fallback == (native_format(name) is None)


@pytest.mark.parametrize(
    ("name", "before", "segments"),
    [
        *((name, "", 1) for name in ("qwen2_5", "qwen3_coder", "qwen3_6", "llama3_1", "gemma3", "gemma4", "phi4")),
        *((name, "", 1) for name in ("glm4moe", "glm4_7", "glm5_3", "deepseekv4_1_flash", "gptoss")),
        *((name, "", 1) for name in ("mistral_medium_3_5", "olmo3_instruct", "lfm2", "lfm2_v2", "lfm2_2_5")),
        ("qwen2_5", "Let me see. ", 1),
        ("qwen3", "<think>idea</think>Let me see.", 1),
        ("gptoss", "<|channel|>analysis<|message|>idea<|end|><|start|>assistant", 1),
        ("deepseek_r1_distill", "", 3),  # Its template drops the thinking.
    ],
)
async def test_tool_turns_stay_in_one_segment_however_the_call_was_spaced(name, before, segments):
    call = before + call_text(name)
    episode = await run_episode(name, [call, call])
    assert len(episode.segments) == segments
    assert episode.last_prompt.count(call) == (2 if segments == 1 else 0)


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("qwen2_5", '<tool_call>{"name": "run", "arguments": {"code": }}</tool_call>', "JSON is invalid"),
        ("qwen2_5", HERMES + '<tool_call>{"name": "ru', "not closed"),
        ("qwen2_5", '<tool_call>{"arguments": {}}</tool_call>', "needs a name"),
        ("qwen2_5", '<tool_call>{"name": "run", "arguments": 3}</tool_call>', "should be a JSON object"),
        ("qwen2_5", '<tool_call>{"name": "run", "arguments": {"code": "\\ud800"}}</tool_call>', "escape"),
        ("qwen2_5", "<tool_call>" + "[" * 300 + "]" * 300 + "</tool_call>", "recursion"),
        ("qwen3_coder", HERMES, "format"),
        ("qwen3_coder", "<tool_call><function=run><parameter=code>1</function></tool_call>", "format"),
        ("glm4moe", HERMES, "format"),
        ("llama3_1", "<|python_tag|>print(1)", "JSON is invalid"),
        ("gptoss", "<|channel|>commentary to=functions.run<|message|>{", "JSON is invalid"),
        ("gemma4", "<|tool_call>run()<tool_call|>", "format"),
        ("olmo3_instruct", "<function_calls></function_calls>", "format"),
        ("olmo3_instruct", "<function_calls>run(runs=1e999)</function_calls>", "expected value"),
        ("lfm2_2_5", "<|tool_call_start|>[run(code=x)]<|tool_call_end|>", "'x' is no number"),
    ],
    ids=lambda value: value[:20],
)
async def test_a_malformed_call_is_marked_and_the_model_can_be_told(name, text, problem):
    episode = await run_episode(name, [text])
    reply = episode.replies[0]
    assert problem in reply.malformed_call
    assert reply.tool_calls == ()
    assert "result 0" in episode.last_prompt
    assert Message.from_dict(reply.to_dict()) == reply


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", f"<think>{HERMES}</think>No."),
        ("qwen3", f"<think>cut {HERMES}"),
        ("qwen3", f"never opened {HERMES}</think>No."),
        ("qwen3_6", f"cut {XML}"),
        ("gemma4", f"<|channel>thought\n{GEMMA}<channel|>No."),
        ("gptoss", "<|channel|>analysis<|message|>I could write to=functions.run<|channel|><|end|>"),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
    ],
    ids=lambda value: value[:20],
)
async def test_thinking_and_plain_json_are_not_calls(name, text):
    conversation = await converse(tokenizer_for(name), [text], [family_of(name).stop])
    (reply,) = conversation.replies
    assert reply.tool_calls == ()
    assert reply.malformed_call is None


async def test_several_calls_keep_their_order_and_the_text_around_them():
    with_closing_tag = '<tool_call>{"name": "run", "arguments": {"code": "</think>"}}</tool_call>'
    text = f'A{with_closing_tag}\n<tool_call>{{"name": "wait"}}</tool_call>B'
    episode = await run_episode("gemma3", [text])
    reply = episode.replies[0]
    assert names_and_arguments(reply) == [("run", {"code": "</think>"}), ("wait", {})]
    assert reply.content == "A\nB"
    assert len(episode.segments) == 1
    assert episode.last_prompt.count("result 0") == 2

    rerun = await run_episode("gemma3", [text])
    assert rerun.replies[0] == reply  # The calls get the same ids too.


async def test_gpt_oss_may_think_and_speak_before_a_call():
    said = "<|channel|>analysis<|message|>idea<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
    episode = await run_episode("gptoss", [f"{said}<|start|>assistant{call_text('gptoss')}"])
    reply = episode.replies[0]
    assert reply.content == "<think>idea</think>Wait."
    assert len(reply.tool_calls) == 1
    assert "result 0" in episode.last_prompt


def calls_in(tokenizer, text):
    renderer = Renderer(tokenizer)
    prompt = renderer.prompt(History([user("a")], TOOLS))
    reply = renderer.reply(prompt, tokenizer.encode(text, add_special_tokens=False))
    return names_and_arguments(reply)


def test_a_tokenizers_own_response_template_parses_an_unknown_format():
    tokenizer = make_tokenizer((FOLDER / "qwen2_5.jinja").read_text().replace("tool_call>", "use>"))
    text = HERMES.replace("tool_call", "use")
    assert calls_in(tokenizer, text) == []
    tokenizer.response_template = {"fields": {"tool_calls": {"open": "<use>", "close": "</use>", "content": "json"}}}
    assert calls_in(tokenizer, text) == [("run", ARGUMENTS)]


async def test_without_tools_a_call_is_text_and_earlier_calls_are_still_shown():
    tokenizer = make_tokenizer()
    call = ToolCall("wait", {}, "1")
    recorder, script = scripted_recorder(tokenizer, [[*tokenizer.encode(HERMES), END]])
    history = History([user("a"), Message("assistant", tool_calls=(call,)), tool_result(call, "b")])
    assert await recorder.chat(history) == Message("assistant", HERMES)
    assert '"name": "wait"' in tokenizer.decode(script.prompts[0])


async def test_concurrent_calls_with_tools_each_keep_their_context():
    tokenizer = make_tokenizer()
    replies = [[*tokenizer.encode(text), END] for text in (HERMES, HERMES.replace(":", ": "), "a", "b")]
    recorder, script = scripted_recorder(tokenizer, replies)

    async def branch():
        history = History([user("Go.")], TOOLS)
        reply = await recorder.chat(history)
        await recorder.chat(History([*history, reply, tool_result(reply.tool_calls[0], "ok")], TOOLS))

    await asyncio.gather(branch(), branch())
    assert_sampled_contexts(recorder, script, replies)


def test_tools_count_towards_a_prompts_length():
    limits = PromptLimits(Renderer(make_tokenizer()), 100)
    assert limits.problem(History([user("a")])) is None
    assert "the context holds 100" in limits.problem(History([user("a")], TOOLS))
