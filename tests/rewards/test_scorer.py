"""How the scorer calls reward functions, combines their results, and handles their failures."""

import asyncio
import contextlib
import json

import pytest
from pydantic import ValidationError

from rlray import RunError, UserError
from rlray.buffer.evaluation import evaluation_result, set_metrics
from rlray.buffer.messages import Batch, training_result
from rlray.buffer.metrics import batch_metrics
from rlray.config import RewardSettings
from rlray.data.history import History, assistant, user
from rlray.data.task import Task
from rlray.data.trajectory import Group, Segment, Trajectory, Turn
from rlray.errors import TaskError
from rlray.rewards.scorer import Scorer
from tests.runs import REWARDS

TASK = Task("0", 0, {"answer": "7"}, "Hi")
NONES = [None, None, None]


def open_scorer(reward, **settings):
    """Has one worker, since each further one costs a process start."""
    config = RewardSettings(reward=reward, reward_workers=1, **settings)
    return contextlib.aclosing(Scorer(config, steps=9))


def group_of(replies, lengths=None):
    """A group with one trajectory for each reply. Its prompt holds an example reply."""
    if lengths is None:
        lengths = [2] * len(replies)
    trajectories = []
    for reply, length in zip(replies, lengths, strict=True):
        segment = Segment()
        segment.add_context([9])
        segment.add_sampled([5] * length, [-1] * length, [0] * length)
        history = History([user("Example"), assistant("Example"), user("Hi"), assistant(reply)])
        trajectories.append(Trajectory(0, history, [segment], [Turn(0, 1, 1 + length, "stop")], "done", 0.0))
    return Group("0", 0, trajectories)


async def score_with(scorer, replies, task=TASK, lengths=None, attempts=1):
    group = group_of(replies, lengths)
    await scorer.score(task, group, step=3, attempts=attempts)
    return group


async def scored(reward, replies, task=TASK, lengths=None, attempts=1, **settings):
    """Scores one group with a scorer of its own."""
    async with open_scorer(reward, **settings) as scorer:
        return await score_with(scorer, replies, task, lengths, attempts)


def given(name, values, **keys):
    """A reward function that returns `values`."""
    return {"function": f"{REWARDS}:given", "name": name, "options": {"values": values}, **keys}


def rewards(group):
    return [trajectory.reward for trajectory in group.trajectories]


@pytest.fixture(scope="module")
async def echo_scorer():
    async with open_scorer(f"{REWARDS}:echo") as scorer:
        yield scorer


@pytest.fixture(scope="module")
async def score_columns():
    """A function that scores a group of three with the rewards `a` and `b` at weight 1, and `logged` at weight 0."""
    functions = []
    for name, weight in (("a", 1), ("b", 1), ("logged", 0)):
        options = {"column": name}
        functions.append({"function": f"{REWARDS}:from_column", "name": name, "weight": weight, "options": options})

    async with open_scorer(functions) as scorer:

        async def score_columns(a, b, logged):
            return await score_with(scorer, "xyz", Task("0", 0, {"a": a, "b": b, "logged": logged}, "Hi"))

        yield score_columns


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [("Hi", "Yo"), ([9], "Yo"), ([{"role": "user", "content": "Hi"}], [{"role": "assistant", "content": "Yo"}])],
)
async def test_the_reward_is_called_as_trl_calls_it(echo_scorer, prompt, completion):
    task = Task("0", 0, {"meta": {"a": [1]}, "other": None}, prompt)
    group = await score_with(echo_scorer, ["Yo"] * 4, task)
    assert json.loads(group.trajectories[0].extras["arguments"]) == {
        "prompts": [prompt] * 4,
        "completions": [completion] * 4,
        "completion_ids": [[5, 5]] * 4,
        "meta": [{"a": [1]}] * 4,
        "other": [None] * 4,
        "global_step": 3,
        "max_steps": 9,
        "epoch": 0,
    }
    assert rewards(group) == [1, None, None, 1]
    assert group.metrics == {"calls": 1}


async def test_nested_objects_whose_keys_differ_between_tasks_reach_the_reward_as_written(echo_scorer):
    for meta in ({"a": [1, {"b": None}]}, {"c": "007"}):
        group = await score_with(echo_scorer, ["Yo"], Task("0", 0, {"meta": meta}, "Hi"))
        received = json.loads(group.trajectories[0].extras["arguments"])
        assert received["meta"] == [meta]


async def test_a_column_called_episodes_stays_a_column():
    group = await scored(f"{REWARDS}:witness", ["Yo"], Task("0", 0, {"episodes": 12}, "Hi"))
    assert group.trajectories[0].extras["episode"] == 12


async def test_weighted_functions_are_summed_and_their_parts_logged_apart():
    group = await scored(["gsm8k", given("style", [0.5, {"reward": 1, "tone": 3}], weight=-2)], ["7", "8"])
    assert rewards(group) == [0, -2]
    assert [trajectory.turns[0].rewards[0] for trajectory in group.trajectories] == [0, -2]
    assert group.trajectories[0].parts == {"gsm8k": 1, "gsm8k/correct": 1, "gsm8k/format": 0, "style": 0.5}
    result = evaluation_result(group)
    for row in batch_metrics(Batch(1, [training_result(group)], [])), set_metrics([result]):
        assert {name: value for name, value in row.items() if name.startswith("reward/")} == {
            "reward/gsm8k": 0.5,
            "reward/gsm8k/correct": 0.5,
            "reward/gsm8k/format": 0,
            "reward/style": 0.75,
            "reward/style/tone": 3,
        }


@pytest.mark.parametrize(
    ("a", "b", "logged", "expected"),
    [
        ([1, 2, 3], NONES, NONES, [1, 2, 3]),
        ([1, 2, 3], [1, None, 0], NONES, [2, None, 3]),
        ([1, 2, 3], NONES, [1, None, 0], [1, 2, 3]),
        (NONES, NONES, NONES, NONES),
        (NONES, NONES, [1, 1, 1], NONES),
    ],
)
async def test_none_for_every_episode_skips_the_function_and_none_for_some_leaves_those_unscored(
    score_columns, a, b, logged, expected
):
    assert rewards(await score_columns(a, b, logged)) == expected


async def test_the_unscored_share_is_logged_in_all_and_by_function_with_filtered_groups(score_columns):
    trained = await score_columns(a=[1, 1, 1], b=[1, 1, None], logged=[0, 0, 0])
    filtered = await score_columns(a=[1, 1, 1], b=[1, None, None], logged=[0, 0, 0])
    row = batch_metrics(Batch(1, [training_result(trained)], [training_result(filtered)]))
    assert {name: value for name, value in row.items() if "unscored" in name} == {
        "unscored_share": 0.5,
        "unscored_share/b": 0.5,
    }


async def test_the_overlong_penalty_grows_between_its_bounds_and_leaves_an_unscored_episode_unscored():
    settings = {"lengths": [3, 4, 5, 8, 9, 9], "overlong_tokens": [4, 8], "overlong_penalty": 0.5}
    group = await scored(given("a", [1] * 5 + [None]), "uvwxyz", **settings)
    assert rewards(group) == [1, 1, 0.875, 0.5, 0.5, None]
    assert group.trajectories[2].parts["overlong"] == -0.125
    assert rewards(await scored(None, "uvwxyz", **settings)) == [0, 0, -0.125, -0.5, -0.5, -0.5]


async def test_only_the_failed_function_is_retried_after_growing_pauses(monkeypatch):
    pauses = []
    real_sleep = asyncio.sleep

    async def record_pause(seconds):
        pauses.append(seconds)
        await real_sleep(0)

    monkeypatch.setattr(asyncio, "sleep", record_pause)
    judges = [{"function": f"{REWARDS}:Judge", "name": f"j{n}", "options": {"failures": n}} for n in (0, 3)]
    group = await scored(judges, "xy", attempts=4, reward_backoff=4)
    parts = group.trajectories[0].parts
    assert parts["j0/calls"] == 1
    assert parts["j3/calls"] == 4
    assert group.retries == {"reward": 3}
    for backoff, pause in zip([4, 8, 16], pauses, strict=True):
        assert backoff <= pause <= 1.5 * backoff


async def test_a_task_that_lacks_a_column_is_not_retried():
    group = group_of("xy")
    async with open_scorer("gsm8k") as scorer:
        with pytest.raises(TaskError, match="needs the column 'answer'"):
            await scorer.score(Task("0", 0, {}, "Hi"), group, 0, attempts=3)
    assert group.retries == {"reward": 1}


@pytest.mark.parametrize(
    ("pattern", "limit", "stops"),
    [("N", 0.5, True), ("N", 1, False), ("NN...", 0.5, False), ("NN...", 0.1, True), ("N" * 8 + "." * 40, 0.5, False)],
)
async def test_the_run_stops_once_the_unscored_share_is_clearly_above_its_limit(pattern, limit, stops):
    """In the pattern, which repeats, N is a group that is not scored and a dot is one that is."""
    outcome = pytest.raises(RunError, match=r"env\.max_unscored.*scripted") if stops else contextlib.nullcontext()
    async with open_scorer(f"{REWARDS}:scripted", max_unscored=limit) as scorer:
        with outcome:
            for mark in (pattern * 100)[:100]:
                expected = [None] if mark == "N" else [1]
                group = await score_with(scorer, [json.dumps(expected)])
                assert rewards(group) == expected


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"function": "gsm8k", "options": {"column": "label"}}, r"task 0.*column 'label'.*only \['answer'\]"),
        (["gsm8k", f"{REWARDS}:given"], "given failed: it needs the column 'values'"),
        (f"{REWARDS}:looks_up", "needs the column 'solution'"),
    ],
)
async def test_the_check_names_a_missing_column(reward, message):
    async with open_scorer(reward) as scorer:
        with pytest.raises(UserError, match=message):
            await scorer.check(TASK)


async def test_the_check_only_warns_of_a_failure_that_its_made_up_reply_may_cause():
    async with open_scorer(["gsm8k", f"{REWARDS}:scripted"]) as scorer:
        (warning,) = await scorer.check(TASK)
    assert "scripted failed" in warning
    assert "JSONDecodeError" in warning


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
