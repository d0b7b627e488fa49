"""Groups of episodes against a real OpenEnv server. A scripted stand-in for the engine gives the replies."""

import asyncio
import json
import urllib.request

import pytest

from rlray import RunError
from rlray.config import OpenEnvConfig
from rlray.data.task import Task
from rlray.envs.openenv.client import SessionPool
from rlray.envs.openenv.server import Server
from rlray.generator import group_runner
from rlray.generator.recorder import EpisodeRecorder
from tests import runs
from tests.generator.scripted import TOKENIZER, completion_of, reply_ids, run_lease, texts
from tests.patience import SHORT_TIMEOUT

TASK = Task("7", 7)


class TurnScript:
    """A sampler that says `replies[n]` in turn n of every episode. It first awaits `before(number of the request)`."""

    def __init__(self, replies="aaaa", before=None):
        self.replies = replies
        self.before = before
        self.samplings = []

    async def generate(self, prompt, sampling, seed):
        self.samplings.append(sampling)
        if self.before:
            await self.before(len(self.samplings))
        turn = TOKENIZER.decode(prompt).count("<|im_start|>assistant") - 1
        return completion_of(reply_ids(self.replies[turn]))


@pytest.fixture
def run(configure, games):
    """Runs one group on the game under `route`. Further keywords are settings of `env`."""

    async def run(script=None, route="", episodes=2, eval_set=None, progress_timeout=600, **env):
        config = configure(
            env={"url": games + route} | env,
            eval={"sampling": {"temperature": 0}},
            recovery={"progress_timeout": progress_timeout},
        )
        return await run_lease(config, script or TurnScript(), TASK, episodes, eval_set=eval_set)

    return run


def hold_the_only_session(games):
    """Occupies the server under /single, as another generator or somebody else would."""
    return SessionPool(OpenEnvConfig(url=f"{games}/single")).session({})


def open_sessions(url):
    with urllib.request.urlopen(f"{url}/sessions") as response:
        return json.load(response)["open"]


async def test_a_group_resets_with_its_seed_and_rewards_are_summed_over_turns(run):
    group = await run(TurnScript(["ab", "aü", "ü"]), reset={"turns": 3}, system_prompt="Play.")
    assert len(group.trajectories) == 2
    for episode in group.trajectories:
        assert texts(episode) == ["Play.", "task 7", "ab", "2 left", "aü", "1 left", "ü"]
        assert [turn.rewards for turn in episode.turns] == [[1], [0.5], [0]]
        assert episode.reward == 1.5
        assert episode.ending == "done"


async def test_a_reward_function_adds_to_the_environments_reward_and_sees_the_complete_episode(run):
    reward = [{"function": f"{runs.REWARDS}:witness", "weight": 0.5}]
    script = TurnScript(["no idea", "4", "5"])
    group = await run(script, "/digit", episodes=1, reset={"turns": 9}, max_turns=3, reward=reward)
    (episode,) = group.trajectories
    assert episode.reward == 9.5
    assert episode.parts == {"env": 9, "witness": 1}
    assert [turn.rewards for turn in episode.turns] == [[], [4], [5, 0.5]]
    messages = episode.history.to_dicts()
    assert episode.extras["episode"] == {
        "messages": messages,
        "steps": [
            {"observation": None, "reward": None},
            {"observation": {"text": "got 4", "metadata": {}}, "reward": 4},
            {"observation": {"text": "got 5", "metadata": {}}, "reward": 5},
        ],
        "ending": "max_turns",
        "truncated": True,
    }
    assert episode.extras["prompt"] == messages[:1]
    assert episode.extras["completion"] == messages[1:]
    assert TOKENIZER.decode(episode.extras["ids"]) == "no idea<|im_end|>4<|im_end|>5<|im_end|>"


@pytest.mark.parametrize(("failures", "rewards"), [(1, [3, 3]), (2, [])])
async def test_a_failing_reward_function_is_asked_again_about_the_same_episodes(run, failures, rewards):
    reward = [{"function": f"{runs.REWARDS}:Judge", "options": {"failures": failures}}]
    script = TurnScript()
    group = await run(script, reward=reward, reward_backoff=0, attempts=2)
    assert group.rewards == rewards
    assert group.retries == {"reward": failures}
    assert len(script.samplings) == 4


async def test_evaluation_samples_with_its_own_settings(run):
    script = TurnScript()
    await run(script, eval_set="")
    assert {(sampling.temperature, sampling.max_tokens) for sampling in script.samplings} == {(0, 6)}


async def test_the_turn_limit_is_a_truncation(run):
    group = await run(reset={"turns": 9}, max_turns=2)
    episode = group.trajectories[0]
    assert len(episode.turns) == 2
    assert episode.ending == "max_turns"
    assert episode.history[-1].role == "assistant"


async def test_a_rejected_action_is_explained_to_the_model_and_the_episode_goes_on(run):
    group = await run(TurnScript(["no idea", "I say 12.", "<think>9?</think> 4"]), "/digit", reset={"turns": 1})
    prompt, _, after_unreadable, _, after_rejected, _ = texts(group.trajectories[0])
    assert prompt == "task 7\n\nReply with your digit, as a whole number, at least 0 and at most 9."
    assert "whole number" in after_unreadable
    assert "less than or equal to 9" in after_rejected
    assert group.rewards == [4, 4]
    assert group.retries == {}


async def test_an_observation_larger_than_the_context_ends_only_its_episode(run):
    flooded, normal = await asyncio.gather(run(reset={"flood": 2**21}, episodes=1), run())
    (episode,) = flooded.trajectories
    assert episode.ending == "context"
    assert episode.truncated
    assert episode.reward == 1
    assert [episode.ending for episode in normal.trajectories] == ["done", "done"]


async def test_an_episode_that_never_returns_is_counted_and_run_again_alone(run):
    script = TurnScript(before=lambda request: asyncio.sleep(999 if request == 1 else 0))
    group = await run(script, episode_timeout=SHORT_TIMEOUT)
    assert group.rewards == [2, 2]
    assert group.retries == {"timeout": 1}
    assert len(script.samplings) == 5


async def test_a_step_that_keeps_failing_sets_the_task_aside_without_a_reward(run):
    group = await run(reset={"fail": True}, episodes=1, attempts=2)
    assert group.trajectories == []
    assert group.retries == {"episode": 2}
    assert "the game broke" in group.error


async def test_two_generators_share_a_server_that_allows_one_session_and_leave_none_open(
    run, games, patient_connections
):
    # Together the episodes take longer than either timeout. The wait for a session counts towards neither.
    settings = {"route": "/single", "episodes": 8, "reset": {"delay": 0.15}}
    settings |= {"episode_timeout": SHORT_TIMEOUT, "connect_timeout": SHORT_TIMEOUT}
    for group in await asyncio.gather(run(**settings), run(**settings)):
        assert group.rewards == [2] * 8
        assert group.retries == {}
    runs.wait_for(lambda: open_sessions(games) == 0, 30)


async def test_two_environments_of_one_generator_share_a_server_that_allows_one_session(
    configure, games, patient_connections
):
    env = {"url": f"{games}/single", "reset": {"turns": 1, "delay": 2.5}, "connect_timeout": 2}
    config = configure(env={"mix": {"a": env, "b": env}}, train={"steps": 1, "group_size": 2})
    assert await runs.train(config)
    runs.assert_accounted(config)


async def test_queueing_for_a_session_is_logged_once(run, caplog):
    caplog.set_level("INFO", "rlray")
    await run(route="/single", episodes=4, reset={"delay": 0.05})
    assert caplog.text.count("Episodes are queueing") == 1
    assert "max_concurrent_envs" in caplog.text


@pytest.mark.parametrize("dead_replicas", [[], ["http://127.0.0.1:1"]])
async def test_a_server_that_is_full_for_longer_than_connect_timeout_is_warned_of_and_waited_for(
    run, games, caplog, dead_replicas
):
    async with hold_the_only_session(games):
        urls = [*dead_replicas, f"{games}/single"]
        running = asyncio.create_task(run(url=urls, connect_timeout=SHORT_TIMEOUT, attempts=1))
        while "still is full" not in caplog.text and not running.done():
            await asyncio.sleep(0.05)
        await asyncio.sleep(1)  # The dead replica is tried again meanwhile.
    group = await running
    assert group.rewards == [2, 2]
    assert group.retries == {}
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "max_concurrent_envs" in warning


async def test_a_server_that_stays_full_for_progress_timeout_stops_the_run_and_the_error_names_the_setting(run, games):
    expected = pytest.RaisesExc(RunError, match=r"recovery\.progress_timeout.*max_concurrent_envs")
    async with hold_the_only_session(games):
        with pytest.RaisesGroup(expected):
            await run(route="/single", episodes=1, progress_timeout=0.5)


async def test_replicas_share_the_load_and_a_dead_one_is_passed_over(run, games):
    both_running = asyncio.Barrier(2)
    script = TurnScript(before=lambda request: both_running.wait())
    urls = ["http://127.0.0.1:1", f"{games}/single", games]
    group = await run(script, url=urls, episode_timeout=30, attempts=1)
    assert group.rewards == [2, 2]


async def test_after_a_server_restart_the_episode_is_run_again_from_its_reset(run, tmp_path, monkeypatch):
    monkeypatch.setenv("UVICORN_WS_PING_INTERVAL", "0.2")
    monkeypatch.setenv("UVICORN_WS_PING_TIMEOUT", str(SHORT_TIMEOUT))
    server = Server(str(runs.GAMES), tmp_path / "server.log")

    async def before(request):
        if request == 2:
            server.close()
            server.start()
        if request == 4:  # Generation outlasts the keepalive's timeout, and the connection must survive that.
            await asyncio.sleep(SHORT_TIMEOUT + 2)

    try:
        server.wait_until_up()
        group = await run(TurnScript(before=before), url=server.url, episodes=1, attempts=1)
    finally:
        server.close()
    assert group.retries == {"env_lost": 1}
    assert texts(group.trajectories[0]) == ["task 7", "a", "1 left", "a"]


async def test_one_generator_holds_256_episodes_against_a_slow_server(configure, games, monkeypatch):
    """The model answers no episode until all 256 have their session and are waiting for it."""
    all_waiting = asyncio.Barrier(256)
    chat = EpisodeRecorder.chat

    async def chat_once_all_wait(*arguments):
        await all_waiting.wait()
        return await chat(*arguments)

    monkeypatch.setattr(EpisodeRecorder, "chat", chat_once_all_wait)
    env = {"url": games, "reset": {"turns": 1, "delay": 1}, "episode_timeout": 120, "attempts": 1}
    config = configure(env=env, train={"steps": 1, "groups_per_step": 32, "group_size": 8})
    await runs.train(config)
    runs.assert_accounted(config)
    assert {row["generator"] for row in runs.episodes(config) if not row["retries"]} == {"generator-0"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"observation_rewards": {"metadata.timestamp": 0}, "reset": {"luck": "shown"}}, ["began diff", "timestamp"]),
        ({}, []),
    ],
)
async def test_a_run_warns_once_of_an_ignored_seed_and_of_a_field_that_never_comes(
    configure, games, caplog, monkeypatch, settings, expected
):
    monkeypatch.setattr(group_runner, "REVIEWED_GROUPS", 2)
    await runs.train(configure(env={"url": f"{games}/secret", "max_turns": 1} | settings, train={"steps": 2}))
    warnings = [record.getMessage() for record in caplog.records if record.name == group_runner.__name__]
    for part, warning in zip(expected, warnings, strict=True):
        assert part in warning
