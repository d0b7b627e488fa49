"""Conversations under real chat templates, with replies written as each family's models write them."""

import re

import pytest

from rlray.chat.renderer import Renderer
from rlray.data.history import History, Message, assistant, system, user
from rlray.errors import TaskError
from rlray.models.template import end_of_turn
from tests.chat.families import FAMILIES, NAMES, family_of, tokenizer_for
from tests.generator.scripted import assert_sampled_contexts, scripted_recorder
from tests.tiny import CHATML, make_tokenizer

ONE_OF_EACH = ["qwen2_5", "qwen3", "llama3_2", "gemma", "gemma3", "gemma4", "deepseekv3", "gptoss", "glm4moe", "phi3"]


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def rendered(tokenizer, messages, **arguments):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **arguments)


async def converse(name, texts, history=(), **arguments):
    """Each reply spells "hi" with two tokens, which encoding its text again would make one."""
    tokenizer = tokenizer_for(name)
    stop = tokenizer.convert_tokens_to_ids(family_of(name).stop)
    replies = [[id for part in re.split("(?<=h)(?=i )", t) for id in ids_of(tokenizer, part)] + [stop] for t in texts]
    policy, script = scripted_recorder(tokenizer, replies, [stop], **arguments)
    history = History(history)
    for turn in range(len(texts)):
        if history.unfinished_reply is None:
            history.append(user(f"question {turn}"))
        history.append(await policy.chat(history))
    assert_sampled_contexts(policy, script, replies)
    return tokenizer, policy, history, script


def test_every_family_has_templates():
    assert {family_of(name) for name in NAMES} == set(FAMILIES.values())


@pytest.mark.parametrize("name", NAMES)
async def test_three_turns_are_token_exact(name):
    """Each prompt is what Transformers renders from the messages as the model's makers would have them."""
    tokenizer, family = tokenizer_for(name), family_of(name)
    opening = rendered(tokenizer, [{"role": "user", "content": "a"}])
    opened = re.search(r"<think>\n?\Z", opening)
    thinks = not opening.rstrip().endswith(("</think>", "<channel|>"))
    thoughts = [family.thought.format(f"idea {turn}") if thinks else "" for turn in range(3)]
    if opened:
        thoughts = [thought.removeprefix("<think>").lstrip() for thought in thoughts]
    texts = [thought + family.answer.format(f"hi {turn}") for turn, thought in enumerate(thoughts)]
    _, _, history, script = await converse(name, texts)

    messages = []
    for turn, (prompt, reply) in enumerate(zip(script.prompts, list(history)[1::2], strict=True)):
        messages.append({"role": "user", "content": f"question {turn}"})
        assert ids_of(tokenizer, tokenizer.decode(prompt)) == ids_of(tokenizer, rendered(tokenizer, messages))
        assert family.bos is None or prompt.count(tokenizer.bos_token_id) == 1

        thinking = rf"<think>\s*idea {turn}\s*</think>\s*" if thinks else ""
        assert re.fullmatch(f"{thinking}hi {turn}", reply.content)
        if thinks and name.startswith(("gptoss", "gemma4", "deepseekv4", "qwen3_8")):
            messages.append({"role": "assistant", "content": f"hi {turn}", "reasoning_content": f"idea {turn}"})
        else:
            messages.append({"role": "assistant", "content": reply.content})


@pytest.mark.parametrize(
    ("name", "reply", "segments"),
    [
        *((name, "hi there", 1) for name in ("qwen2_5", "qwen3", "llama3_2", "gemma3", "phi3", "phi4", "phi4_mini")),
        ("qwen3", "<think>\nidea\n</think>\n\nhi there", 3),
        ("qwen3_8", "idea\n</think>\n\nhi there", 1),
        ("deepseek_r1_distill", "idea</think>hi there", 3),
        ("deepseekv3_v5", "hi there", 1),
        ("glm4moe", "\n<think></think>\nhi there", 1),
        ("glm5_3", "idea</think>hi there", 1),
        ("gptoss", "<|channel|>final<|message|>hi there", 3),  # Its template writes <|end|> for <|return|>.
    ],
)
async def test_a_new_segment_starts_only_where_the_template_rewrites_the_past(name, reply, segments):
    tokenizer, policy, _, script = await converse(name, [reply] * 3)
    assert len(policy.segments) == segments
    assert "|".join(tokenizer.convert_ids_to_tokens(script.prompts[-1])).count("h|i|") == (2 if segments == 1 else 0)


@pytest.mark.parametrize(
    ("name", "sampled", "text"),
    [
        ("deepseek_r1_distill", "cut sh", "<think>\ncut sh"),
        ("gptoss", "<|channel|>analysis<|message|>cut sh", "<think>cut sh"),
        ("gptoss", "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>fin", "<think>a</think>"),
        ("gptoss", "<|channel|>final<|message|>a<|channel|>final<|message|>b", "ab"),
        ("gptoss", "no channel", "no channel"),
        ("gemma4", "<|channel>thought\ncut sh", "<think>cut sh"),
    ],
)
async def test_a_cut_or_malformed_reply_is_readable_and_the_conversation_goes_on(name, sampled, text):
    _, _, history, _ = await converse(name, [sampled] * 2)
    assert history[1].content == history[3].content == text


def test_special_tokens_that_are_a_pair_of_tags_stay_in_the_reply():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<answer>", "</answer>", "<s>", "</s>", "<pad>"], special_tokens=True)
    chat = Renderer(tokenizer)
    reply = chat.reply(chat.prompt(History([user("a")])), tokenizer.encode("<s><answer>4<pad></answer></s>"))
    assert reply.content == "<answer>4</answer>"


@pytest.mark.parametrize("name", NAMES)
def test_the_end_of_turn_is_the_token_that_ends_a_reply(name):
    tokenizer = tokenizer_for(name)
    stop = None if name.startswith("glm") else tokenizer.convert_tokens_to_ids(family_of(name).stop)
    assert end_of_turn(tokenizer) == stop  # GLM has none: it stops at the next role's marker.


async def test_arguments_reach_the_template(caplog):
    tokenizer, _, history, script = await converse("qwen3", ["4"], enable_thinking=False)
    assert tokenizer.decode(script.prompts[0]).endswith("assistant\n<think>\n\n</think>\n\n")
    assert (history[1].content, caplog.text) == ("4", "")
    Renderer(tokenizer, {"enable_thinkin": False})
    assert "chat.arguments.enable_thinkin has no effect" in caplog.text


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "qwen3_5_think", "deepseek_r1_distill"])
def test_system_messages_and_two_turns_of_one_role_make_a_working_conversation(name):
    words = ["Rule1", "Ask1", "Ask2", "Say1", "Say2", "Rule2", "Ask3"]
    roles = [system, user, user, assistant, assistant, system, user]
    for count in (2, 3, 7):
        text = Renderer(tokenizer_for(name)).show(History(r(w) for r, w in zip(roles, words[:count], strict=False)))
        assert sorted(re.findall(r"(?:Rule|Ask|Say)\d", text)) == sorted(words[:count])


async def test_a_folded_system_prompt_keeps_one_segment():
    tokenizer, policy, _, script = await converse("gemma", ["a", "b"], [system("Be brief.")])
    assert tokenizer.decode(script.prompts[0]).startswith("<bos><start_of_turn>user\nBe brief.\n\nquestion 0<end_of")
    assert len(policy.segments) == 1


def test_a_system_prompt_that_the_template_would_leave_out_is_folded_in():
    chat = Renderer(make_tokenizer(CHATML.replace("in messages", "in messages if m.role != 'system'")))
    assert chat.show(History([system("Be brief."), user("Why?")])).startswith("<|im_start|>user\nBe brief.\n\nWhy?")


def test_a_conversation_that_cannot_be_mended_gets_the_templates_own_words():
    with pytest.raises(TaskError, match=r"refused the messages \(assistant, user\): Conversation roles must alternate"):
        Renderer(tokenizer_for("gemma3")).show(History([assistant("Hello."), user("Why?")]))


@pytest.mark.parametrize("name", ONE_OF_EACH)
async def test_an_unfinished_message_is_continued(name):
    begun = [user("Sum?"), Message("assistant", "It is ", unfinished=True)]
    tokenizer, _, history, script = await converse(name, ["4.", "Yes."], begun)
    assert tokenizer.decode(script.prompts[0]).endswith("It is ")
    assert list(history)[:3] == [user("Sum?"), assistant("It is 4."), user("question 1")]


@pytest.mark.parametrize(
    ("name", "begun", "ending", "sampled"),
    [
        ("qwen3", "<think>So", "<|im_start|>assistant\n<think>So", " 4</think>4"),
        ("qwen3", "", "<|im_start|>assistant\n", "<think>So 4</think>4"),
        ("glm5", "<think>So", "Sum?<|assistant|><think>So", " 4</think>4"),
        ("gptoss", "<think>So 4</think>", "So 4<|end|><|start|>assistant<|channel|>final<|message|>", "4"),
    ],
)
async def test_unfinished_thinking_is_continued_in_the_models_own_notation(name, begun, ending, sampled):
    prompt = [user("Sum?"), Message("assistant", begun, unfinished=True)]
    tokenizer, _, history, script = await converse(name, [sampled], prompt)
    assert tokenizer.decode(script.prompts[0]).endswith(ending)
    assert list(history) == [user("Sum?"), assistant("<think>So 4</think>4")]
