"""The user's own agent loop, and many episodes at once."""

import asyncio
import json

import pytest

from rlray import Task
from rlray.errors import TaskError
from rlray.generator.recorder import EpisodeRecorder
from rlray.rewards.arguments import arguments
from tests.generator.playing import CODE, own, play
from tests.runs import assert_accounted, assert_exact, episodes, metrics, train


async def test_an_agent_that_compacts_and_calls_sub_agents_trains_on_what_was_sampled(configure, dataset):
    config = configure(
        env=own("agent", "compacting", path=dataset()["path"]),
        train={"steps": 2, "max_staleness": 0},
        checkpoint={"snapshot_every": 1},
    )
    await train(config)
    assert_accounted(config)
    assert_exact(config)
    assert all(row["logprob_gap"] < 1e-3 and row["reward/env/length"] == 5 for row in metrics(config))
    for row in episodes(config):
        assert len(row["segments"]) >= 4 and [turn["advantage"] for turn in row["turns"]] == [row["advantage"]] * 6
        assert [m["turn"] for m in json.loads(row["messages"]) if "turn" in m] == list(range(6))
    assert any(row["advantage"] for row in episodes(config))


async def test_the_messages_hold_each_conversation_once(configure, dataset):
    config = configure(env=own("agent", "compacting", path=dataset([{"prompt": "Q"}])["path"]))
    (episode,) = (await play(config, "abcdef")).trajectories
    said = [(m["conversation"], m["content"], m.get("turn")) for m in episode.history.to_dicts()]
    assert said[:4] == [(0, "Q", None), (0, "a", 0), (0, "Go on.", None), (0, "b", 1)]
    assert [number for number, _, _ in said[4:8]] == [1, 1, 2, 2]
    assert [text for number, text, _ in said if number == 3] == ["Summary: cd", "b", "Well?", "e", "Finally?", "f"]
    assert [turn.segment for turn in episode.turns] == [0, 0, 1, 2, 3, 3]
    assert arguments(Task("0", 0), [episode])["prompts"] == [episode.history.to_dicts()[:1]]


@pytest.mark.parametrize(("returns", "reward", "parts"), [(None, 3, {}), (2, 5, {"env": 2})])
async def test_reward_functions_add_to_what_it_returns(configure, returns, reward, parts):
    env = own("agent", "asking", options={"returns": returns}, reward=f"{CODE}:opening_and_answer", system_prompt="S")
    (episode,) = (await play(configure(env=env), ["abc"])).trajectories
    assert (episode.reward, episode.parts) == (reward, parts | {"opening_and_answer": 3, "opening_and_answer/asked": 2})


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"fault": "raise", "returns": 1}, 'raise KeyError("broken")'),
        ({"fault": "spin", "returns": 1}, "env.block_timeout"),
        ({}, "returned no reward, and there is no env.reward"),
        ({"returns": "1"}, "should be a finite number"),
        ({"returns": {"a": 1}}, "needs the key 'reward'"),
        ({"returns": 1, "calls": 0}, "without a reply of the model"),
    ],
)
async def test_a_fault_is_the_tasks_failure_and_no_reward(configure, options, said):
    group = await play(configure(env=own("agent", "asking", options=options, block_timeout=0.5)))
    assert said in group.error and not group.trajectories


async def test_a_failed_call_is_no_reward_even_if_the_agent_catches_it(configure):
    group = await play(configure(env=own("agent", "swallowing")), ["a", TaskError("an injected fault")])
    assert group.error == "an injected fault"


async def test_a_call_that_the_agent_leaves_behind_is_dropped(configure):
    (episode,) = (await play(configure(env=own("agent", "hasty")), ["a", None])).trajectories
    assert (len(episode.turns), len(episode.history), episode.reward) == (1, 2, 1)


@pytest.mark.parametrize(("budget", "tokens"), [({"max_turns": 2}, 12), ({"max_episode_tokens": 14}, 14)])
async def test_concurrent_calls_keep_to_the_budgets(configure, budget, tokens):
    config = configure(env=own("agent", "sharing", **budget))
    (episode,) = (await play(config, ["a long reply"])).trajectories
    assert (episode.sampled_tokens, episode.ending, episode.reward) == (
        tokens,
        "max_turns" if "max_turns" in budget else "max_tokens",
        -1,
    )


@pytest.mark.parametrize(("reward", "expected"), [(None, None), (f"{CODE}:opening_and_answer", 1)])
async def test_a_limit_that_the_agent_does_not_catch_truncates_the_episode(configure, reward, expected):
    (episode,) = (await play(configure(env=own("agent", "overflowing", reward=reward)))).trajectories
    assert (episode.ending, episode.reward) == ("context", expected)


async def test_tool_turns_are_limited(configure):
    env = own("agent", "using_tools", tools=[f"{CODE}:add"], max_tool_turns=2)
    call = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'
    (episode,) = (await play(configure(env=env, sampling={"max_tokens": 99}), [call], context=4096)).trajectories
    assert (len(episode.turns), episode.ending, episode.reward) == (3, "max_turns", None)


async def test_one_generator_holds_256_episodes_against_a_slow_server(configure, games, monkeypatch):
    """The model is made to answer none of them until all have their connection and wait for it."""
    barrier, chat = asyncio.Barrier(256), EpisodeRecorder.chat

    async def together(*given):
        await barrier.wait()
        return await chat(*given)

    monkeypatch.setattr(EpisodeRecorder, "chat", together)
    env = {"url": games, "reset": {"turns": 1, "delay": 1}, "episode_timeout": 120, "attempts": 1}
    config = configure(env=env, train={"steps": 1, "groups_per_step": 32, "group_size": 8})
    await train(config)
    assert_accounted(config)
    assert {row["generator"] for row in episodes(config) if not row["retries"]} == {"generator-0"}
