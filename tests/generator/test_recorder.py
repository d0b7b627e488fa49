"""The recorder keeps exactly the sampled tokens. A scripted stand-in replaces the engine, and tokenizers are real."""

import asyncio

import numpy as np
import pytest
from tokenizers import pre_tokenizers, processors

from rlray import UserError
from rlray.chat.renderer import Renderer
from rlray.config import SamplingConfig
from rlray.data.history import History, user
from rlray.errors import TaskError
from rlray.generator.recorder import EpisodeRecorder
from tests.generator.scripted import TOKENIZER, Script, assert_sampled_contexts, reply_ids
from tests.tiny import CHATML, END, END_OF_TEXT, START, VOCAB, make_tokenizer

DROPS_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
OPENS_THINKING = DROPS_THINKING.replace("assistant\n", "assistant\n<think>")


async def converse(tokenizer, replies):
    """Asks one question for each of `replies`, and checks that each reply is recorded in its context."""
    script = Script(replies)
    history = History()
    recorder = EpisodeRecorder(script, Renderer(tokenizer), 512, SamplingConfig(), 0)
    for turn in range(len(replies)):
        history.append(user(f"question {turn}"))
        history.append(await recorder.chat(history))
    assert_sampled_contexts(recorder, script, replies)
    return recorder, history, script


async def test_turns_extend_one_segment_that_reads_as_the_template_renders():
    recorder, history, _ = await converse(TOKENIZER, [reply_ids("one"), reply_ids(" twö "), reply_ids("")])
    (segment,) = recorder.segments
    assert [message.content for message in history][1::2] == ["one", " twö ", ""]
    assert TOKENIZER.decode(segment.token_ids) + "\n" == TOKENIZER.apply_chat_template(
        history.to_dicts(), tokenize=False
    )


async def test_the_end_marker_after_a_cut_reply_is_context_and_not_trained():
    half_a_character = TOKENIZER.encode("aö")[:-1]
    recorder, _, _ = await converse(TOKENIZER, [half_a_character, reply_ids("b")])
    (segment,) = recorder.segments
    cut_turn = recorder.turns[0]
    assert cut_turn.finish_reason == "length"
    assert segment.token_ids[cut_turn.end] == END
    assert not segment.loss_mask[cut_turn.end]


@pytest.mark.parametrize("template", [DROPS_THINKING, OPENS_THINKING])
async def test_a_template_that_drops_old_thinking_starts_new_segments(template):
    recorder, _, script = await converse(make_tokenizer(template), [reply_ids(f"secret</think>{i}") for i in range(3)])
    assert len(recorder.segments) == 3
    assert not any("secret" in TOKENIZER.decode(prompt) for prompt in script.prompts)


@pytest.mark.parametrize("reply", [[*TOKENIZER.encode("a"), END_OF_TEXT], [START, *reply_ids("system")]])
async def test_a_marker_that_the_template_would_not_write_never_reaches_a_later_prompt(reply):
    _, history, script = await converse(TOKENIZER, [reply, reply_ids("b")])
    assert "<|" not in history[1].content
    assert script.prompts[1].count(START) == 4
    assert END_OF_TEXT not in script.prompts[1]


async def test_an_id_beyond_the_tokenizer_is_kept_and_has_no_text():
    recorder, history, _ = await converse(TOKENIZER, [[VOCAB - 1, *reply_ids("a")], reply_ids("b")])
    assert history[1].content == "a"
    assert len(recorder.segments) == 1


async def test_there_is_one_bos_though_the_template_and_the_tokenizer_both_add_it():
    tokenizer = make_tokenizer("<|endoftext|>" + CHATML)
    bos = processors.TemplateProcessing(single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", END_OF_TEXT)])
    tokenizer.backend_tokenizer.post_processor = bos
    recorder, _, _ = await converse(tokenizer, [reply_ids("a"), reply_ids("b")])
    assert recorder.segments[0].token_ids.tolist().count(END_OF_TEXT) == 1


async def test_a_tokenizer_that_marks_the_start_of_a_text_does_not_mark_later_turns():
    tokenizer = make_tokenizer("[" + CHATML)
    start = pre_tokenizers.Metaspace(replacement="_", prepend_scheme="first", split=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([start, pre_tokenizers.ByteLevel(False)])
    _, history, script = await converse(tokenizer, [reply_ids("a"), reply_ids("b")])
    rendered_at_once = tokenizer.apply_chat_template(history.to_dicts()[:3], add_generation_prompt=True)
    assert script.prompts[1] == rendered_at_once.input_ids


async def test_a_template_that_prints_the_time_prints_the_same_in_every_turn():
    recorder, _, _ = await converse(make_tokenizer("{{ strftime_now('%S.%f') }}" + CHATML), [reply_ids("a")] * 3)
    assert len(recorder.segments) == 1


async def test_concurrent_calls_on_one_history_each_keep_their_context():
    replies = [reply_ids("a"), reply_ids("b"), reply_ids("c")]
    script = Script(replies)
    recorder = EpisodeRecorder(script, Renderer(TOKENIZER), 512, SamplingConfig(), 0)
    history = History([user("first")])
    history.append(await recorder.chat(history))
    await asyncio.gather(*(recorder.chat(History([*history, user(text)])) for text in ("left", "right")))
    assert_sampled_contexts(recorder, script, replies)


async def test_max_tokens_lowers_the_limit_of_one_reply():
    limits = []

    class NotesLimits(Script):
        async def generate(self, prompt, sampling, seed):
            limits.append(sampling.max_tokens)
            return await super().generate(prompt, sampling, seed)

    script = NotesLimits([reply_ids("a")] * 3)
    recorder = EpisodeRecorder(script, Renderer(TOKENIZER), 512, SamplingConfig(max_tokens=9), 0)
    for limit in (2, None, 99):
        await recorder.chat(History([user("a")]), limit)
    assert limits == [2, 9, 9]


async def test_the_engine_gets_every_prompt_as_an_int32_array():
    dtypes = []

    class NotesTypes(Script):
        async def generate(self, prompt, sampling, seed):
            dtypes.append(prompt.dtype)
            return await super().generate(prompt, sampling, seed)

    recorder = EpisodeRecorder(NotesTypes([reply_ids("a")] * 2), Renderer(TOKENIZER), 512, SamplingConfig(), 0)
    history = History([user("first")])
    history.extend([await recorder.chat(history), user("second")])
    await recorder.chat(history)
    assert dtypes == [np.int32, np.int32]


async def test_a_missing_or_refusing_template_is_explained():
    with pytest.raises(UserError, match=r"no chat template. Set chat\.template"):
        Renderer(make_tokenizer(None))
    with pytest.raises(TaskError, match=r"refused the messages \(user\): No users"):
        await converse(make_tokenizer("{{ raise_exception('No users') }}"), [reply_ids("a")])
    with pytest.raises(TaskError, match="Can only get item pairs"):
        await converse(make_tokenizer("{{ messages[0].content | items | list }}"), [reply_ids("a")])
