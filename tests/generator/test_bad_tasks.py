"""Whatever goes wrong in one episode is its task's failure, and reaches neither the generator nor the buffer."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rlray import RunError
from rlray.buffer.messages import Batch, Lease, LeaseId
from rlray.buffer.metrics import batch_metrics, limit_metrics
from rlray.data.arrow import group_rows, to_table
from rlray.data.task import Task
from rlray.envs.openenv.blame import rejection
from rlray.envs.openenv.client import ServerError, parse_observation, parse_reply
from rlray.envs.tasks import RunTasks
from rlray.errors import TaskError
from rlray.generator.group_runner import EngineError
from rlray.generator.results import result_of
from tests import runs
from tests.generator.scripted import run_group

BAD_CODE = Path(__file__).parents[1] / "envs" / "bad_code.py"


def bad_env(fault, max_turns=2, **options):
    code = {"code": f"{BAD_CODE}:OneBadTask", "options": {"fault": fault, **options}}
    return {"type": "python", "attempts": 2, "max_turns": max_turns} | code


def result(group, eval_set=None):
    return result_of(Lease(LeaseId(1, 1), Task(group.task_id, 0), (), group.id, 1, eval_set), group)


@pytest.mark.parametrize("eval_set", [None, ""])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("half an emoji", "Traceback"),
        ("a file name that is not UTF-8", "Traceback"),
        ("half an emoji that the model never reads", "surrogates not allowed"),
        ("a datetime", "datetime is not JSON serializable"),
        ("deep nesting", "RecursionError"),
        ("nesting that only a later copy would fail on", "nested more than 100 levels"),
        ("a deep observation", "an observation should be JSON"),
        ("a huge int", "should be a finite number"),
        ("the lowest float", "a reward is -1.8e+308"),
        ("two rewards that overflow", "OverflowError"),
    ],
)
async def test_a_bad_episode_fails_its_task_with_its_id_and_the_cause(configure, fault, cause, eval_set):
    group = await run_group(configure(env=bad_env(fault)), episodes=2)
    failed = result(group, eval_set)
    assert failed.problem.startswith(f"task {group.task_id}: ")
    assert cause in failed.problem
    assert to_table(group_rows(failed.packed))["status"].to_pylist() == ["set_aside"]


async def test_a_run_trains_on_past_a_bad_task_and_names_it(configure, caplog):
    bad = RunTasks(configure(env=bad_env("half an emoji"))).training.task_at(3).id
    config = configure(env=bad_env("half an emoji", task_id=bad))
    assert await runs.train(config)
    assert [row["task_id"] for row in runs.episodes(config, "set_aside")] == [bad]
    assert len(runs.episodes(config, "trained")) == 4 * 2 * 4
    assert f"Not trained: task {bad}: an episode failed:\nTraceback" in caplog.text


async def test_a_run_in_which_most_tasks_are_bad_still_stops(configure):
    with pytest.raises(RunError, match=r"(?s)Most tasks fail.*datetime"):
        await runs.train(configure(env=bad_env("a datetime")))


async def test_a_fault_of_the_engine_is_no_failure_of_the_task(configure):
    with pytest.raises(ExceptionGroup) as raised:
        await run_group(configure(), [ValueError("the engine is dead")])
    assert raised.group_contains(EngineError, match="the engine is dead")


async def test_extreme_parts_and_logged_metrics_leave_the_steps_metrics_intact(configure, dataset):
    env = dataset() | {"reward": f"{BAD_CODE}:logs_extremes"}
    good = result(await run_group(configure(env=env), episodes=2))
    assert batch_metrics(Batch(1, [good, good], []))["reward"] == 0.5


def test_a_servers_odd_replies_are_task_errors():
    with pytest.raises(TaskError, match="no OpenEnv observation"):
        parse_observation({"observation": {}, "reward": 10**400})
    with pytest.raises(TaskError, match="no OpenEnv message"):
        parse_reply('{"type": "observation", "data": ' + "[" * 100_000)
    error = ServerError({"code": "VALIDATION_ERROR", "message": "Invalid message", "errors": None})
    assert rejection(error, {"move": 1}, {"move"}, None) == "Invalid message"


@pytest.mark.parametrize(
    ("settings", "reply", "context", "limit"),
    [
        ({}, "a", 512, "max_turns"),
        ({}, "a long reply", 512, "max_tokens"),
        ({"max_episode_tokens": 3}, "a", 512, "max_episode_tokens"),
        ({"max_turns": 50}, "a", 100, "context"),
    ],
)
async def test_the_limit_that_cut_an_episode_short_is_recorded(configure, monkeypatch, settings, reply, context, limit):
    monkeypatch.setenv("JUDGE_KEY", "k")
    config = configure(env=bad_env("a secret", max_turns=3) | settings)
    group = await run_group(config, [reply], episodes=2, context=context)
    assert limit_metrics(Batch(1, [result(group)], []), 6) == {f"truncated_share/{limit}": 1}


HUGE_OBSERVATION = """
import asyncio, json, resource, sys
import psutil
from rlray import Config
from tests.generator import scripted

config = Config(model="m", output="o", env=json.loads(sys.argv[1]))
asyncio.run(scripted.run_episode(config.model_copy(update={"env": config.env.model_copy(update={"max_turns": 1})})))
cap = psutil.Process().memory_info().data + 400 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
print(asyncio.run(scripted.run_episode(config, context=32768)).ending)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on a process's data")
def test_an_observation_of_64_mib_is_refused_by_its_size_under_a_memory_cap():
    """Encoding it would take over 10 GiB."""
    command = [sys.executable, "-c", HUGE_OBSERVATION, json.dumps(bad_env("a huge observation"))]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=BAD_CODE.parents[2])
    assert ran.stdout == "context\n", ran.stderr
