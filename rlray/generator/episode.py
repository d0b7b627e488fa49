"""The episode loop: the model replies and the Env answers, until one of them ends the episode."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

from rlray.config import EnvSection
from rlray.data.history import History, tool_result, user
from rlray.data.observation import EnvStep
from rlray.data.task import Task
from rlray.data.trajectory import Ending, Trajectory
from rlray.envs.base import Env, Outcome
from rlray.errors import ContextFullError
from rlray.generator.recorder import EpisodeRecorder

# Returns the reward that a trajectory would get if it ended now, the reward functions' share included.
PreviewReward = Callable[[Trajectory], Awaitable[float | None]]


async def run_env_episode(
    env: Env,
    task: Task,
    recorder: EpisodeRecorder,
    max_turns: int,
    config: EnvSection,
    preview_reward: PreviewReward | None,
) -> Trajectory:
    """Runs one episode, with a second try if the first earns less than `env.think_again_below`.

    Without `preview_reward` there is no second try. An evaluation has none, since the offer tells the model that it
    was wrong.
    """
    first_prompt = await env.reset(task)
    first_try = await _run_turns(env, first_prompt, recorder, max_turns, config)
    if config.think_again_below is None or preview_reward is None:
        return first_try
    if first_try.ending != "done" or _tokens_left(recorder, config) == 0:
        return first_try
    reward = await preview_reward(first_try)
    if reward is None or reward >= config.think_again_below:
        return first_try

    fresh_prompt = await env.reset(task)
    second_prompt = _second_try_prompt(first_try, first_prompt, fresh_prompt, config.think_again_prompt)
    discarded_turns = list(first_try.turns)
    try:
        second_try = await _run_turns(env, second_prompt, recorder, max_turns, config)
    except ContextFullError:
        return first_try
    for turn in discarded_turns:
        turn.rewards.clear()
    return replace(second_try, discarded_turns=len(discarded_turns))


async def _run_turns(
    env: Env, prompt: History, recorder: EpisodeRecorder, max_turns: int, config: EnvSection
) -> Trajectory:
    """Runs one try, from `prompt` on. Raises a ContextFullError if not even the first reply fits.

    The trajectory's history ends with the model's last reply: what the model never read is no part of the episode.
    """
    history = prompt
    ending: Ending = "max_turns"
    env_steps: list[EnvStep] = []
    for turn in range(max_turns):
        try:
            reply = await recorder.chat(prompt, _tokens_left(recorder, config))
        except ContextFullError:
            if turn == 0:
                raise
            ending = "context"
            break
        history = History(prompt, prompt.tools)
        history.append(reply)

        outcome = await env.step(reply)
        env_steps += _record_rewards(outcome, recorder, config)

        out_of_tokens = _tokens_left(recorder, config) == 0
        reply_cut_by_budget = out_of_tokens and recorder.turns[-1].finish_reason == "length"
        if outcome.done and not reply_cut_by_budget:
            ending = "done"
            break
        if out_of_tokens:
            ending = "max_tokens"
            break
        if outcome.truncated:
            break
        prompt = History(history, history.tools)
        prompt.extend(outcome.messages)
    reward = math.fsum(step.reward for step in env_steps if step.reward is not None)
    return Trajectory(recorder.seed, history, recorder.segments, recorder.turns, ending, reward, env_steps=env_steps)


def _record_rewards(outcome: Outcome, recorder: EpisodeRecorder, config: EnvSection) -> list[EnvStep]:
    """Credits an outcome's rewards, and `env.invalid_reward`, to the latest turn.

    Returns an EnvStep for each action. With `env.max_actions`, one reply may hold several.
    """
    turn = len(recorder.turns) - 1
    steps = [step._replace(turn=turn) for step in outcome.per_action]
    if outcome.invalid and config.invalid_reward:
        last = steps[-1]
        steps[-1] = last._replace(reward=(last.reward or 0) + config.invalid_reward)
    recorder.turns[turn].rewards += [step.reward for step in steps if step.reward is not None]
    return steps


def _tokens_left(recorder: EpisodeRecorder, config: EnvSection) -> int | None:
    """Returns what is left of `env.max_episode_tokens`, or None if there is no such budget."""
    if config.max_episode_tokens is None:
        return None
    return max(0, config.max_episode_tokens - recorder.sampled_tokens)


def _second_try_prompt(first_try: Trajectory, first_prompt: History, fresh_prompt: History, request: str) -> History:
    """Returns the first try's conversation, followed by the `request` to think again.

    `fresh_prompt` is what the second reset gave. The first try's last observation stays hidden, since it may hold the
    answer.
    """
    placeholder_results = [tool_result(call, "Done.") for call in first_try.history[-1].tool_calls]
    if len(first_try.env_steps) > 1 or fresh_prompt != first_prompt:
        # The model has to be told again where it stands.
        user_texts = [message.content for message in fresh_prompt if message.role == "user"]
        if user_texts:
            request = f"{request}\n\n{user_texts[-1]}"
    return History([*first_try.history, *placeholder_results, user(request)], fresh_prompt.tools)
