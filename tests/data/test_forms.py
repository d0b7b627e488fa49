import pickle

import pyarrow.parquet as pq
import pytest

from rlray.data import arrow
from rlray.data.arrow import from_parquet, group_rows, read_groups, to_parquet, to_table, to_tables
from rlray.data.history import History, ToolCall, assistant, system, user
from rlray.data.observation import EnvStep
from rlray.data.packed import TokenCounts, pack_group, unpack_group
from rlray.data.segment import Segment
from rlray.data.task import derive_seed
from rlray.data.trajectory import Group
from tests.groups import chain, make_group

MESSAGES = [
    {"role": "user", "content": "Weather?"},
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "I should look.",
        "tool_calls": [{"id": "1", "type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}],
    },
    {"role": "tool", "content": "Blue", "tool_call_id": "1"},
]
GROUPS = [make_group(3, [1.0, None, 0.25]), Group("t", 4, [], error="broken"), make_group(5, [None, 1.0])]
GROUPS[0].trajectories[0].parts = {"gsm8k": 1.0, "gsm8k/correct": 1.0, "judge": None}


def test_a_history_goes_to_and_from_message_dicts_with_tool_calls():
    history = History.from_dicts(MESSAGES)
    assert history[1].tool_calls == (ToolCall("look", {"at": "sky"}, "1"),)
    history.append(assistant("Fine."))
    history.extend([user("Thanks.")])
    assert history.to_dicts() == [*MESSAGES, assistant("Fine.").to_dict(), {"role": "user", "content": "Thanks."}]


def test_a_system_prompt_is_added_only_where_there_is_none():
    history = History([user("a")]).with_system("first")
    assert history.with_system("second") == History([system("first"), user("a")])


@pytest.mark.parametrize("message", ["hi", {"content": "hi"}, {"role": "user", "content": 3}, {"role": "user"}])
def test_a_malformed_message_is_refused(message):
    with pytest.raises(ValueError, match="message"):
        History.from_dicts([message])


@pytest.mark.parametrize("group", GROUPS)
def test_a_packed_group_unpacks_to_an_equal_one(group):
    assert unpack_group(pickle.loads(pickle.dumps(pack_group(group)))) == group


def test_a_packed_token_takes_13_bytes_and_the_summary_does_not_grow_with_the_tokens():
    short = pack_group(Group("t", 0, [chain([5] * 1000, [-1.0] * 1000)]))
    long = pack_group(Group("t", 0, [chain([5] * 3000, [-1.0] * 3000)]))
    assert len(long.tokens[0].data) - len(short.tokens[0].data) == 13 * 2000
    assert len(pickle.dumps(long.summary)) == len(pickle.dumps(short.summary))


def test_a_segment_has_its_parents_tokens_as_context_and_cannot_change_them():
    (parent,) = chain([3, 4], [-1.0, -2.0]).segments
    child = Segment.after(parent, 3)
    child.add_sampled([5], [-3.0], [2])
    parent.add_context([9])
    assert child == Segment([1, 7, 3, 5], [False, False, False, True], [0, 0, 0, -3], [-1, -1, -1, 2])
    assert Segment.after(child, 2).token_ids.tolist() == [1, 7]
    with pytest.raises(ValueError, match="read-only"):
        child.token_ids[0] = 8
    child.token_ids = [8, 7, 3, 5]
    assert child == Segment([8, 7, 3, 5], [False, False, False, True], [0, 0, 0, -3], [-1, -1, -1, 2])
    assert parent.token_ids[0] == 1


def test_equal_segments_each_keep_their_sampled_tokens_when_packed():
    episode = chain([3, 4], [-1.0, -2.0])
    episode.segments += chain([3, 4], [-5.0, -6.0]).segments
    group = Group("t", 0, [episode, chain([3, 4], [-7.0, -8.0])])
    assert unpack_group(pack_group(group)) == group


def test_token_counts_tell_shared_prefixes_from_the_rest():
    one_segment = chain([3, 4, 5], [-1.0] * 3)
    two_segments = chain([3, 6], [-1.0] * 2)
    two_segments.segments.append(Segment([1, 7, 8], [False, False, True], [0, 0, -1], [-1, -1, 0]))
    counts = pack_group(Group("t", 0, [one_segment, two_segments])).counts
    assert counts == TokenCounts(common=2, distinct=[5, 5], total=[5, 7])


def test_raw_observations_stay_on_the_generator():
    group = make_group(0, [1.0])
    group.trajectories[0].env_steps = [EnvStep({"board": "secret"}, 1.0)]
    assert b"secret" not in pickle.dumps(pack_group(group))


@pytest.mark.parametrize(("table_tokens", "row_groups"), [(2**20, 1), (1, 6)])
def test_groups_survive_parquet_in_one_row_group_or_several(tmp_path, monkeypatch, table_tokens, row_groups):
    monkeypatch.setattr(arrow, "TABLE_TOKENS", table_tokens)
    data = to_parquet(to_tables(row for group in GROUPS for row in group_rows(pack_group(group))))
    assert len(list(from_parquet(data))) == row_groups
    assert list(read_groups(from_parquet(data))) == GROUPS
    (tmp_path / "groups.parquet").write_bytes(data)
    table = pq.read_table(tmp_path / "groups.parquet")
    assert table["status"].to_pylist() == ["ready"] * 3 + ["set_aside"] + ["filtered"] * 2
    assert table.schema.metadata[b"rlray.trajectories.version"] == b"1"


def test_the_rows_of_a_trained_group_have_its_step_status_and_advantages():
    first, unscored, _ = to_table(group_rows(pack_group(GROUPS[0]), 7, [0.5, None, -0.5])).to_pylist()
    assert (first["status"], first["step"], first["steps"], first["turns"][0]["advantage"]) == ("trained", 7, [7], 0.5)
    assert (unscored["status"], unscored["step"], unscored["steps"], unscored["reward"]) == ("unscored", None, [], None)
    (segment,) = first["segments"]
    assert (segment["loss_mask"][0], segment["logprobs"][0], segment["versions"][0]) == (False, 0, -1)


def test_each_turn_has_its_own_advantage_and_the_row_that_of_the_first():
    *_, row = to_table(group_rows(pack_group(GROUPS[0]), 7, [[0.5], None, [1.0, 2.0, 3.0]])).to_pylist()
    assert (row["advantage"], [turn["advantage"] for turn in row["turns"]]) == (1, [1, 2, 3])


def test_derived_seeds_never_change():
    assert derive_seed(0, 1, "a") == 7741464581364931028
