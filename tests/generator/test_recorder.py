"""Token-exact segments. The replies come from a scripted stand-in for the engine; tokenizers are real."""

import asyncio

import pytest
from tokenizers import pre_tokenizers, processors

from rlray import UserError
from rlray.chat.renderer import Renderer
from rlray.config import SamplingConfig
from rlray.data.history import History, user
from rlray.errors import TaskError
from rlray.generator.recorder import EpisodeRecorder
from tests.generator.scripted import Script, assert_sampled_contexts
from tests.tiny import CHATML, END, END_OF_TEXT, START, VOCAB, make_tokenizer

PLAIN = make_tokenizer()
DROPS_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
OPENS_THINKING = DROPS_THINKING.replace("assistant\n", "assistant\n<think>")


def said(text):
    return [*PLAIN.encode(text), END]


async def converse(tokenizer, replies):
    script, history = Script(replies), History()
    policy = EpisodeRecorder(script, Renderer(tokenizer), 512, SamplingConfig(), 0)
    for turn in range(len(replies)):
        history.append(user(f"question {turn}"))
        history.append(await policy.chat(history))
    assert_sampled_contexts(policy, script, replies)
    return policy, history, script


async def test_turns_extend_one_segment_that_reads_as_the_template_renders():
    policy, history, _ = await converse(PLAIN, [said("one"), said(" twö "), said("")])
    (segment,) = policy.segments
    assert [message.content for message in history][1::2] == ["one", " twö ", ""]
    assert PLAIN.decode(segment.token_ids) + "\n" == PLAIN.apply_chat_template(history.to_dicts(), tokenize=False)


async def test_the_end_marker_after_a_cut_reply_is_context_and_not_trained():
    half_a_character = PLAIN.encode("aö")[:-1]
    policy, _, _ = await converse(PLAIN, [half_a_character, said("b")])
    (segment,), cut = policy.segments, policy.turns[0]
    assert (cut.finish_reason, segment.token_ids[cut.end], segment.loss_mask[cut.end]) == ("length", END, False)


@pytest.mark.parametrize("template", [DROPS_THINKING, OPENS_THINKING])
async def test_a_template_that_drops_old_thinking_starts_new_segments(template):
    policy, _, script = await converse(make_tokenizer(template), [said(f"secret</think>{i}") for i in range(3)])
    assert len(policy.segments) == 3
    assert not any("secret" in PLAIN.decode(prompt) for prompt in script.prompts)


@pytest.mark.parametrize("reply", [[*PLAIN.encode("a"), END_OF_TEXT], [START, *said("system")]])
async def test_a_marker_that_the_template_would_not_write_never_reaches_a_later_prompt(reply):
    _, history, script = await converse(PLAIN, [reply, said("b")])
    assert "<|" not in history[1].content
    assert script.prompts[1].count(START) == 4 and END_OF_TEXT not in script.prompts[1]


async def test_an_id_beyond_the_tokenizer_is_kept_and_has_no_text():
    policy, history, _ = await converse(PLAIN, [[VOCAB - 1, *said("a")], said("b")])
    assert (history[1].content, len(policy.segments)) == ("a", 1)


async def test_there_is_one_bos_though_the_template_and_the_tokenizer_both_add_it():
    tokenizer = make_tokenizer("<|endoftext|>" + CHATML)
    bos = processors.TemplateProcessing(single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", END_OF_TEXT)])
    tokenizer.backend_tokenizer.post_processor = bos
    policy, _, _ = await converse(tokenizer, [said("a"), said("b")])
    assert policy.segments[0].token_ids.tolist().count(END_OF_TEXT) == 1


async def test_a_tokenizer_that_marks_the_start_of_a_text_does_not_mark_later_turns():
    tokenizer = make_tokenizer("[" + CHATML)
    start = pre_tokenizers.Metaspace(replacement="_", prepend_scheme="first", split=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([start, pre_tokenizers.ByteLevel(False)])
    _, history, script = await converse(tokenizer, [said("a"), said("b")])
    assert (
        script.prompts[1] == tokenizer.apply_chat_template(history.to_dicts()[:3], add_generation_prompt=True).input_ids
    )


async def test_an_episode_has_one_date():
    policy, _, _ = await converse(make_tokenizer("{{ strftime_now('%S.%f') }}" + CHATML), [said("a")] * 3)
    assert len(policy.segments) == 1


async def test_concurrent_calls_on_one_history_each_keep_their_context():
    script = Script(replies := [said("a"), said("b"), said("c")])
    policy = EpisodeRecorder(script, Renderer(PLAIN), 512, SamplingConfig(), 0)
    history = History([user("first")])
    history.append(await policy.chat(history))
    await asyncio.gather(*(policy.chat(History([*history, user(text)])) for text in ("left", "right")))
    assert_sampled_contexts(policy, script, replies)


async def test_max_tokens_lowers_the_limit_of_one_reply():
    class Limits(Script):
        async def generate(self, prompt, sampling, seed):
            limits.append(sampling.max_tokens)
            return await super().generate(prompt, sampling, seed)

    limits, policy = [], EpisodeRecorder(Limits([said("a")] * 3), Renderer(PLAIN), 512, SamplingConfig(max_tokens=9), 0)
    for limit in (2, None, 99):
        await policy.chat(History([user("a")]), limit)
    assert limits == [2, 9, 9]


async def test_a_missing_or_refusing_template_is_explained():
    with pytest.raises(UserError, match=r"no chat template. Set chat\.template"):
        Renderer(make_tokenizer(None))
    with pytest.raises(TaskError, match=r"refused the messages \(user\): No users"):
        await converse(make_tokenizer("{{ raise_exception('No users') }}"), [said("a")])
    with pytest.raises(TaskError, match="Can only get item pairs"):
        await converse(make_tokenizer("{{ messages[0].content | items | list }}"), [said("a")])
