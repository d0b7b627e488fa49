"""Conversations under real chat templates, with replies written as each family's models write them."""

import re
from types import SimpleNamespace

import pytest

from rlray.chat.renderer import Renderer
from rlray.data.history import History, Message, assistant, system, user
from rlray.errors import TaskError
from rlray.models.template import end_of_turn
from tests.chat.families import FAMILIES, FOLDER, NAMES, family_of, tokenizer_for
from tests.generator.scripted import assert_sampled_contexts, scripted_recorder
from tests.tiny import CHATML, make_tokenizer

ONE_OF_EACH = ["qwen2_5", "qwen3", "llama3_2", "gemma", "gemma3", "gemma4", "deepseekv3", "gptoss", "glm4moe", "phi3"]


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def rendered_by_transformers(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def ids_with_hi_split(tokenizer, text):
    """Spells "hi" with two tokens. Encoding the same text again would give one."""
    token_ids = []
    for part in re.split("(?<=h)(?=i )", text):
        token_ids += ids_of(tokenizer, part)
    return token_ids


async def converse(name, reply_texts, first_messages=(), **template_arguments):
    """Runs a conversation under the named template, in which the model samples these replies."""
    tokenizer = tokenizer_for(name)
    stop_id = tokenizer.convert_tokens_to_ids(family_of(name).stop)
    replies = [[*ids_with_hi_split(tokenizer, text), stop_id] for text in reply_texts]
    recorder, script = scripted_recorder(tokenizer, replies, [stop_id], **template_arguments)
    history = History(first_messages)
    for turn in range(len(replies)):
        if history.unfinished_reply is None:
            history.append(user(f"question {turn}"))
        history.append(await recorder.chat(history))
    assert_sampled_contexts(recorder, script, replies)
    return SimpleNamespace(
        tokenizer=tokenizer,
        messages=list(history),
        segments=recorder.segments,
        prompt_ids=script.prompts,
        first_prompt=tokenizer.decode(script.prompts[0]),
    )


def test_every_family_has_templates():
    assert {family_of(name) for name in NAMES} == set(FAMILIES.values())


@pytest.mark.parametrize("name", NAMES)
async def test_each_of_three_prompts_is_what_transformers_renders(name):
    """Transformers is given the messages in the form that the model's makers use."""
    tokenizer = tokenizer_for(name)
    family = family_of(name)
    first_prompt = rendered_by_transformers(tokenizer, [{"role": "user", "content": "a"}])
    template_opens_thinking = re.search(r"<think>\n?\Z", first_prompt) is not None
    thinks = not first_prompt.rstrip().endswith(("</think>", "<channel|>"))
    reply_texts = []
    for turn in range(3):
        thought = family.thought.format(f"idea {turn}") if thinks else ""
        if template_opens_thinking:
            thought = thought.removeprefix("<think>").lstrip()
        reply_texts.append(thought + family.answer.format(f"hi {turn}"))
    conversation = await converse(name, reply_texts)

    messages = []
    replies = conversation.messages[1::2]
    for turn, (prompt, reply) in enumerate(zip(conversation.prompt_ids, replies, strict=True)):
        messages.append({"role": "user", "content": f"question {turn}"})
        expected_prompt = rendered_by_transformers(tokenizer, messages)
        assert ids_of(tokenizer, tokenizer.decode(prompt)) == ids_of(tokenizer, expected_prompt)
        if family.bos is not None:
            assert prompt.count(tokenizer.bos_token_id) == 1

        thinking = rf"<think>\s*idea {turn}\s*</think>\s*" if thinks else ""
        assert re.fullmatch(f"{thinking}hi {turn}", reply.content)
        if thinks and name.startswith(("gptoss", "gemma4", "deepseekv4", "qwen3_8", "mistral_medium", "mistral_large")):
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
        ("mistral_medium_3_5", "[THINK]idea[/THINK]hi there", 1),
        ("gptoss", "<|channel|>final<|message|>hi there", 3),  # Its template writes <|end|> for <|return|>.
    ],
)
async def test_a_new_segment_starts_only_where_the_template_rewrites_the_past(name, reply, segments):
    conversation = await converse(name, [reply] * 3)
    assert len(conversation.segments) == segments
    # Within a segment, the two earlier replies keep their sampled ids. A new segment encodes them again.
    last_prompt_tokens = conversation.tokenizer.convert_ids_to_tokens(conversation.prompt_ids[-1])
    split_spellings = "|".join(last_prompt_tokens).count("h|i|")
    assert split_spellings == (2 if segments == 1 else 0)


@pytest.mark.parametrize(
    ("name", "sampled", "text"),
    [
        ("deepseek_r1_distill", "cut sh", "<think>\ncut sh"),
        ("gptoss", "<|channel|>analysis<|message|>cut sh", "<think>cut sh"),
        ("gptoss", "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>fin", "<think>a</think>"),
        ("gptoss", "<|channel|>final<|message|>a<|channel|>final<|message|>b", "ab"),
        ("gptoss", "no channel", "no channel"),
        ("gemma4", "<|channel>thought\ncut sh", "<think>cut sh"),
        ("gemma4", "a<channel|>b", "<think>a</think>b"),
        ("mistral_medium_3_5", "[THINK]a[/THINK]b", "<think>a</think>b"),
        ("mistral_medium_3_5", "a[/THINK]b", "<think>a</think>b"),
        ("mistral_medium_3_5", "[THINK]cut sh", "<think>cut sh"),
        ("mistral_medium_3_5", "[THINK][/THINK]", "<think></think>"),
    ],
)
async def test_a_truncated_or_malformed_reply_is_readable_and_the_conversation_goes_on(name, sampled, text):
    conversation = await converse(name, [sampled] * 2)
    assert conversation.messages[1].content == text
    assert conversation.messages[3].content == text


@pytest.mark.parametrize("name", NAMES)
async def test_a_conversation_goes_on_after_an_empty_reply(name):
    conversation = await converse(name, ["", " ", "a"])
    assert "question 2" in conversation.tokenizer.decode(conversation.prompt_ids[-1])


async def test_an_empty_reply_that_the_template_refuses_stays_in_its_segment():
    conversation = await converse("mistral_large_4", ["", "a"])
    assert len(conversation.segments) == 1
    assert conversation.tokenizer.decode(conversation.prompt_ids[-1]).endswith("[/INST]</s>[INST]question 1[/INST]")


@pytest.mark.parametrize(
    ("opening", "closing"),
    [("[THINK]", "[/THINK]"), ("<|START_THINKING|>", "<|END_THINKING|>"), ("<|begin_thought|>", "<|end_thought|>")],
)
def test_a_pair_of_tokens_for_thinking_is_known_by_its_names_if_the_template_has_none(opening, closing):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([opening, closing], special_tokens=True)
    renderer = Renderer(tokenizer)
    reply = renderer.reply(renderer.prompt(History([user("a")])), tokenizer.encode(f"{opening}a{closing}b"))
    assert reply.content == "<think>a</think>b"
    assert f"{opening}a{closing}b<|im_end|>" in renderer.show(History([user("a"), reply, user("c")]))


@pytest.mark.parametrize(
    ("name", "thought", "answer", "stop"),
    [
        (
            "inkling",
            "<|content_thinking|>a<|end_message|><|message_model|>",
            "<|content_text|>b<|end_message|>",
            "<|content_model_end_sampling|>",
        ),
        ("muse_glimmer", " to=self<|message|>a<|eom|><|start|>assistant", " to=user<|message|>b", "<|eot|>"),
    ],
)
def test_any_other_way_to_mark_thinking_is_learned_from_the_template(name, thought, answer, stop):
    template = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens(re.findall(r"<\|\w+\|>", template), special_tokens=True)
    renderer = Renderer(tokenizer)
    prompt = renderer.prompt(History([user("a")]))
    assert renderer.reply(prompt, tokenizer.encode(thought + answer)).content == "<think>a</think>b"
    assert renderer.reply(prompt, tokenizer.encode(answer)).content == "b"
    assert end_of_turn(tokenizer) == tokenizer.convert_tokens_to_ids(stop)


def test_special_tokens_that_mark_no_turn_stay_in_the_reply():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<answer>", "</answer>", "<reasoning>", "</reasoning>", "<pad>"], special_tokens=True)
    renderer = Renderer(tokenizer)
    prompt = renderer.prompt(History([user("a")]))
    reply = renderer.reply(prompt, tokenizer.encode("<reasoning>a</reasoning><|im_start|><answer>4<pad></answer>"))
    assert reply.content == "<reasoning>a</reasoning><answer>4<pad></answer>"


@pytest.mark.parametrize("name", NAMES)
def test_the_end_of_turn_is_the_token_that_ends_a_reply(name):
    tokenizer = tokenizer_for(name)
    if name.startswith("glm"):  # GLM has none: it stops at the token that opens the next message.
        assert end_of_turn(tokenizer) is None
    else:
        assert end_of_turn(tokenizer) == tokenizer.convert_tokens_to_ids(family_of(name).stop)


async def test_arguments_reach_the_template_and_an_unused_one_gets_a_warning(caplog):
    conversation = await converse("qwen3", ["4"], enable_thinking=False)
    assert conversation.first_prompt.endswith("assistant\n<think>\n\n</think>\n\n")
    assert conversation.messages[1].content == "4"
    assert caplog.text == ""
    Renderer(conversation.tokenizer, {"enable_thinkin": False})
    assert "chat.arguments.enable_thinkin has no effect" in caplog.text


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "qwen3_5_think", "deepseek_r1_distill"])
def test_system_messages_and_two_turns_of_one_role_make_a_working_conversation(name):
    renderer = Renderer(tokenizer_for(name))
    messages = [
        system("Rule1"),
        user("Ask1"),
        user("Ask2"),
        assistant("Say1"),
        assistant("Say2"),
        system("Rule2"),
        user("Ask3"),
    ]
    for count in (2, 3, 7):
        text = renderer.show(History(messages[:count]))
        contents = [message.content for message in messages[:count]]
        assert sorted(re.findall(r"(?:Rule|Ask|Say)\d", text)) == sorted(contents)


async def test_a_system_prompt_that_joins_the_users_message_keeps_one_segment():
    conversation = await converse("gemma", ["a", "b"], [system("Be brief.")])
    assert conversation.first_prompt.startswith("<bos><start_of_turn>user\nBe brief.\n\nquestion 0<end_of")
    assert len(conversation.segments) == 1


def test_a_system_prompt_that_the_template_would_leave_out_joins_the_users_message():
    renderer = Renderer(make_tokenizer(CHATML.replace("in messages", "in messages if m.role != 'system'")))
    assert renderer.show(History([system("Be brief."), user("Why?")])).startswith("<|im_start|>user\nBe brief.\n\nWhy?")


def test_a_conversation_that_the_template_refuses_fails_with_the_templates_message():
    with pytest.raises(TaskError, match=r"refused the messages \(assistant, user\): Conversation roles must alternate"):
        Renderer(tokenizer_for("gemma3")).show(History([assistant("Hello."), user("Why?")]))


@pytest.mark.parametrize("name", ONE_OF_EACH)
async def test_an_unfinished_message_is_continued(name):
    prompt = [user("Sum?"), Message("assistant", "It is ", unfinished=True)]
    conversation = await converse(name, ["4.", "Yes."], prompt)
    assert conversation.first_prompt.endswith("It is ")
    assert conversation.messages[:3] == [user("Sum?"), assistant("It is 4."), user("question 1")]


@pytest.mark.parametrize(
    ("name", "unfinished", "ending", "sampled"),
    [
        ("qwen3", "<think>So", "<|im_start|>assistant\n<think>So", " 4</think>4"),
        ("qwen3", "", "<|im_start|>assistant\n", "<think>So 4</think>4"),
        ("glm5", "<think>So", "Sum?<|assistant|><think>So", " 4</think>4"),
        ("gptoss", "<think>So 4</think>", "So 4<|end|><|start|>assistant<|channel|>final<|message|>", "4"),
    ],
)
async def test_unfinished_thinking_is_continued_in_the_models_own_format(name, unfinished, ending, sampled):
    prompt = [user("Sum?"), Message("assistant", unfinished, unfinished=True)]
    conversation = await converse(name, [sampled], prompt)
    assert conversation.first_prompt.endswith(ending)
    assert conversation.messages == [user("Sum?"), assistant("<think>So 4</think>4")]
