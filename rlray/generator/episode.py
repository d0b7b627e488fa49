"""The built-in episode: stepping an Env."""

import contextlib
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

from rlray.config import EnvSection
from rlray.data.history import History, tool_result, user
from rlray.data.task import Task
from rlray.data.trajectory import Ending, EnvStep, Trajectory
from rlray.envs.base import Env
from rlray.errors import ContextFullError
from rlray.generator.recorder import EpisodeRecorder

Judge = Callable[[Trajectory], Awaitable[float | None]]
# An episode that has its place in the environment, and lacks only the model.
Episode = Callable[[EpisodeRecorder, Judge | None], Awaitable[Trajectory]]


async def play_env(
    env: Env, task: Task, policy: EpisodeRecorder, max_turns: int, config: EnvSection, judge: Judge | None
) -> Trajectory:
    """`judge` tells the reward of a first try. Without it there is no second, as is right for an evaluation."""
    opening = await env.reset(task)
    first = await _play_try(env, opening, policy, max_turns, config)
    if config.think_again_below is None or not judge or first.ending != "done" or _tokens_left(policy, config) == 0:
        return first
    reward = await judge(first)
    if reward is None or reward >= config.think_again_below:
        return first
    history = _second_opening(first, opening, await env.reset(task), config.think_again_prompt)
    turns = list(first.turns)
    with contextlib.suppress(ContextFullError):
        second = await _play_try(env, history, policy, max_turns, config)
        for turn in turns:
            turn.rewards.clear()
        return replace(second, discarded_turns=len(turns))
    return first


async def _play_try(
    env: Env, prompt: History, policy: EpisodeRecorder, max_turns: int, config: EnvSection
) -> Trajectory:
    """The history ends with the model's last reply: what it never read is no part of the episode."""
    history = prompt
    ending: Ending = "max_turns"
    steps: list[EnvStep] = []
    for turn in range(max_turns):
        try:
            reply = await policy.chat(prompt, _tokens_left(policy, config))
        except ContextFullError:
            if not turn:
                raise
            ending = "context"
            break
        history = History(prompt, prompt.tools)
        history.append(reply)
        outcome = await env.step(reply)
        taken = [step._replace(turn=len(policy.turns) - 1) for step in outcome.each_step]
        if outcome.invalid and config.invalid_reward:
            taken[-1] = taken[-1]._replace(reward=(taken[-1].reward or 0) + config.invalid_reward)
        steps += taken
        policy.turns[-1].rewards += [step.reward for step in taken if step.reward is not None]
        if outcome.done or _tokens_left(policy, config) == 0:
            cut = _tokens_left(policy, config) == 0 and policy.turns[-1].finish_reason == "length"
            ending = "done" if outcome.done and not cut else "max_tokens"
            break
        if outcome.truncated:
            break
        prompt = History(history, history.tools)
        prompt.extend(outcome.messages)
    reward = math.fsum(step.reward for step in steps if step.reward is not None)
    return Trajectory(policy.seed, history, policy.segments, policy.turns, ending, reward, env_steps=steps)


def _tokens_left(policy: EpisodeRecorder, config: EnvSection) -> int | None:
    budget = config.max_episode_tokens
    return budget and max(0, budget - sum(turn.end - turn.start for turn in policy.turns))


def _second_opening(first: Trajectory, opening: History, fresh: History, prompt: str) -> History:
    """The first try's last observation stays hidden, since it may hold the answer."""
    unanswered = [tool_result(call, "Done.") for call in first.history[-1].tool_calls]
    if len(first.env_steps) > 1 or fresh != opening:  # The model has to know where it stands again.
        prompt = "\n\n".join([prompt, *[message.content for message in fresh if message.role == "user"][-1:]])
    return History([*first.history, *unanswered, user(prompt)], fresh.tools)
