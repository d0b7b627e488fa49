"""The user's own Env classes and Gymnasium-style environments."""

import asyncio
import subprocess
import sys

import pytest

from rlray import UserError
from rlray.envs import threads
from tests.generator.playing import CODE, own, play, texts

BOTH = pytest.mark.parametrize("name", ["Count", "PlainCount"])


def test_the_names_for_users_import_without_the_heavy_libraries():
    script = "import sys; from rlray import *; assert not {'torch', 'ray', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


@BOTH
async def test_each_episode_has_its_own_instance_which_is_closed(configure, tmp_path, name):
    options = {"goal": 4, "closed": str(tmp_path / "closed")}
    group = await play(configure(env=own("python", name, options=options, system_prompt="Hi.")), "2", plays=3)
    opening = f"Count {group.task_id}"
    assert [texts(each) for each in group.trajectories] == [["Hi.", opening, "2", "At 2", "2"]] * 3
    assert (group.rewards, (tmp_path / "closed").read_text()) == ([4] * 3, "xxx")


@pytest.mark.parametrize(("file", "rows"), [("a.jsonl", '{"name": "Ada"}\n'), ("a.csv", "name;age\nAda;36\n")])
async def test_rows_need_no_prompt(configure, tmp_path, file, rows):
    (tmp_path / file).write_text(rows)
    (episode,) = (await play(configure(env=own("python", "Count", path=tmp_path / file, max_turns=1)))).trajectories
    assert (texts(episode), episode.ending) == (["Count Ada", "1"], "max_turns")


async def test_macro_actions_and_observation_rewards_apply(configure):
    env = own("python", "Count", max_actions=3, observation_rewards={"total": {"weight": 0, "over": "last"}})
    (episode,) = (await play(configure(env=env), ["1\n1\n1"])).trajectories
    assert (len(episode.turns), episode.reward, episode.parts["env/total"]) == (4, 11, 11)


async def test_all_environments_of_a_process_share_one_event_loop(configure):
    config = configure(env=own("python", "Count", options={"fault": "remember"}))
    assert [texts(each)[0] for _ in range(2) for each in (await play(config, plays=2)).trajectories] == ["1 loops"] * 4


async def test_plain_methods_may_block_side_by_side(configure):
    assert (await play(configure(env=own("python", "Rendezvous")), plays=3)).rewards == [1] * 3


@BOTH
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("raise", ["in misbehave", "KeyError: 'broken'"]),
        ("exit", ["SystemExit: 3"]),
        ("nan", ["should be a finite number"]),
        ("tuple", ["should return an Outcome"]),
        ("spin", ["in misbehave", "env.block_timeout"]),
    ],
)
async def test_a_fault_fails_the_task_with_the_users_own_lines(configure, tmp_path, name, fault, said):
    options = {"fault": fault, "closed": str(tmp_path / "closed")}
    group = await play(configure(env=own("python", name, options=options, attempts=2, block_timeout=0.5)))
    assert all(text in group.error for text in said) and "threads.py" not in group.error
    assert (group.trajectories, group.retries, (tmp_path / "closed").read_text()) == ([], {"episode": 2}, "xx")


async def test_an_endless_await_meets_the_episodes_timeout(configure):
    group = await play(configure(env=own("python", "Count", options={"fault": "wait"}, episode_timeout=0.2)))
    assert group.retries == {"timeout": 1}


async def test_a_plain_call_that_cannot_be_interrupted_is_left_behind(configure):
    group = await play(configure(env=own("python", "PlainCount", options={"fault": "block"}, block_timeout=0.3)))
    assert "threading.Event().wait(30)" in group.error


async def test_async_code_that_blocks_for_good_is_named_and_ends_the_generator(configure, caplog, monkeypatch):
    threads._shared_loop.cache_clear()  # Each warns once.
    monkeypatch.setattr(threads, "WARN_SECONDS", 0.1)
    monkeypatch.setattr(threads, "GRACE_SECONDS", 0.1)
    playing = asyncio.create_task(
        play(configure(env=own("python", "Count", options={"fault": "block"}, block_timeout=1)))
    )
    while "asyncio.to_thread" not in caplog.text and not playing.done():
        await asyncio.sleep(0.01)
    assert not playing.done(), "the generator's own loop ran meanwhile"
    with pytest.RaisesGroup(pytest.RaisesExc(threads.StuckError, match=r"(?s)in misbehave.*cannot be interrupted")):
        await playing


@pytest.mark.parametrize(
    ("kind", "name", "options", "message"),
    [
        ("python", "Missing", {}, "env.code: .* has no .*Missing"),
        ("python", "Stepless", {}, "a class with a step method"),
        ("python", "Half", {}, "all async or all plain"),
        ("python", "Count", {"gaol": 1}, r"cannot be called with \(gaol=...\)"),
        ("agent", "add", {}, "async def run"),
        ("agent", "hasty", {"a": 1}, r"cannot be called with \(task, llm, a=...\)"),
    ],
)
async def test_code_of_the_wrong_form_is_refused_at_the_start(configure, kind, name, options, message):
    with pytest.raises(UserError, match=message):
        await play(configure(env=own(kind, name, options=options)))


@pytest.mark.parametrize("old", [False, True])
async def test_a_gym_environment_gets_the_seed_and_the_reply_without_thinking(configure, old):
    config = configure(env=own("gym", "Corridor", options={"old": old}), sampling={"max_tokens": 64})
    group = await play(config, ["<think>stay</think> go"])
    (episode,) = group.trajectories
    assert texts(episode)[::2] == [f"Corridor {group.task_id}", "left: 1"]
    assert (episode.reward, episode.ending, episode.env_steps[-1].observation["info"]) == (1, "done", {"steps": 2})


async def test_a_gym_environment_gets_a_row_as_options_and_may_truncate(configure, dataset):
    path = dataset([{"prompt": "Walk.", "length": 5}])["path"]
    (episode,) = (
        await play(configure(env=own("gym", "Corridor", options={"limit": 2}, path=path)), ["go"])
    ).trajectories
    assert texts(episode)[0].startswith("Walk.\n\nCorridor") and texts(episode)[2] == "left: 4"
    assert (len(episode.turns), episode.truncated) == (2, True)


@pytest.mark.parametrize("kind", ["python", "gym", "openenv", "agent"])
async def test_every_kind_takes_tools(configure, request, kind):
    env = {
        "python": lambda: own("python", "Count", options={"goal": 1}),
        "gym": lambda: own("gym", "Corridor", max_turns=1),
        "openenv": lambda: {"url": request.getfixturevalue("games"), "reset": {"turns": 1}},
        "agent": lambda: own("agent", "using_tools"),
    }[kind]()
    config = configure(env={"mix": {"one": env | {"tools": [f"{CODE}:add"]}}}, sampling={"max_tokens": 99})
    call = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'
    (episode,) = (await play(config, [call, "5"], context=4096)).trajectories
    assert [(message.role, message.content) for message in episode.history][-2:] == [("tool", "5"), ("assistant", "5")]
    assert len(episode.segments) == 1 and episode.reward == {"gym": 0, "openenv": 1}.get(kind, 5)


async def test_each_step_keeps_the_observation_that_it_had(configure):
    group = await play(configure(env=own("gym", "Reusing", observation_rewards={"info.score": 1})), "a")
    assert set(group.rewards) == {1 + 2 + 3}
