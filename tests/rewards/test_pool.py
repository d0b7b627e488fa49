import asyncio
import contextlib

import psutil
import pytest

from rlray import UserError
from rlray.errors import TaskError
from rlray.rewards.pool import RewardPool
from tests.runs import REWARDS


@pytest.fixture
async def score():
    async with contextlib.aclosing(RewardPool(f"{REWARDS}:scripted", workers=2, timeout=2)) as pool:

        async def score(script):
            return (await pool.score({"completions": [script], "unwanted": [1]}, {})).rewards

        yield score


async def test_after_three_endless_loops_a_good_sample_is_scored_and_the_loops_are_gone(score):
    workers = {int(pid) for (pid,) in await asyncio.gather(score("pid"), score("pid"))}
    *loops, good = await asyncio.gather(*map(score, ["loop", "loop", "loop", "[0.5]"]), return_exceptions=True)
    assert good == [0.5] and all("env.reward_timeout" in str(error) for error in loops)
    assert len(workers) == 2 and not any(map(psutil.pid_exists, workers))


async def test_a_reward_may_use_signals(score):
    assert await score("alarm") == [1]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit", "ended with status 3"),
        ("1.0", "one float or None for each of 1"),
        ("[1, 2]", "one float or None for each of 1"),
        ('["1"]', "finite number or None"),
        ("[Infinity]", "finite number or None"),
        ("not json", r"(?s)Traceback.*functions.py.*JSONDecodeError"),
    ],
)
async def test_a_failure_is_an_error_and_the_next_call_works(score, script, message):
    with pytest.raises(TaskError, match=message):
        await score(script)
    assert await score("[null]") == [None]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("score", "file.py:function"),
        ("nowhere.py:score", "nowhere.py is neither"),
        ("no_such_module:score", "No module named"),
        (f"{REWARDS}:absent", "has no function absent"),
        ("{folder}/bad.py:score", "failed at line 2: NameError"),
    ],
)
async def test_a_reward_that_cannot_be_imported_is_the_users_error(tmp_path, spec, message):
    (tmp_path / "beside.py").touch()
    (tmp_path / "bad.py").write_text("import beside\nundefined\n")
    with pytest.raises(UserError, match=message):
        await RewardPool(spec.format(folder=tmp_path), 1, 1).start()
