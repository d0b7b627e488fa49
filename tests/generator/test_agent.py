"""Episodes that the user's own agent loop drives. The agents are in tests/envs/own_code.py."""

import json

import pytest

from rlray import Task
from rlray.errors import TaskError
from rlray.rewards.arguments import arguments
from tests.generator.scripted import OWN_CODE, own, run_episode, run_group
from tests.patience import LONG_TIMEOUT, SHORT_TIMEOUT
from tests.runs import assert_accounted, assert_exact, episodes, metrics, train

LENGTH_REWARD = f"{OWN_CODE}:answer_length"


async def test_an_agent_that_compacts_and_calls_sub_agents_trains_on_what_was_sampled(configure, dataset):
    config = configure(
        env=own("agent", "compacting", path=dataset()["path"]),
        train={"steps": 2, "max_staleness": 0},
        checkpoint={"snapshot_every": 1},
    )
    await train(config)
    assert_accounted(config)
    assert_exact(config)
    for row in metrics(config):
        assert row["logprob_gap"] < 1e-3
        assert row["reward/env/length"] == 5
    for row in episodes(config):
        assert len(row["segments"]) >= 4
        assert [turn["advantage"] for turn in row["turns"]] == [row["advantage"]] * 6
        messages = json.loads(row["messages"])
        assert [message["turn"] for message in messages if "turn" in message] == list(range(6))
    assert any(row["advantage"] for row in episodes(config))


async def test_an_agents_history_holds_each_conversation_once(configure, dataset):
    config = configure(env=own("agent", "compacting", path=dataset([{"prompt": "Q"}])["path"]))
    episode = await run_episode(config, "abcdef")
    messages = episode.history.to_dicts()
    opening = [(message["conversation"], message["content"], message.get("turn")) for message in messages[:4]]
    assert opening == [(0, "Q", None), (0, "a", 0), (0, "Go on.", None), (0, "b", 1)]
    assert [message["conversation"] for message in messages[4:8]] == [1, 1, 2, 2]
    after_summary = [message["content"] for message in messages if message["conversation"] == 3]
    assert after_summary == ["Summary: cd", "b", "Well?", "e", "Finally?", "f"]
    assert [turn.segment for turn in episode.turns] == [0, 0, 1, 2, 3, 3]
    assert arguments(Task("0", 0), [episode])["prompts"] == [messages[:1]]


@pytest.mark.parametrize(("returns", "reward", "parts"), [(None, 3, {}), (2, 5, {"env": 2})])
async def test_reward_functions_add_to_the_reward_that_an_agent_returns(configure, returns, reward, parts):
    env = own("agent", "asking", options={"returns": returns}, reward=LENGTH_REWARD, system_prompt="S")
    episode = await run_episode(configure(env=env), ["abc"])
    assert episode.reward == reward
    assert episode.parts == parts | {"answer_length": 3, "answer_length/prompt_messages": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fault": "raise", "returns": 1}, 'raise KeyError("broken")'),
        ({"fault": "spin", "returns": 1}, "env.block_timeout"),
        ({}, "returned no reward, and there is no env.reward"),
        ({"returns": "1"}, "should be a finite number"),
        ({"returns": {"a": 1}}, "needs the key 'reward'"),
        ({"returns": 1, "calls": 0}, "without a reply of the model"),
    ],
)
async def test_a_faulty_agent_fails_its_task_and_earns_no_reward(configure, options, message):
    timeout = SHORT_TIMEOUT if options.get("fault") == "spin" else LONG_TIMEOUT
    group = await run_group(configure(env=own("agent", "asking", options=options, block_timeout=timeout)))
    assert message in group.error
    assert "agent.py" not in group.error
    assert not group.trajectories


async def test_a_failed_call_of_the_model_fails_the_task_even_if_the_agent_catches_it(configure):
    group = await run_group(configure(env=own("agent", "swallowing")), ["a", TaskError("an injected fault")])
    assert group.error == "an injected fault"


async def test_a_call_that_the_agent_leaves_behind_is_dropped(configure):
    episode = await run_episode(configure(env=own("agent", "hasty")), ["a", None])
    assert len(episode.turns) == 1
    assert len(episode.history) == 2
    assert episode.reward == 1


@pytest.mark.parametrize(
    ("budget", "tokens", "ending"),
    [({"max_turns": 2}, 12, "max_turns"), ({"max_episode_tokens": 14}, 14, "max_tokens")],
)
async def test_an_agents_concurrent_calls_keep_to_the_budgets(configure, budget, tokens, ending):
    episode = await run_episode(configure(env=own("agent", "concurrent", **budget)), ["a long reply"])
    assert episode.sampled_tokens == tokens
    assert episode.ending == ending
    assert episode.reward == -1


@pytest.mark.parametrize(("reward_function", "reward"), [(None, None), (LENGTH_REWARD, 1)])
async def test_a_limit_that_the_agent_does_not_catch_truncates_the_episode(configure, reward_function, reward):
    episode = await run_episode(configure(env=own("agent", "overflowing", reward=reward_function)))
    assert episode.ending == "context"
    assert episode.reward == reward


async def test_an_agents_tool_turns_are_limited(configure):
    env = own("agent", "using_tools", tools=[f"{OWN_CODE}:add"], max_tool_turns=2)
    call = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'
    episode = await run_episode(configure(env=env, sampling={"max_tokens": 99}), [call], context=4096)
    assert len(episode.turns) == 3
    assert episode.ending == "max_turns"
    assert episode.reward is None
