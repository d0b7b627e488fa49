"""Reward functions in real worker processes: timeouts, crashes, concurrency and imports."""

import asyncio
import contextlib

import psutil
import pytest

from rlray import UserError
from rlray.config import RewardSettings
from rlray.errors import TaskError
from rlray.rewards.pool import RewardPool
from rlray.workers import Worker
from tests.patience import LONG_TIMEOUT
from tests.runs import REWARDS

# The indexes of the pool's plain function and of its async one.
SCRIPTED = 0
AWAITED = 1


@pytest.fixture(autouse=True)
def only_endless_calls_are_late(monkeypatch):
    """Once a worker has a call that ends by itself, that call gets all the time that a busy machine may need."""
    plain = Worker.ask

    async def ask(self, request, timeout):
        if "arguments" in request and request["arguments"]["completions"] not in (["loop"], ["wait"]):
            return await plain(self, request | {"timeout": LONG_TIMEOUT}, LONG_TIMEOUT)
        return await plain(self, request, timeout)

    monkeypatch.setattr(Worker, "ask", ask)


@pytest.fixture(scope="module")
async def score():
    """A function that scores one completion, which tells the reward function what to do."""
    settings = RewardSettings(reward=[f"{REWARDS}:scripted", f"{REWARDS}:awaited"], reward_timeout=1.5)
    async with contextlib.aclosing(RewardPool(settings)) as pool:

        async def score(script, function=SCRIPTED):
            scores = await pool.score(function, {"completions": [script], "unwanted": [1]}, [], {})
            return scores.rewards

        yield score


async def test_after_three_endless_loops_a_good_sample_is_scored_and_the_loops_are_gone(score):
    workers = {int(pid) for (pid,) in await asyncio.gather(score("pid"), score("pid"))}
    calls = [score("loop"), score("loop"), score("loop"), score("[0.5]")]
    *loops, good = await asyncio.gather(*calls, return_exceptions=True)
    assert good == [0.5]
    assert all("env.reward_timeout" in str(error) for error in loops)
    assert len(workers) == 2
    assert not any(psutil.pid_exists(pid) for pid in workers)


@pytest.mark.parametrize(("script", "function"), [("alarm", SCRIPTED), ("alarm", AWAITED), ("own loop", SCRIPTED)])
async def test_a_reward_may_use_signals_or_an_event_loop_of_its_own(score, script, function):
    assert await score(script, function) == [1]


@pytest.mark.parametrize("function", [SCRIPTED, AWAITED])
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit", "ended with status 3"),
        ("1.0", "one float or None for each of 1"),
        ("[1, 2]", "one float or None for each of 1"),
        ('["1"]', "finite number or None"),
        ("[Infinity]", "finite number or None"),
        ('[{"correct": 1}]', "needs the key 'reward'"),
        ('[{"reward": 1, "why": "good"}]', "the part 'why' should be a finite number"),
        ("not json", r"(?s)Traceback.*functions.py.*JSONDecodeError"),
    ],
)
async def test_a_failure_is_an_error_and_the_next_call_works(score, script, message, function):
    with pytest.raises(TaskError, match=message):
        await score(script, function)
    assert await score("[null]", function) == [None]


async def test_an_async_call_that_waits_too_long_is_cancelled_and_its_worker_kept(score, monkeypatch):
    monkeypatch.setattr("rlray.rewards.pool.CANCEL_GRACE", LONG_TIMEOUT)
    before = await score("pid", AWAITED)
    with pytest.raises(TaskError, match=r"env\.reward_timeout"):
        await score("wait", AWAITED)
    assert await score("pid", AWAITED) == before


async def test_an_async_call_that_blocks_its_worker_fails_alone(score, monkeypatch):
    monkeypatch.setattr("rlray.rewards.pool.CANCEL_GRACE", 0.1)  # The blocked worker will never answer.
    (worker,) = await score("pid", AWAITED)
    loop, good = await asyncio.gather(score("loop", AWAITED), score("[0.5]", AWAITED), return_exceptions=True)
    assert good == [0.5]
    assert "env.reward_timeout" in str(loop)
    assert not psutil.pid_exists(int(worker))


@pytest.mark.parametrize("function", [SCRIPTED, AWAITED])
async def test_the_answer_to_a_cancelled_call_is_not_taken_for_the_next(score, function):
    await score("[0]", function)
    call = asyncio.create_task(score("[1]", function))
    await asyncio.sleep(0)
    call.cancel()
    assert await score("[2]", function) == [2]
    assert call.cancelled()


async def test_async_calls_run_concurrently_up_to_their_limit_whatever_the_number_of_workers():
    judge = {"function": f"{REWARDS}:Judge", "options": {"quorum": 40}}
    settings = RewardSettings(reward=judge, reward_workers=1, reward_concurrency=40)
    async with contextlib.aclosing(RewardPool(settings)) as pool:
        calls = [pool.score(0, {"completions": ["a"]}, [], {}) for _ in range(120)]
        results = await asyncio.gather(*calls)
    assert max(scores.parts[0]["peak"] for scores in results) == 40


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("gsm", "code, gsm8k, ifeval, judge, math, file.py:function"),
        ("nowhere.py:score", "nowhere.py is neither"),
        ("no_such_module:score", "No module named"),
        (f"{REWARDS}:absent", "has no function absent"),
        ("bad.py:score", "failed at line 2: NameError"),
        ("exits.py:score", "ended with status 4"),
        ({"function": "gsm8k", "options": {"colum": "a"}}, "option colum: there is no such option"),
        ({"function": f"{REWARDS}:given", "options": {"value": 1}}, "has no option 'value'"),
        ({"function": f"{REWARDS}:Judge", "options": {"model": 1}}, "unexpected keyword argument 'model'"),
    ],
)
async def test_a_reward_that_cannot_be_imported_is_the_users_error(tmp_path, monkeypatch, reward, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "beside.py").touch()
    (tmp_path / "bad.py").write_text("import beside\nundefined\n")
    (tmp_path / "exits.py").write_text("import os; os._exit(4)\n")
    with pytest.raises(UserError, match=message):
        await RewardPool(RewardSettings(reward=reward)).start()
