"""The user's own Env classes and Gymnasium-style environments. They are in own_code.py."""

import asyncio
import subprocess
import sys

import pytest

from rlray import UserError
from rlray.envs import threads
from tests.generator.scripted import OWN_CODE, own, run_episode, run_group, texts
from tests.patience import LONG_TIMEOUT, SHORT_TIMEOUT

async_and_plain = pytest.mark.parametrize("name", ["Count", "PlainCount"])


def test_the_names_for_users_import_without_the_heavy_libraries():
    script = "import sys; from rlray import *; assert not {'torch', 'ray', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


@async_and_plain
async def test_each_episode_has_its_own_instance_which_is_closed(configure, tmp_path, name):
    close_log = tmp_path / "closed"
    env = own("python", name, options={"goal": 4, "close_log": str(close_log)}, system_prompt="Hi.")
    group = await run_group(configure(env=env), "2", episodes=3)
    expected = ["Hi.", f"Count {group.task_id}", "2", "At 2", "2"]
    assert [texts(episode) for episode in group.trajectories] == [expected] * 3
    assert group.rewards == [4, 4, 4]
    assert close_log.read_text() == "xxx"


@pytest.mark.parametrize(("file", "rows"), [("a.jsonl", '{"name": "Ada"}\n'), ("a.csv", "name;age\nAda;36\n")])
async def test_the_rows_of_a_python_environment_need_no_prompt(configure, tmp_path, file, rows):
    (tmp_path / file).write_text(rows)
    episode = await run_episode(configure(env=own("python", "Count", path=tmp_path / file, max_turns=1)))
    assert texts(episode) == ["Count Ada", "1"]
    assert episode.ending == "max_turns"


async def test_a_python_environment_takes_macro_actions_and_observation_rewards(configure):
    env = own("python", "Count", max_actions=3, observation_rewards={"total": {"weight": 0, "over": "last"}})
    episode = await run_episode(configure(env=env), ["1\n1\n1"])
    assert len(episode.turns) == 4
    assert episode.reward == 11
    assert episode.parts["env/total"] == 11


async def test_all_async_environments_of_a_process_share_one_event_loop(configure):
    config = configure(env=own("python", "Count", options={"fault": "remember"}))
    for _ in range(2):
        group = await run_group(config, episodes=2)
        assert [texts(episode)[0] for episode in group.trajectories] == ["1 loops", "1 loops"]


async def test_the_plain_methods_of_several_episodes_may_block_at_the_same_time(configure):
    group = await run_group(configure(env=own("python", "WaitsForThree")), episodes=3)
    assert group.rewards == [1, 1, 1]


@async_and_plain
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("raise", ["in misbehave", "KeyError: 'broken'"]),
        ("exit", ["SystemExit: 3"]),
        ("nan", ["should be a finite number"]),
        ("tuple", ["should return an Outcome"]),
        ("spin", ["in misbehave", "env.block_timeout"]),
    ],
)
async def test_a_faulty_environment_fails_the_task_with_the_users_own_lines(configure, tmp_path, name, fault, expected):
    close_log = tmp_path / "closed"
    timeout = SHORT_TIMEOUT if fault == "spin" else LONG_TIMEOUT
    env = own("python", name, options={"fault": fault, "close_log": str(close_log)}, attempts=2, block_timeout=timeout)
    group = await run_group(configure(env=env))
    for text in expected:
        assert text in group.error
    assert "threads.py" not in group.error
    assert group.trajectories == []
    assert group.retries == {"episode": 2}
    assert close_log.read_text() == "xx"


async def test_an_endless_await_ends_at_the_episodes_timeout(configure):
    group = await run_group(configure(env=own("python", "Count", options={"fault": "wait"}, episode_timeout=0.2)))
    assert group.retries == {"timeout": 1}


async def test_a_plain_call_that_cannot_be_interrupted_is_abandoned(configure):
    env = own("python", "PlainCount", options={"fault": "block"}, block_timeout=SHORT_TIMEOUT)
    group = await run_group(configure(env=env))
    assert "threading.Event().wait(30)" in group.error


async def test_async_code_that_cannot_be_interrupted_is_named_and_ends_the_generator(configure, caplog, monkeypatch):
    threads._shared_loop.cache_clear()  # A loop warns only once, so this test needs a new one.
    monkeypatch.setattr(threads, "WARN_SECONDS", 0.1)
    monkeypatch.setattr(threads, "GRACE_SECONDS", 0.1)
    config = configure(env=own("python", "Count", options={"fault": "block"}, block_timeout=SHORT_TIMEOUT))
    running = asyncio.create_task(run_group(config))
    while "asyncio.to_thread" not in caplog.text and not running.done():
        await asyncio.sleep(0.01)
    assert not running.done(), "the generator's own loop should have run while the user's was blocked"
    with pytest.RaisesGroup(pytest.RaisesExc(threads.StuckError, match=r"(?s)in misbehave.*cannot be interrupted")):
        await running


@pytest.mark.parametrize(
    ("kind", "name", "options", "message"),
    [
        ("python", "Missing", {}, "env.code: .* has no .*Missing"),
        ("python", "Stepless", {}, "a class with a step method"),
        ("python", "HalfAsync", {}, "all async or all plain"),
        ("python", "Count", {"gaol": 1}, r"cannot be called with \(gaol=...\)"),
        ("agent", "add", {}, "async def run"),
        ("agent", "hasty", {"a": 1}, r"cannot be called with \(task, llm, a=...\)"),
    ],
)
async def test_code_of_the_wrong_form_is_refused_at_the_start(configure, kind, name, options, message):
    with pytest.raises(UserError, match=message):
        await run_group(configure(env=own(kind, name, options=options)))


@pytest.mark.parametrize("old", [False, True])
async def test_a_gym_environment_gets_the_seed_and_the_reply_without_thinking(configure, old):
    config = configure(env=own("gym", "Corridor", options={"old": old}), sampling={"max_tokens": 64})
    group = await run_group(config, ["<think>stay</think> go"])
    (episode,) = group.trajectories
    assert texts(episode)[::2] == [f"Corridor {group.task_id}", "left: 1"]
    assert episode.reward == 1
    assert episode.ending == "done"
    assert episode.env_steps[-1].observation["info"] == {"steps": 2}


async def test_a_gym_environment_gets_a_row_as_options_and_may_truncate(configure, dataset):
    path = dataset([{"prompt": "Walk.", "length": 5}])["path"]
    episode = await run_episode(configure(env=own("gym", "Corridor", options={"limit": 2}, path=path)), ["go"])
    assert texts(episode)[0].startswith("Walk.\n\nCorridor")
    assert texts(episode)[2] == "left: 4"
    assert len(episode.turns) == 2
    assert episode.truncated


@pytest.mark.parametrize(("kind", "reward"), [("python", 5), ("gym", 0), ("openenv", 1), ("agent", 5)])
async def test_every_kind_of_environment_takes_tools(configure, request, kind, reward):
    if kind == "python":
        env = own("python", "Count", options={"goal": 1})
    elif kind == "gym":
        env = own("gym", "Corridor", max_turns=1)
    elif kind == "openenv":
        env = {"url": request.getfixturevalue("games"), "reset": {"turns": 1}}
    else:
        env = own("agent", "using_tools")
    env["tools"] = [f"{OWN_CODE}:add"]
    config = configure(env={"mix": {"one": env}}, sampling={"max_tokens": 99})
    call = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'
    episode = await run_episode(config, [call, "5"], context=4096)
    assert [(message.role, message.content) for message in episode.history][-2:] == [("tool", "5"), ("assistant", "5")]
    assert len(episode.segments) == 1
    assert episode.reward == reward


async def test_each_step_keeps_its_observation_though_the_environment_reuses_the_dict(configure):
    group = await run_group(configure(env=own("gym", "ReusesItsInfo", observation_rewards={"info.score": 1})), "a")
    assert group.rewards == [1 + 2 + 3]
