"""Under Qwen3's template every turn is a segment. An episode's costs must still be linear in its turns."""

import pickle
import tracemalloc

import pytest

from rlray.algorithms.functions import with_list_segments
from rlray.data.arrow import group_rows, read_groups, to_table
from rlray.data.history import History, user
from rlray.data.packed import pack_group, unpack_group
from rlray.data.trajectory import Group
from rlray.learner.packing import Sample, pack
from tests.chat.test_incremental import TOOLS, CountingRenderer
from tests.generator.long_episodes import ANSWER, CALL, STOP, TOKENIZER, Repeats, make_recorder, run, take_turn
from tests.generator.scripted import Script, assert_sampled_contexts


async def costs(turns, replies, tools):
    renderer = CountingRenderer(TOKENIZER)
    await run(make_recorder(Repeats(*replies), renderer), 2, tools)  # The template's own experiments are not counted.
    renderer.messages = 0
    renderer.characters = 0
    tracemalloc.start()
    try:
        episode = await run(make_recorder(Repeats(*replies), renderer), turns, tools)
        message = pickle.dumps(pack_group(Group("t", 0, [episode])))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return {"rendered": renderer.messages, "encoded": renderer.characters, "memory": peak, "sent": len(message)}


@pytest.mark.parametrize(("replies", "tools"), [([ANSWER], ()), ([CALL], TOOLS), ([CALL, CALL, ANSWER], TOOLS)])
async def test_ten_times_the_turns_cost_about_ten_times_as_much(replies, tools):
    short = await costs(20, replies, tools)
    long = await costs(200, replies, tools)
    assert {name: long[name] / short[name] for name in long if long[name] > 20 * short[name]} == {}


async def test_every_turn_is_recorded_after_the_prompt_that_transformers_makes():
    script = Script([ANSWER] * 40, [STOP])
    recorder = make_recorder(script)
    episode = await run(recorder, 40)
    assert_sampled_contexts(recorder, script, [ANSWER] * 40)
    messages = episode.history.to_dicts()
    for turn, prompt in enumerate(script.prompts):
        assert prompt == TOKENIZER.apply_chat_template(messages[: 2 * turn + 1], add_generation_prompt=True).input_ids


async def test_conversations_that_take_turns_each_share_their_own_context():
    script = Script([ANSWER] * 60, [STOP])
    recorder = make_recorder(script)
    histories = [History([user(f"You are agent {number}.")]) for number in range(3)]
    for _ in range(20):
        for history in histories:
            await take_turn(recorder, history)
    assert_sampled_contexts(recorder, script, [ANSWER] * 60)
    assert max(segment.length - segment.shared for segment in recorder.segments) < 200
    assert len(pack_group(Group("t", 0, [await run(recorder, 0)])).tokens[0].data) < 60 * 200 * 13


async def test_a_group_encodes_and_sends_its_prompt_once():
    renderer = CountingRenderer(TOKENIZER)
    episodes = [await run(make_recorder(Repeats(ANSWER), renderer), 1, opening="a" * 10_000) for _ in range(8)]
    assert renderer.characters < 11_000
    assert len(pickle.dumps(pack_group(Group("t", 0, episodes)).tokens)) < 4 * 11_000


async def test_every_form_of_an_episode_has_each_segment_in_full():
    script = Script([ANSWER] * 6, [STOP])
    group = Group("t", 0, [await run(make_recorder(script), 3) for _ in range(2)])
    expected = []
    for prompt in script.prompts[:3]:
        columns = {"loss_mask": (False, True), "logprobs": (0.0, -1.0), "versions": (-1, 0)}
        lists = {name: [context] * len(prompt) + [own] * len(ANSWER) for name, (context, own) in columns.items()}
        expected.append(lists | {"token_ids": prompt + ANSWER})

    packed = pack_group(group)
    table = to_table(group_rows(packed))
    assert table["segments"].to_pylist() == [expected, expected]
    assert list(map(vars, with_list_segments(unpack_group(packed)).trajectories[1].segments)) == expected
    (restored,) = read_groups([table])
    assert restored == unpack_group(packed) == group
    assert pack_group(restored).tokens == packed.tokens


async def test_the_learner_computes_200_turns_as_one_tree():
    episode = await run(make_recorder(Repeats(ANSWER)), 200)
    longest = episode.segments[-1].length
    assert longest > 18_000
    (tree,) = pack([Sample(segment, 1.0) for segment in episode.segments], 2048, headroom=0.4)
    assert len(tree.token_ids) < 1.4 * longest
    assert len(tree.trained) == 200 * len(ANSWER)
