"""Tool calls under real chat templates. The replies come from a scripted stand-in for the engine."""

import asyncio
import re

import pytest

from rlray.chat.lengths import unplayable
from rlray.chat.renderer import Renderer
from rlray.data.history import History, Message, ToolCall, system, tool_result, user
from tests.chat.families import FOLDER, NAMES, family_of, tokenizer_for
from tests.generator.scripted import assert_sampled_contexts, scripted_recorder
from tests.tiny import END, make_tokenizer

TYPES = {
    "code": {"type": "string"},
    "runs": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "files": {"type": "array", "items": {"type": "string"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "run", "description": "Runs it.", "parameters": {"properties": TYPES}}},
    {"type": "function", "function": {"name": "wait"}},
]
ARGUMENTS = {"code": '  print("é")\n7', "runs": 2, "files": ["a"]}
JSON = '{"code":"  print(\\"\\u00e9\\")\\n7","runs":2,"files":["a"]}'  # Not as any template would space it.
TEXTS = {"code": ARGUMENTS["code"], "runs": "2", "files": '["a"]'}


def tags(form):
    return "".join(form.format(*pair) for pair in TEXTS.items())


def deepseek(text):
    return re.sub(r"<\|(.*?)\|>", lambda found: "<\uff5c" + found[1].replace(" ", "\u2581") + "\uff5c>", text)


HERMES = f'<tool_call>{{"name":"run","arguments":{JSON}}}</tool_call>'
XML = "<tool_call>\n<function=run>\n" + tags("<parameter={}>\n{}\n</parameter>\n") + "</function>\n</tool_call>"
GLM = "<tool_call>run" + tags("<arg_key>{}</arg_key><arg_value>{}</arg_value>") + "</tool_call>"
GEMMA = '<|tool_call>call:run{code:<|"|>  print("é")\n7<|"|>,runs:2,files:[<|"|>a<|"|>]}<tool_call|>'
DSML = (
    '<~ calls>\n<~ invoke name="run">\n' + tags('<~ parameter name="{}">{}</~ parameter>\n') + "</~ invoke>\n</~ calls>"
)
# How a template's models write that call, and the token after it. The first pattern that fits counts.
NATIVE = {
    r"qwen3_(\d|coder)": (XML, None),
    r"qwen3|qwen2_5(_base|_v2)?$": (HERMES, None),
    r"llama3_[12]$": (f'{{"name": "run", "parameters": {JSON}}}', None),
    "gptoss": (f"<|channel|>commentary to=functions.run <|constrain|>json<|message|>{JSON}", "<|call|>"),
    "glm": (GLM, "<|observation|>"),
    "gemma4_v[26]": (GEMMA, None),
    "gemma4": (GEMMA, "<|tool_response>"),
    "deepseekv4": (DSML.replace("~", "\uff5cDSML\uff5c"), None),
}


def native(name):
    return next((pair for pattern, pair in NATIVE.items() if re.match(pattern, name)), None)


async def converse(tokenizer, texts, stops, **arguments):
    stops = tokenizer.convert_tokens_to_ids(stops)
    replies = [
        [*tokenizer.encode(text, add_special_tokens=False), stop] for text, stop in zip(texts, stops, strict=True)
    ]
    policy, script = scripted_recorder(tokenizer, replies, stops, **arguments)
    history = History([system("Be brief."), user("Go.")], TOOLS)
    for turn in range(len(texts)):
        history.append(reply := await policy.chat(history))
        history.extend(tool_result(call, f"result {turn}") for call in reply.tool_calls)
        if reply.malformed_call:
            history.append(tool_result(None, f"result {turn}"))
    assert_sampled_contexts(policy, script, replies)
    return policy, [message for message in history if message.role == "assistant"], tokenizer.decode(script.prompts[-1])


async def play(name, texts):
    """The last text is the answer. A think block that the template opens is first filled and closed."""
    tokenizer, family = tokenizer_for(name), family_of(name)
    opening = Renderer(tokenizer).show(History([user("a")]))
    thought = "idea\n</think>\n\n" if opening.rstrip().endswith("<think>") else ""
    stop = (native(name) or (None, None))[1] or family.stop
    stops = [stop] * (len(texts) - 1) + [family.stop]
    return await converse(tokenizer, [thought + text for text in texts], stops)


@pytest.mark.parametrize("name", NAMES)
async def test_calls_are_read_in_the_models_format_or_else_the_fallback(name):
    call = native(name)[0] if native(name) else HERMES
    _, replies, last = await play(name, [call, call, family_of(name).answer.format("Done.")])
    assert [[(c.name, c.arguments) for c in reply.tool_calls] for reply in replies] == [[("run", ARGUMENTS)]] * 2 + [[]]
    assert [reply.content.rpartition("</think>")[2].strip() for reply in replies] == ["", "", "Done."]
    assert all(text in last for text in ("Runs it.", "Be brief.", "result 0", "result 1"))
    assert ("To call one, write" in last) == (native(name) is None)
    assert len({reply.tool_calls[0].id for reply in replies[:2]}) == 2


@pytest.mark.parametrize(
    ("name", "before", "segments"),
    [
        *((name, "", 1) for name in ("qwen2_5", "qwen3_coder", "qwen3_6", "llama3_1", "gemma3", "gemma4", "phi4")),
        *((name, "", 1) for name in ("glm4moe", "glm4_7", "glm5_3", "deepseekv4_1_flash", "gptoss")),
        ("qwen2_5", "Let me see. ", 1),
        ("qwen3", "<think>idea</think>Let me see.", 1),
        ("gptoss", "<|channel|>analysis<|message|>idea<|end|><|start|>assistant", 1),
        ("deepseek_r1_distill", "", 3),  # Its template drops the thinking.
    ],
)
async def test_tool_turns_stay_in_one_segment_however_the_call_was_spaced(name, before, segments):
    call = before + (native(name)[0] if native(name) else HERMES)
    policy, _, last = await play(name, [call, call, "Done."])
    assert len(policy.segments) == segments
    assert last.count(call) == (2 if segments == 1 else 0)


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
    ],
    ids=lambda value: value[:20],
)
async def test_a_malformed_call_is_marked_and_the_model_can_be_told(name, text, problem):
    _, (reply, _), last = await play(name, [text, "Done."])
    assert problem in reply.malformed_call and not reply.tool_calls and "result 0" in last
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
async def test_thinking_and_plain_json_are_no_calls(name, text):
    _, (reply,), _ = await converse(tokenizer_for(name), [text], [family_of(name).stop])
    assert (reply.tool_calls, reply.malformed_call) == ((), None)


async def test_several_calls_keep_their_order_and_the_text_around_them():
    tricky = '<tool_call>{"name": "run", "arguments": {"code": "</think>"}}</tool_call>'
    texts = [f'A{tricky}\n<tool_call>{{"name": "wait"}}</tool_call>B', "Done."]
    (policy, (reply, _), last), (_, (again, _), _) = await play("gemma3", texts), await play("gemma3", texts)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("run", {"code": "</think>"}), ("wait", {})]
    assert (reply.content, len(policy.segments), last.count("result 0"), again) == ("A\nB", 1, 2, reply)


async def test_gpt_oss_may_think_and_speak_before_a_call():
    said = "<|channel|>analysis<|message|>idea<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
    _, (reply, _), last = await play("gptoss", [f"{said}<|start|>assistant{native('gptoss')[0]}", "Done."])
    assert (reply.content, len(reply.tool_calls)) == ("<think>idea</think>Wait.", 1) and "result 0" in last


def calls_in(tokenizer, text):
    chat = Renderer(tokenizer)
    reply = chat.reply(chat.prompt(History([user("a")], TOOLS)), tokenizer.encode(text, add_special_tokens=False))
    return [(call.name, call.arguments) for call in reply.tool_calls]


def test_mistrals_calls_are_read():
    tokenizer = make_tokenizer((FOLDER / "mistral_medium_3_5.jinja").read_text())
    tokenizer.bos_token = tokenizer.eos_token
    text = f"[TOOL_CALLS]run[ARGS]{JSON}[TOOL_CALLS]wait[ARGS]{{}}"
    assert calls_in(tokenizer, text) == [("run", ARGUMENTS), ("wait", {})]


def test_a_tokenizers_own_response_template_reads_an_unknown_format():
    tokenizer = make_tokenizer((FOLDER / "qwen2_5.jinja").read_text().replace("tool_call>", "use>"))
    text = HERMES.replace("tool_call", "use")
    assert calls_in(tokenizer, text) == []
    tokenizer.response_template = {"fields": {"tool_calls": {"open": "<use>", "close": "</use>", "content": "json"}}}
    assert calls_in(tokenizer, text) == [("run", ARGUMENTS)]


async def test_without_tools_a_call_is_text_and_earlier_calls_are_still_shown():
    tokenizer, call = make_tokenizer(), ToolCall("wait", {}, "1")
    policy, script = scripted_recorder(tokenizer, [[*tokenizer.encode(HERMES), END]])
    reply = await policy.chat(History([user("a"), Message("assistant", tool_calls=(call,)), tool_result(call, "b")]))
    assert reply == Message("assistant", HERMES) and '"name": "wait"' in tokenizer.decode(script.prompts[0])


async def test_concurrent_calls_with_tools_each_keep_their_context():
    tokenizer = make_tokenizer()
    replies = [[*tokenizer.encode(text), END] for text in (HERMES, HERMES.replace(":", ": "), "a", "b")]
    policy, script = scripted_recorder(tokenizer, replies)

    async def branch():
        history = History([user("Go.")], TOOLS)
        reply = await policy.chat(history)
        await policy.chat(History([*history, reply, tool_result(reply.tool_calls[0], "ok")], TOOLS))

    await asyncio.gather(branch(), branch())
    assert_sampled_contexts(policy, script, replies)


def test_tools_count_towards_a_prompts_length():
    prompts = [History([user("a")]), History([user("a")], TOOLS)]
    assert [index for index, _ in unplayable(Renderer(make_tokenizer()), 100, enumerate(prompts))] == [1]
