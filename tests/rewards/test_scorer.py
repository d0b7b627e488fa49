import asyncio
import contextlib
import json

import pytest
from pydantic import ValidationError

from rlray import RunError, UserError
from rlray.buffer.evaluation import set_figures
from rlray.buffer.results import evaluation_result
from rlray.config import RewardSettings
from rlray.data.history import History, assistant, user
from rlray.data.task import Task
from rlray.data.trajectory import Group, Segment, Trajectory, Turn
from rlray.errors import TaskError
from rlray.learner.metrics import batch_metrics
from rlray.rewards.scorer import Scorer
from tests.runs import REWARDS

TASK = Task("0", 0, {"answer": "7"}, "Hi")


def scoring(reward, **settings):
    return contextlib.aclosing(Scorer(RewardSettings(reward=reward, **settings), steps=9))


def group_of(replies, lengths=None):
    plays = []
    for reply, length in zip(replies, lengths or [2] * len(replies), strict=True):
        segment = Segment()
        segment.add_context([9])
        segment.add_sampled([5] * length, [-1] * length, [0] * length)
        history = History([user("Example"), assistant("Example"), user("Hi"), assistant(reply)])
        plays.append(Trajectory(0, history, [segment], [Turn(0, 1, 1 + length, "stop")], "done", 0.0))
    return Group("0", 0, plays)


async def scored(reward, replies, task=TASK, lengths=None, attempts=1, **settings):
    async with scoring(reward, **settings) as scorer:
        await scorer.score(task, group := group_of(replies, lengths), 3, attempts)
    return group


def given(name, values, **keys):
    return {"function": f"{REWARDS}:given", "name": name, "options": {"values": values}, **keys}


def rewards(group):
    return [play.reward for play in group.trajectories]


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [("Hi", "Yo"), ([9], "Yo"), ([{"role": "user", "content": "Hi"}], [{"role": "assistant", "content": "Yo"}])],
)
async def test_the_reward_is_called_as_trl_calls_it(prompt, completion):
    group = await scored(f"{REWARDS}:echo", ["Yo"] * 4, Task("0", 0, {"meta": {"a": [1]}, "other": None}, prompt))
    assert json.loads(group.trajectories[0].extras["arguments"]) == {
        "prompts": [prompt] * 4,
        "completions": [completion] * 4,
        "completion_ids": [[5, 5]] * 4,
        "meta": [{"a": [1]}] * 4,
        "other": [None] * 4,
        "global_step": 3,
        "max_steps": 9,
    }
    assert (rewards(group), group.metrics) == ([1, None, None, 1], {"calls": 1})


async def test_nested_objects_whose_keys_differ_between_tasks_reach_the_reward_as_written():
    async with scoring(f"{REWARDS}:echo") as scorer:
        for meta in ({"a": [1, {"b": None}]}, {"c": "007"}):
            await scorer.score(Task("0", 0, {"meta": meta}, "Hi"), group := group_of(["Yo"]), 0)
            assert json.loads(group.trajectories[0].extras["arguments"])["meta"] == [meta]


async def test_a_column_called_episodes_stays_a_column():
    group = await scored(f"{REWARDS}:witness", ["Yo"], Task("0", 0, {"episodes": 12}, "Hi"))
    assert group.trajectories[0].extras["episode"] == 12


async def test_weighted_functions_are_summed_and_their_parts_logged_apart():
    group = await scored(["gsm8k", given("style", [0.5, {"reward": 1, "tone": 3}], weight=-2)], ["7", "8"])
    assert rewards(group) == [0, -2] == [play.turns[0].rewards[0] for play in group.trajectories]
    assert group.trajectories[0].parts == {"gsm8k": 1, "gsm8k/correct": 1, "gsm8k/format": 0, "style": 0.5}
    result = evaluation_result(group)
    for row in batch_metrics(1, [group], [], ()), set_figures([result]):
        assert {name: value for name, value in row.items() if name.startswith("reward/")} == {
            "reward/gsm8k": 0.5,
            "reward/gsm8k/correct": 0.5,
            "reward/gsm8k/format": 0,
            "reward/style": 0.75,
            "reward/style/tone": 3,
        }


@pytest.mark.parametrize(
    ("first", "second", "weight", "expected"),
    [
        ([1, 2, 3], [None] * 3, 1, [1, 2, 3]),
        ([1, 2, 3], [1, None, 0], 1, [2, None, 3]),
        ([1, 2, 3], [1, None, 0], 0, [1, 2, 3]),
        ([None] * 3, [None] * 3, 1, [None] * 3),
        ([None] * 3, [1, 1, 1], 0, [None] * 3),
    ],
)
async def test_none_leaves_out_the_function_for_a_whole_group_and_else_the_episode(first, second, weight, expected):
    assert rewards(await scored([given("a", first), given("b", second, weight=weight)], "xyz")) == expected


async def test_the_unscored_share_is_logged_in_all_and_by_function_with_filtered_groups():
    trained, filtered = [await scored([given("a", [1] * 3), given("b", [1, b, None])], "xyz") for b in (1, None)]
    row = batch_metrics(1, [trained], [filtered], ())
    assert {name: value for name, value in row.items() if "unscored" in name} == {
        "unscored_share": 0.5,
        "unscored_share/b": 0.5,
    }


async def test_the_overlong_penalty_grows_between_its_bounds_and_scores_nothing_itself():
    settings = {"lengths": [3, 4, 5, 8, 9, 9], "overlong_tokens": [4, 8], "overlong_penalty": 0.5}
    group = await scored(given("a", [1] * 5 + [None]), "uvwxyz", **settings)
    assert rewards(group) == [1, 1, 0.875, 0.5, 0.5, None] and group.trajectories[2].parts["overlong"] == -0.125
    assert rewards(await scored(None, "uvwxyz", **settings)) == [0, 0, -0.125, -0.5, -0.5, -0.5]


async def test_only_the_failed_function_is_tried_again_after_growing_pauses(monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    judges = [{"function": f"{REWARDS}:Judge", "name": f"j{n}", "options": {"failures": n}} for n in (0, 3)]
    group = await scored(judges, "xy", attempts=4, reward_backoff=4)
    parts = group.trajectories[0].parts
    assert (parts["j0/calls"], parts["j3/calls"], group.retries) == (1, 4, {"reward": 3})
    assert all(least <= pause <= 1.5 * least for least, pause in zip([4, 8, 16], pauses, strict=True))


async def test_a_task_that_lacks_a_column_is_not_tried_again():
    async with scoring("gsm8k") as scorer:
        with pytest.raises(TaskError, match="needs the column 'answer'"):
            await scorer.score(Task("0", 0, {}, "Hi"), group := group_of("xy"), 0, attempts=3)
    assert group.retries == {"reward": 1}


@pytest.mark.parametrize(
    ("pattern", "limit", "stops"),
    [("N", 0.5, True), ("N", 1, False), ("NN...", 0.5, False), ("NN...", 0.1, True), ("N" * 8 + "." * 40, 0.5, False)],
)
async def test_the_run_stops_once_the_unscored_share_is_clearly_above_its_limit(pattern, limit, stops):
    outcome = pytest.raises(RunError, match=r"env\.max_unscored.*scripted") if stops else contextlib.nullcontext()
    async with scoring(f"{REWARDS}:scripted", max_unscored=limit) as scorer:
        with outcome:
            for mark in (pattern * 100)[:100]:
                await scorer.score(TASK, group := group_of(["[null]" if mark == "N" else "[1]"]), 0)
                assert rewards(group) == [None if mark == "N" else 1]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"function": "gsm8k", "options": {"column": "label"}}, r"task 0.*column 'label'.*only \['answer'\]"),
        (["gsm8k", f"{REWARDS}:given"], "given failed: it needs the column 'values'"),
        (f"{REWARDS}:looks_up", "needs the column 'solution'"),
    ],
)
async def test_the_check_names_a_missing_column(reward, message):
    async with scoring(reward) as scorer:
        with pytest.raises(UserError, match=message):
            await scorer.check(TASK)


async def test_the_check_only_warns_of_a_failure_that_its_made_up_reply_may_cause():
    async with scoring(["gsm8k", f"{REWARDS}:scripted"]) as scorer:
        (warning,) = await scorer.check(TASK)
    assert "scripted failed" in warning and "JSONDecodeError" in warning


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": ["a.py:score", "b.py:score"]}, "logged as 'score'"),
        ({"reward": "a.py:env"}, "logged as 'env'"),
        ({"reward": [{"function": "math", "wieght": 2}]}, "wieght is none of them"),
        ({"reward": [{"function": "math", "weight": "heavy"}]}, "reward.0.weight"),
        ({"overlong_tokens": [8, 8]}, "start < end"),
    ],
)
def test_wrong_settings_give_one_error(settings, message):
    with pytest.raises(ValidationError, match=f"(?s)^1 validation error.*{message}"):
        RewardSettings(**settings)
