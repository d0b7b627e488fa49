"""Prompts for base models: plain text and token ids."""

import pytest

from rlray.chat.renderer import Renderer
from rlray.data.history import History, Message, assistant, system, user
from rlray.errors import TaskError
from rlray.models.template import set_template
from tests.chat.families import sentencepiece_tokenizer
from tests.generator.scripted import assert_sampled_contexts, scripted_recorder
from tests.tiny import END, make_tokenizer


def with_plain_template(tokenizer):
    set_template(tokenizer, "plain")
    return tokenizer


def message_of_ids(ids):
    return Message("user", "", extra={"token_ids": ids})


@pytest.mark.parametrize("tokenizer", [sentencepiece_tokenizer(), sentencepiece_tokenizer(False), make_tokenizer()])
def test_plain_text_has_the_ids_that_the_tokenizer_gives_it(tokenizer):
    renderer = Renderer(with_plain_template(tokenizer))
    assert renderer.token_ids(History([user("Q: {{ 2 }}?\nA:")])) == tokenizer.encode("Q: {{ 2 }}?\nA:")
    assert renderer.token_ids(History([system("Sums."), user("Q:")])) == tokenizer.encode("Sums.\n\nQ:")


async def test_a_plain_reply_continues_the_text_and_keeps_its_first_space():
    tokenizer = with_plain_template(sentencepiece_tokenizer())
    replies = [[*tokenizer.encode(text)[1:], tokenizer.eos_token_id] for text in ("4", "6")]
    recorder, script = scripted_recorder(tokenizer, replies, [tokenizer.eos_token_id])
    history = History([user("2+2 is")])
    history.extend([await recorder.chat(history), user("3+3 is")])
    assert history[1] == assistant(" 4")
    await recorder.chat(history)
    assert script.prompts[1] == tokenizer.encode("2+2 is 4\n\n3+3 is")
    assert_sampled_contexts(recorder, script, replies)


@pytest.mark.parametrize("tokenizer", [make_tokenizer(), with_plain_template(sentencepiece_tokenizer())])
async def test_token_ids_are_used_exactly_and_start_later_turns_too(tokenizer):
    ids = tokenizer.convert_tokens_to_ids(["h", "i"])
    replies = [[40, END], [41], [42], [43]]
    recorder, script = scripted_recorder(tokenizer, replies)
    history = History([message_of_ids(ids)])
    for _ in range(3):
        history.extend([await recorder.chat(history), user("more")])
    with_other_ids = History([message_of_ids([50, 51]), *list(history)[1:]])
    await recorder.chat(with_other_ids)

    assert script.prompts[0] == ids
    assert [prompt[:2] for prompt in script.prompts] == [ids, ids, ids, [50, 51]]
    assert [turn.segment for turn in recorder.turns] == [0, 1, 1, 2]
    assert_sampled_contexts(recorder, script, replies)
    assert Renderer(tokenizer).show(History([message_of_ids(ids)])) == "hi"


def test_no_message_can_come_before_a_prompt_of_token_ids():
    with pytest.raises(TaskError, match="no system prompt"):
        Renderer(make_tokenizer()).prompt(History([message_of_ids([5])]).with_system("Be brief."))
