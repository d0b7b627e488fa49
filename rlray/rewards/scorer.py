"""Scores a finished group with the run's reward functions."""

import asyncio
import logging
import math
import random
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlray.config import ENV_PART, OVERLONG_PART, EnvSection, RewardSettings, SteppedSection
from rlray.data.history import History, assistant, user
from rlray.data.observation import EnvStep, field_at
from rlray.data.task import Task
from rlray.data.trajectory import Group, Parts, Segment, Trajectory, Turn, mean_by_name
from rlray.errors import RunError, TaskError, UserError
from rlray.rewards.arguments import arguments, episode_argument
from rlray.rewards.pool import RewardPool, Scores, UnfitTaskError

logger = logging.getLogger(__name__)

MAX_BACKOFF = 60
# The share of unscored episodes is measured over the latest groups: at least and at most this many.
MIN_UNSCORED_WINDOW = 16
MAX_UNSCORED_WINDOW = 256
THINK_AGAIN_PART = "think_again"


@dataclass(frozen=True)
class _AddedReward:
    """What the scorer adds to the reward that the environment gave one episode."""

    total: float | None
    """None if the episode cannot be scored."""
    parts: Parts


class Scorer:
    """Adds three things to the environment's reward: reward functions, observation fields and the overlong penalty."""

    def __init__(self, config: RewardSettings, steps: int) -> None:
        """`steps` is the length of the run, which reward functions see as `trainer_state.max_steps`."""
        self._config = config
        self._max_steps = steps
        self._functions = config.reward_functions
        self._observation_rewards = config.observation_rewards if isinstance(config, SteppedSection) else {}
        self._thinks_again = isinstance(config, EnvSection) and config.think_again_below is not None
        self._pool = RewardPool(config)
        self._unscored_shares: deque[float] = deque(maxlen=MAX_UNSCORED_WINDOW)

    async def start(self) -> None:
        """Imports the reward functions. Raises a UserError if one cannot be imported."""
        if self._functions:
            await self._pool.start()

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def check(self, task: Task) -> list[str]:
        """Calls each function on made-up replies to `task`. A missing or unusable column is a UserError.

        Other failures are returned as warnings, because the made-up reply may be their cause.
        """
        if not self._functions:
            return []
        all_traits = await self._pool.start()
        trajectories = [_made_up_trajectory(), _made_up_trajectory()]
        group_arguments = arguments(task, trajectories)
        episodes = [episode_argument(trajectory) for trajectory in trajectories]

        warnings = []
        for index, traits in enumerate(all_traits):
            try:
                await self._pool.score(index, group_arguments, episodes, self._trainer_state(0, task.epoch))
            except UnfitTaskError as error:
                raise UserError(f"env.reward: on task {task.id}, {error}") from None
            except TaskError as error:
                # An environment's observations cannot be made up, so a function that reads them may well fail.
                reads_observations = task.prompt is None and traits["wants_episodes"]
                if not reads_observations:
                    warnings.append(f"On a made-up reply to task {task.id}, {error}")
        return warnings

    async def reward_of_reply(self, task: Task, prompt: History, reply: str) -> float | None:
        """Returns what a made-up reply to a prompt would earn, or None if it cannot be scored."""
        history = History(prompt)
        history.append(assistant(reply))
        try:
            return await self.preview(task, replace(_made_up_trajectory(), history=history), step=0)
        except TaskError:
            return None

    async def score(self, task: Task, group: Group, step: int, attempts: int = 1) -> None:
        """Updates each trajectory's reward, the reward's named components and the logged extras, in place."""
        if not (self._functions or self._observation_rewards or self._config.overlong_tokens or self._thinks_again):
            return
        trajectories = group.trajectories
        added_rewards, scores = await self._compute_added_rewards(task, trajectories, step, attempts, group.retries)
        for index, trajectory in enumerate(trajectories):
            self._add_reward(task, trajectory, added_rewards[index])
            trajectory.extras = _extras_of(scores, index)
        group.metrics = mean_by_name(function_scores.metrics for function_scores in scores)
        self._stop_if_too_many_unscored(trajectories)

    async def preview(self, task: Task, trajectory: Trajectory, step: int, attempts: int = 1) -> float | None:
        """Returns the reward that the episode would get if it ended here. The functions see it as a group of one."""
        added_rewards, _ = await self._compute_added_rewards(task, [trajectory], step, attempts, retries={})
        added = added_rewards[0].total
        if added is None or trajectory.reward is None:
            return None
        return trajectory.reward + added

    async def call(
        self,
        group_arguments: dict[str, Any],
        episodes: list[dict[str, Any]],
        step: int,
        attempts: int,
        retries: dict[str, int],
        epoch: float = 0.0,
    ) -> list[Scores]:
        """Calls all functions concurrently. One that fails is retried alone, and counted in `retries`."""
        state = self._trainer_state(step, epoch)
        calls = []
        try:
            async with asyncio.TaskGroup() as tasks:
                for index in range(len(self._functions)):
                    call = self._call_with_retries(index, group_arguments, episodes, state, attempts, retries)
                    calls.append(tasks.create_task(call))
        except* (TaskError, UserError) as errors:
            first_error = errors.exceptions[0]
        else:
            return [task.result() for task in calls]
        raise first_error

    def combine(self, scores: Sequence[Scores], index: int) -> tuple[float | None, Parts]:
        """Returns the weighted sum of the functions' rewards for completion `index`, and its parts.

        A function that scores nothing in the group does not apply to the task. One that scores the others but not
        this completion leaves it unscored, since adding nothing would rank it as if it had earned 0.

        If no function with a weight applies, the episode is unscored, whatever the environment gave. An evaluation with
        one episode for each task has groups of one, where None always means that the function does not apply.
        """
        parts: Parts = {}
        terms = []
        is_unscored = False
        for function, function_scores in zip(self._functions, scores, strict=True):
            reward = function_scores.rewards[index]
            parts[function.label] = reward
            for name, part in function_scores.parts[index].items():
                if part is not None:
                    parts[f"{function.label}/{name}"] = part

            applies = any(other is not None for other in function_scores.rewards)
            if not function.weight or not applies:
                continue
            if reward is None:
                is_unscored = True
            else:
                terms.append(function.weight * reward)

        has_weighted_function = any(function.weight for function in self._functions)
        if is_unscored or (has_weighted_function and not terms):
            return None, parts
        return math.fsum(terms), parts

    async def _call_with_retries(
        self,
        index: int,
        group_arguments: dict[str, Any],
        episodes: list[dict[str, Any]],
        trainer_state: dict[str, float],
        attempts: int,
        retries: dict[str, int],
    ) -> Scores:
        """Calls function number `index` up to `attempts` times, with exponential backoff."""
        failures = 0
        backoff = self._config.reward_backoff
        while True:
            try:
                return await self._pool.score(index, group_arguments, episodes, trainer_state)
            except TaskError as error:
                failures += 1
                retries["reward"] = retries.get("reward", 0) + 1
                if failures >= attempts or isinstance(error, UnfitTaskError):
                    raise
                logger.debug("Trying again, because %s", error)
            # The jitter keeps calls that were refused together from being retried together.
            await asyncio.sleep(backoff * random.uniform(1, 1.5))
            if backoff < MAX_BACKOFF:
                backoff = min(2 * backoff, MAX_BACKOFF)

    async def _compute_added_rewards(
        self, task: Task, trajectories: Sequence[Trajectory], step: int, attempts: int, retries: dict[str, int]
    ) -> tuple[list[_AddedReward], list[Scores]]:
        """Returns what to add to each trajectory's reward, and each function's own scores. Changes no trajectory."""
        # To the functions, a discarded first try is part of the prompt.
        last_tries = [_without_discarded_turns(trajectory) for trajectory in trajectories]
        episodes = [episode_argument(trajectory) for trajectory in last_tries]
        scores = await self.call(arguments(task, last_tries), episodes, step, attempts, retries, task.epoch)

        added_rewards = []
        for index, trajectory in enumerate(last_tries):
            function_reward, function_parts = self.combine(scores, index)
            observation_reward, observation_parts = self._observation_reward(trajectory)
            penalty_parts = self._overlong_penalty(trajectory)
            total = None
            if function_reward is not None:
                total = function_reward + observation_reward + sum(penalty_parts.values())
            added_rewards.append(_AddedReward(total, function_parts | observation_parts | penalty_parts))
        return added_rewards, scores

    def _add_reward(self, task: Task, trajectory: Trajectory, added: _AddedReward) -> None:
        trajectory.parts = trajectory.parts | added.parts
        if _has_env_reward(task, trajectory):
            trajectory.parts[ENV_PART] = trajectory.reward
        if self._thinks_again:
            trajectory.parts[THINK_AGAIN_PART] = float(trajectory.discarded_turns > 0)

        if added.total is None or trajectory.reward is None:
            trajectory.reward = None
            return
        credited = self._credit_earlier_turns(trajectory)
        trajectory.turns[-1].rewards.append(added.total - credited)
        trajectory.reward += added.total

    def _trainer_state(self, step: int, epoch: float) -> dict[str, float]:
        return {"global_step": step, "max_steps": self._max_steps, "epoch": epoch}

    def _observation_reward(self, trajectory: Trajectory) -> tuple[float, dict[str, float]]:
        """Returns the weighted sum of `observation_rewards`, and its parts. A field that no step had adds nothing."""
        total = 0.0
        parts = {}
        for path, setting in self._observation_rewards.items():
            values = _observed_values(trajectory, path)
            if not values:
                continue
            if setting.over == "sum":
                part = math.fsum(values)
            elif setting.over == "last":
                part = float(values[-1])
            else:
                part = float(max(values))
            total += setting.weight * part
            parts[f"{ENV_PART}/{path}"] = part
        return total, parts

    def _credit_earlier_turns(self, trajectory: Trajectory) -> float:
        """Gives summed observation fields to the turns that earned them, for `loss.discount`. Returns their total.

        The last turn is left out, because it gets all of the added reward that no earlier turn has.
        """
        credits = []
        for path, setting in self._observation_rewards.items():
            if setting.over != "sum" or not setting.weight:
                continue
            for step in trajectory.env_steps:
                value = field_at(step.observation, path)
                if not value:
                    continue
                turn = trajectory.turns[step.turn]
                if turn is not trajectory.turns[-1]:
                    credit = setting.weight * value
                    turn.rewards.append(credit)
                    credits.append(credit)
        return math.fsum(credits)

    def _overlong_penalty(self, trajectory: Trajectory) -> dict[str, float]:
        """Returns the penalty for the episode's longest reply, as a part. There is no part if the penalty is off.

        It applies in evaluation too, where a part such as `correct` shows the score without it.
        """
        if self._config.overlong_tokens is None:
            return {}
        start, end = self._config.overlong_tokens
        longest_reply = max(turn.end - turn.start for turn in trajectory.turns)
        length = min(max(longest_reply, start), end)
        return {OVERLONG_PART: self._config.overlong_penalty * (start - length) / (end - start)}

    def _stop_if_too_many_unscored(self, trajectories: Sequence[Trajectory]) -> None:
        """Raises a RunError once the unscored share of recent episodes is three standard errors above its limit.

        A group counts as one sample, because its episodes tend to go unscored together.
        """
        shares = self._unscored_shares
        limit = self._config.max_unscored
        group_share = statistics.fmean(trajectory.reward is None for trajectory in trajectories)
        shares.append(group_share)
        mean_share = statistics.fmean(shares)
        if mean_share <= limit or group_share == 0 or len(shares) < MIN_UNSCORED_WINDOW:
            return
        # The added 0 and 1 keep a short streak of equal groups from looking certain.
        margin = 3 * statistics.stdev([*shares, 0, 1]) / len(shares) ** 0.5
        if mean_share - margin > limit:
            raise RunError(
                f"{mean_share:.0%} of the episodes of the last {len(shares)} groups were not scored, and "
                f"env.max_unscored is {limit:g}. "
                f"The latest None came from the reward {', '.join(_unscored_part_names(trajectories))}."
            )


def _without_discarded_turns(trajectory: Trajectory) -> Trajectory:
    return replace(trajectory, turns=trajectory.turns[trajectory.discarded_turns :])


def _has_env_reward(task: Task, trajectory: Trajectory) -> bool:
    """Returns whether the environment's own reward is logged as a part.

    It is if any step gave a reward, or if the episode took a step in an environment that wrote its own prompt.
    """
    if task.prompt is None and trajectory.env_steps:
        return True
    return any(step.reward is not None for step in trajectory.env_steps)


def _extras_of(scores: Sequence[Scores], index: int) -> dict[str, Any]:
    """Returns what the functions logged with `log_extra` for completion `index`."""
    extras = {}
    for function_scores in scores:
        for column, values in function_scores.extras.items():
            extras[column] = values[index]
    return extras


def _observed_values(trajectory: Trajectory, path: str) -> list[float]:
    """Returns the number at `path` in each of the episode's observations that has one."""
    values = []
    for step in trajectory.env_steps:
        value = field_at(step.observation, path)
        if value is None:
            continue
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise TaskError(f"env.observation_rewards: the field {path} should be a number, not {value!r:.80}")
        values.append(value)
    return values


def _unscored_part_names(trajectories: Sequence[Trajectory]) -> list[str]:
    names = []
    for trajectory in trajectories:
        for name, part in trajectory.parts.items():
            if part is None and name not in names:
                names.append(name)
    return names


def _made_up_trajectory() -> Trajectory:
    segment = Segment()
    segment.add_sampled([1, 2, 3], [0.0] * 3, [0] * 3)
    history = History([user("What is the answer?"), assistant("The answer is 42.")])
    return Trajectory(0, history, [segment], [Turn(0, 0, 3, "stop")], "done", 0.0, env_steps=[EnvStep(None, None)])
