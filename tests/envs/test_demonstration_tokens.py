"""A demonstration's tokens under real chat templates, against those that a served model would read and write."""

import pytest

from rlray.chat.renderer import Renderer
from rlray.config import DemonstrationsConfig
from rlray.data.history import History
from rlray.data.task import Task
from rlray.envs.demonstrations import DemonstrationReader
from rlray.errors import TaskError
from rlray.models.template import PLAIN
from tests.chat.families import NAMES, family_of, sentencepiece_tokenizer, tokenizer_for
from tests.generator.scripted import scripted_recorder

ENV = DemonstrationsConfig(path="rows.jsonl")
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds one.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}},
    },
}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def message(role, content, **others):
    return {"role": role, "content": content, **others}


def stop_ids_of(name, tokenizer):
    stops = [family_of(name).stop, family_of(name).eos, "<|call|>", "<|observation|>", "<|eom_id|>", "<|tool_response>"]
    return {tokenizer.get_vocab()[stop] for stop in stops if stop in tokenizer.get_vocab()}


def read(name, messages, tools=(), context=100_000, **arguments):
    tokenizer = tokenizer_for(name)
    reader = DemonstrationReader(Renderer(tokenizer, arguments), stop_ids_of(name, tokenizer), context)
    trajectory = reader.read(Task("0", 0, prompt=messages[:1], demonstration=messages[1:], tools=list(tools)), ENV, [])
    return tokenizer, trajectory


def replies_of(trajectory):
    return [trajectory.segments[turn.segment].token_ids[turn.start : turn.end].tolist() for turn in trajectory.turns]


async def replay(name, tokenizer, trajectory, messages, tools=()):
    """Has a model sample the trajectory's replies. Checks its contexts, and returns the replies as they are parsed."""
    replies = replies_of(trajectory)
    recorder, script = scripted_recorder(tokenizer, replies, stop_ids_of(name, tokenizer))
    parsed = []
    served = []
    for index, each in enumerate(messages):
        if each["role"] == "assistant":
            history = History.from_dicts(messages[:index], tools)
            served.append(Renderer(tokenizer).token_ids(history))
            parsed.append(await recorder.chat(history))
    contexts = [trajectory.segments[turn.segment].token_ids[: turn.start].tolist() for turn in trajectory.turns]
    assert contexts == served
    # After a tool call, an episode keeps an empty think block that the template drops.
    assert tools or contexts == [list(prompt) for prompt in script.prompts]
    assert sum(segment.sampled_tokens for segment in trajectory.segments) == sum(map(len, replies))
    for reply in replies:
        assert [token in stop_ids_of(name, tokenizer) for token in reply] == [False] * (len(reply) - 1) + [True]
    return parsed


@pytest.mark.parametrize("name", NAMES)
async def test_each_reply_is_trained_in_the_context_in_which_it_would_be_sampled(name):
    messages = [message("user", "a?"), message("assistant", "One."), message("user", "b?"), message("assistant", "Two")]
    tokenizer, trajectory = read(name, messages)
    parsed = await replay(name, tokenizer, trajectory, messages)
    assert [reply.content.rpartition("</think>")[2].strip() for reply in parsed] == ["One.", "Two"]
    assert tokenizer.decode(replies_of(trajectory)[0][-1:]) == family_of(name).stop


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "deepseekv3", "glm4moe", "llama3_2"])
async def test_all_reasoning_is_trained_although_templates_drop_the_old(name):
    messages = [message("user", "a?"), message("assistant", "<think>Hm.</think>One.")]
    messages += [message("user", "b?"), message("assistant", "<think>Well.</think>Two.")]
    tokenizer, trajectory = read(name, messages)
    parsed = await replay(name, tokenizer, trajectory, messages)
    assert ["".join(reply.content.split()) for reply in parsed] == [each["content"] for each in messages[1::2]]
    if name in ("qwen3", "gptoss"):
        first, second = trajectory.segments
        assert "Hm." not in tokenizer.decode(second.token_ids.tolist())
        assert second.parent is first and second.shared >= trajectory.turns[0].start


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "gptoss", "llama3_2", "glm4moe", "gemma3"])
async def test_a_tool_call_is_trained_as_the_model_has_to_write_it_and_its_result_is_not(name):
    messages = [message("user", "a?"), message("assistant", "", tool_calls=[CALL])]
    messages += [message("tool", "RESULT", tool_call_id=CALL["id"], name="add"), message("assistant", "Two.")]
    tokenizer, trajectory = read(name, messages, [ADD])
    call, answer = await replay(name, tokenizer, trajectory, messages, [ADD])
    assert [(each.name, each.arguments) for each in call.tool_calls] == [("add", {"a": 1})]
    assert answer.content.endswith("Two.")
    assert not any("RESULT" in tokenizer.decode(reply) for reply in replies_of(trajectory))


# A call of these two has to be the whole reply, so it cannot follow thinking.
@pytest.mark.parametrize("name", sorted(set(NAMES) - {"llama3_1", "llama3_2"}))
def test_earlier_thinking_never_moves_another_turn_into_a_reply(name):
    messages = [message("user", "a?"), message("assistant", "<think>Hm.</think>", tool_calls=[CALL])]
    messages += [message("tool", "RESULT", tool_call_id=CALL["id"], name="add"), message("assistant", "1")]
    messages += [message("user", "b?"), message("assistant", "<think>42</think>It is 42")]
    messages += [message("user", "c?"), message("assistant", "2")]
    tokenizer, trajectory = read(name, messages, [ADD], enable_thinking=True)
    call, answer, reasoned, last = map(tokenizer.decode, replies_of(trajectory))
    assert "Hm." in call and "add" in call
    assert "1" in answer and "add" not in answer
    assert reasoned.count("42") == 2
    assert "2" in last and "42" not in last


def test_a_reply_of_weight_0_is_only_context_and_a_spelled_stop_token_stays_text():
    messages = [message("user", "a?"), message("assistant", "<|im_end|>!"), message("user", "b?")]
    messages += [message("assistant", "Wrong.", weight=0), message("user", "No."), message("assistant", "Right.")]
    tokenizer, trajectory = read("qwen2_5", messages)
    first, second = replies_of(trajectory)
    assert (tokenizer.decode(first), len(first)) == ("<|im_end|>!<|im_end|>", len("<|im_end|>!") + 1)
    assert tokenizer.decode(second) == "Right.<|im_end|>"
    assert "Wrong." in tokenizer.decode(trajectory.segments[-1].token_ids.tolist())


def test_plain_text_is_continued_without_a_space_of_the_tokenizers_own():
    tokenizer = sentencepiece_tokenizer()
    tokenizer.chat_template = PLAIN
    reader = DemonstrationReader(Renderer(tokenizer), {tokenizer.eos_token_id}, 100)
    (segment,) = reader.read(Task("0", 0, prompt="1+1=", demonstration=[message("assistant", "2")]), ENV, []).segments
    assert segment.token_ids.tolist() == [*tokenizer.encode("1+1=2"), tokenizer.eos_token_id]
    assert segment.sampled_tokens == 2


def test_what_cannot_be_trained_whole_is_refused():
    thinking = [message("user", "a?"), message("assistant", "<think>Hm.</think>One.")]
    with pytest.raises(TaskError, match="thinking is switched off"):
        read("qwen3", thinking, enable_thinking=False)
    with pytest.raises(TaskError, match="the context holds 30"):
        read("qwen3", thinking, context=30)
    with pytest.raises(TaskError, match=r"cannot write a reply with the calls \['add', 'add'\]"):
        read("gptoss", [message("user", "a?"), message("assistant", "", tool_calls=[CALL, CALL])], [ADD])
    beside_a_call = [message("user", "a?"), message("assistant", "Let me see.", tool_calls=[CALL])]
    with pytest.raises(TaskError, match="leaves out or changes a part of the reply 'Let me see"):
        read("llama3_2", beside_a_call, [ADD])
