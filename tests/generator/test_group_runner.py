"""Episodes against a real OpenEnv server. The replies come from a scripted stand-in for the engine."""

import asyncio
import json
import urllib.request

import pytest

from rlray import RunError
from rlray.buffer.messages import Lease, LeaseId
from rlray.chat.renderer import Renderer
from rlray.config import OpenEnvConfig
from rlray.data.task import Task
from rlray.engines.base import Completion
from rlray.envs.openenv.client import SessionPool
from rlray.envs.openenv.server import Server
from rlray.errors import TaskError
from rlray.generator.env_runner import open_env_runners
from rlray.generator.group_runner import GroupRunner
from tests.runs import GAMES, REWARDS, wait_for
from tests.tiny import END, make_tokenizer

TOKENIZER = make_tokenizer()


class Script:
    """Gives `replies` turn by turn, after awaiting `before(call number)`."""

    def __init__(self, replies, before):
        self.replies, self.before, self.samplings = replies, before, []

    async def generate(self, prompt, sampling, seed):
        self.samplings.append(sampling)
        await self.before(len(self.samplings))
        ids = [*TOKENIZER.encode(self.replies[TOKENIZER.decode(prompt).count("<|im_start|>assistant") - 1]), END]
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids), "stop")


@pytest.fixture
def play(configure, games):
    async def play(
        replies="aaaa", path="", plays=2, before=lambda call: asyncio.sleep(0), evaluation=False, recovery=None, **env
    ):
        config = configure(
            env={"url": games + path} | env, eval={"sampling": {"temperature": 0}}, recovery=recovery or {}
        )
        play.script = Script(replies, before)
        async with open_env_runners(config) as stages:
            player = GroupRunner("generator", config, play.script, Renderer(TOKENIZER), 512, stages)
            lease = Lease(LeaseId(1, 1), Task("7", 7), tuple(range(plays)), 0, 1, "" if evaluation else None)
            return await player.run(lease)

    return play


def texts(trajectory):
    return [message.content for message in trajectory.history]


def open_sessions(url):
    with urllib.request.urlopen(f"{url}/sessions") as response:
        return json.load(response)["open"]


async def test_a_group_resets_with_its_seed_and_rewards_are_summed_over_turns(play):
    group = await play(["ab", "aü", "ü"], reset={"turns": 3}, system_prompt="Play.")
    for episode in group.trajectories:
        assert texts(episode) == ["Play.", "task 7", "ab", "2 left", "aü", "1 left", "ü"]
        assert [turn.rewards for turn in episode.turns] == [[1], [0.5], [0]]
        assert (episode.reward, episode.ending) == (1.5, "done")


async def test_a_function_adds_to_the_environments_reward_and_sees_the_whole_episode(play):
    reward = [{"function": f"{REWARDS}:witness", "weight": 0.5}]
    group = await play(["no idea", "4", "5"], "/digit", plays=1, reset={"turns": 9}, max_turns=3, reward=reward)
    (episode,) = group.trajectories
    assert (episode.reward, episode.parts) == (9.5, {"env": 9, "witness": 1})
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
    assert (episode.extras["prompt"], episode.extras["completion"]) == (messages[:1], messages[1:])
    assert TOKENIZER.decode(episode.extras["ids"]) == "no idea<|im_end|>4<|im_end|>5<|im_end|>"


@pytest.mark.parametrize(("failures", "rewards"), [(1, [3, 3]), (2, [])])
async def test_a_failing_judge_is_asked_again_about_the_same_episodes(play, failures, rewards):
    reward = [{"function": f"{REWARDS}:Judge", "options": {"failures": failures}}]
    group = await play(reward=reward, reward_backoff=0, attempts=2)
    assert (group.rewards, group.retries, len(play.script.samplings)) == (rewards, {"reward": failures}, 4)


async def test_evaluation_samples_with_its_own_settings(play):
    await play(evaluation=True)
    assert {(sampling.temperature, sampling.max_tokens) for sampling in play.script.samplings} == {(0, 6)}


async def test_the_turn_limit_is_a_truncation(play):
    episode = (await play(reset={"turns": 9}, max_turns=2)).trajectories[0]
    assert (len(episode.turns), episode.ending, episode.history[-1].role) == (2, "max_turns", "assistant")


async def test_a_rejected_action_is_explained_to_the_model_which_goes_on(play):
    group = await play(["no idea", "I say 12.", "<think>9?</think> 4"], "/digit", reset={"turns": 1})
    first, _, unreadable, _, rejected, _ = texts(group.trajectories[0])
    assert first == "task 7\n\nReply with a whole number, at least 0 and at most 9."
    assert "whole number" in unreadable and "less than or equal to 9" in rejected
    assert (group.rewards, group.retries) == ([4, 4], {})


async def test_an_observation_larger_than_the_context_ends_only_its_episode(play):
    huge, normal = await asyncio.gather(play(reset={"flood": 2**21}, plays=1), play())
    assert [(e.ending, e.truncated, e.reward) for e in huge.trajectories] == [("context", True, 1)]
    assert [episode.ending for episode in normal.trajectories] == ["done", "done"]


async def test_an_episode_that_never_returns_is_counted_and_played_again_alone(play):
    group = await play(before=lambda call: asyncio.sleep(999 if call == 1 else 0), episode_timeout=3)
    assert (group.rewards, group.retries, len(play.script.samplings)) == ([2, 2], {"timeout": 1}, 5)


async def test_a_step_that_keeps_failing_sets_the_task_aside_without_a_reward(play):
    group = await play(reset={"fail": True}, plays=1, attempts=2)
    assert (group.trajectories, group.retries) == ([], {"episode": 2}) and "the game broke" in group.error


async def test_two_generators_share_a_server_with_one_place_and_leave_nothing_open(play, games):
    # Together the episodes take longer than either timeout: waiting for a place in use counts towards neither.
    settings = {"plays": 8, "reset": {"delay": 0.15}, "episode_timeout": 3, "connect_timeout": 4}
    groups = await asyncio.gather(play(path="/single", **settings), play(path="/single", **settings))
    assert [(group.rewards, group.retries) for group in groups] == [([2] * 8, {})] * 2
    wait_for(lambda: open_sessions(games) == 0, 30)


async def test_the_first_wait_for_a_place_is_explained(play, caplog):
    caplog.set_level("INFO", "rlray")
    await play(path="/single", plays=4, reset={"delay": 0.05})
    assert caplog.text.count("Episodes are queueing") == 1 and "max_concurrent_envs" in caplog.text


async def test_a_server_that_stays_full_stops_the_run_and_the_error_names_the_setting(play, games):
    async with SessionPool(OpenEnvConfig(url=games + "/single")).session({}):
        with pytest.RaisesGroup(pytest.RaisesExc(RunError, match="max_concurrent_envs")):
            await play(path="/single", plays=1, connect_timeout=0.5, recovery={"progress_timeout": 1})


async def test_replicas_share_the_load_and_a_dead_one_is_passed_over(play, games):
    both_playing = asyncio.Barrier(2)
    urls = ["http://127.0.0.1:1", games + "/single", games]
    group = await play(url=urls, before=lambda call: both_playing.wait(), episode_timeout=30, attempts=1)
    assert group.rewards == [2, 2]


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_no_later_call_reads_the_late_reply_of_an_abandoned_step(games, how):
    pool = SessionPool(OpenEnvConfig(url=games, step_timeout=1 if how == "timeout" else 60))
    async with pool.session({"delay": 2}) as (session, _):
        with pytest.raises((TaskError, TimeoutError)):
            await asyncio.wait_for(session.call("step", {"text": "a"}), 60 if how == "timeout" else 1)
        await asyncio.sleep(1.5)
        with pytest.raises(TaskError, match="discarded"):
            await session.call("step", {"text": "b"})


async def test_after_a_server_restart_the_episode_is_replayed_from_its_reset(play, tmp_path, monkeypatch):
    monkeypatch.setenv("UVICORN_WS_PING_INTERVAL", "0.2")
    monkeypatch.setenv("UVICORN_WS_PING_TIMEOUT", "1")
    server = Server(str(GAMES), tmp_path / "server.log")

    async def before(call):
        if call == 2:
            server.close()
            server.start()
        if call == 4:  # Generation outlasts the keepalive many times, and the connection must survive that.
            await asyncio.sleep(3)

    try:
        server.wait_until_up()
        group = await play(url=server.url, plays=1, before=before, attempts=1)
    finally:
        server.close()
    assert (group.retries, texts(group.trajectories[0])) == ({"env_lost": 1}, ["task 7", "a", "1 left", "a"])
    with pytest.raises(RunError, match=r"env\.connect_timeout.*cannot be reached"):
        async with SessionPool(OpenEnvConfig(url=server.url, connect_timeout=0.2)).session({}):
            pass
