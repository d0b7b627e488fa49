"""Scores a finished group with the run's reward functions."""

import asyncio
import logging
import math
import random
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlray.config import ENV_PART, OVERLONG_PART, EnvSection, RewardSettings, SteppedSection
from rlray.data.fields import field_at
from rlray.data.history import History, assistant, user
from rlray.data.task import Task
from rlray.data.trajectory import EnvStep, Group, Parts, Segment, Trajectory, Turn, mean_by_name
from rlray.errors import RunError, TaskError, UserError
from rlray.rewards.arguments import arguments, episode_argument
from rlray.rewards.pool import RewardPool, Scores, UnfitTaskError

logger = logging.getLogger(__name__)

LONGEST_BACKOFF = 60
# The unscored share is judged on at least and at most so many of the latest groups.
FEWEST_GROUPS, MOST_GROUPS = 16, 256
THINK_AGAIN_PART = "think_again"


class Scorer:
    def __init__(self, config: RewardSettings, steps: int) -> None:
        self._config, self._steps, self._functions = config, steps, config.reward_functions
        self._fields = config.observation_rewards if isinstance(config, SteppedSection) else {}
        self._second_tries = isinstance(config, EnvSection) and config.think_again_below is not None
        self._pool = RewardPool(config)
        self._unscored: deque[float] = deque(maxlen=MOST_GROUPS)

    async def start(self) -> None:
        """Fails with a UserError if a function cannot be imported."""
        if self._functions:
            await self._pool.start()

    async def check(self, task: Task) -> list[str]:
        """Tries each function on made-up replies to `task`. A missing or unusable column is a UserError.

        Other failures are returned, to be shown as warnings: the made-up reply may be their cause.
        """
        plays, warnings = [_made_up_play()] * 2, []
        for index, traits in enumerate(await self._pool.start() if self._functions else []):
            try:
                await self._pool.score(
                    index, arguments(task, plays), list(map(episode_argument, plays)), self._state(0)
                )
            except UnfitTaskError as error:
                raise UserError(f"env.reward: on task {task.id}, {error}") from None
            except TaskError as error:
                if task.prompt is not None or not traits["wants_episodes"]:  # Observations cannot be made up.
                    warnings.append(f"On a made-up reply to task {task.id}, {error}")
        return warnings

    async def score(self, task: Task, group: Group, step: int, attempts: int = 1) -> None:
        """Adds the functions' rewards, observation fields and the overlong penalty to what the environment gave."""
        plays = group.trajectories
        if not (self._functions or self._fields or self._config.overlong_tokens or self._second_tries):
            return
        judged, scores = await self._judge(task, plays, step, attempts, group.retries)
        for index, (play, (added, parts)) in enumerate(zip(plays, judged, strict=True)):
            play.parts = play.parts | parts
            if (task.prompt is None and play.env_steps) or any(step.reward is not None for step in play.env_steps):
                play.parts[ENV_PART] = play.reward
            if self._second_tries:
                play.parts[THINK_AGAIN_PART] = float(play.discarded_turns > 0)
            play.extras = {column: values[index] for each in scores for column, values in each.extras.items()}
            if added is None or play.reward is None:
                play.reward = None
            else:
                play.turns[-1].rewards.append(added - self._credit_earlier_turns(play))
                play.reward += added
        group.metrics = mean_by_name(each.metrics for each in scores)
        self._stop_if_too_many_unscored(plays)

    async def preview(self, task: Task, play: Trajectory, step: int, attempts: int = 1) -> float | None:
        """The reward that `play` would get if it ended here. The functions see it as a group of one."""
        ((added, _),), _ = await self._judge(task, [play], step, attempts, {})
        return None if added is None or play.reward is None else play.reward + added

    async def _judge(
        self, task: Task, plays: Sequence[Trajectory], step: int, attempts: int, retries: dict[str, int]
    ) -> tuple[list[tuple[float | None, Parts]], list[Scores]]:
        """What to add to each play's reward, with its parts; and the functions' own answers."""
        # To the functions, a discarded first try is part of the prompt.
        tries = [replace(play, turns=play.turns[play.discarded_turns :]) for play in plays]
        scores = await self.call(arguments(task, tries), list(map(episode_argument, tries)), step, attempts, retries)
        judged = []
        for index, play in enumerate(tries):
            added, parts = self.combine(scores, index)
            (observed, fields), penalty = self._observed(play), self._overlong(play)
            total = None if added is None else added + observed + sum(penalty.values())
            judged.append((total, parts | fields | penalty))
        return judged, scores

    async def call(
        self, given: dict[str, Any], episodes: list[dict[str, Any]], step: int, attempts: int, retries: dict[str, int]
    ) -> list[Scores]:
        """Calls all functions at once. One that fails is tried again alone, and counted in `retries`."""

        async def persist(index: int) -> Scores:
            failures, pause = 0, self._config.reward_backoff
            while True:
                try:
                    return await self._pool.score(index, given, episodes, self._state(step))
                except TaskError as error:
                    failures += 1
                    retries["reward"] = retries.get("reward", 0) + 1
                    if failures >= attempts or isinstance(error, UnfitTaskError):
                        raise
                    logger.debug("Trying again, because %s", error)
                await asyncio.sleep(pause * random.uniform(1, 1.5))  # Calls refused together do not return together.
                pause = max(pause, min(2 * pause, LONGEST_BACKOFF))

        try:
            async with asyncio.TaskGroup() as tasks:
                calls = [tasks.create_task(persist(index)) for index in range(len(self._functions))]
        except* (TaskError, UserError) as errors:
            first = errors.exceptions[0]
        else:
            return [call.result() for call in calls]
        raise first

    def combine(self, scores: Sequence[Scores], index: int) -> tuple[float | None, Parts]:
        """The weighted sum for one completion, and its parts.

        A function that scores nothing in the group does not apply to the task. One that scores the others but not
        this completion leaves it unscored, since adding nothing would rank it as if it had earned 0.
        """
        parts: Parts = {}
        terms: list[float | None] = []
        for function, each in zip(self._functions, scores, strict=True):
            parts[function.label] = reward = each.rewards[index]
            parts |= {f"{function.label}/{name}": part for name, part in each.parts[index].items() if part is not None}
            if function.weight and any(other is not None for other in each.rewards):
                terms.append(None if reward is None else function.weight * reward)
        if None in terms or (not terms and any(function.weight for function in self._functions)):
            return None, parts
        return math.fsum(term for term in terms if term is not None), parts

    async def aclose(self) -> None:
        await self._pool.aclose()

    def _state(self, step: int) -> dict[str, int]:
        return {"global_step": step, "max_steps": self._steps}

    def _observed(self, play: Trajectory) -> tuple[float, dict[str, float]]:
        """The weighted sum of `observation_rewards`, and its parts. A field that no step had adds nothing."""
        total, parts = 0.0, {}
        for path, each in self._fields.items():
            values = [value for step in play.env_steps if (value := field_at(step.observation, path)) is not None]
            for value in values:
                if not isinstance(value, int | float) or not math.isfinite(value):
                    raise TaskError(f"env.observation_rewards: the field {path} should be a number, not {value!r:.80}")
            if values:
                part = float({"sum": math.fsum(values), "last": values[-1], "max": max(values)}[each.over])
                total, parts[f"{ENV_PART}/{path}"] = total + each.weight * part, part
        return total, parts

    def _credit_earlier_turns(self, play: Trajectory) -> float:
        """Gives summed observation fields to the turns that earned them, for `loss.discount`. Returns their total."""
        credits = [
            (play.turns[step.turn], each.weight * value)
            for path, each in self._fields.items()
            for step in play.env_steps
            if each.over == "sum" and each.weight and (value := field_at(step.observation, path))
            if play.turns[step.turn] is not play.turns[-1]
        ]
        for turn, credit in credits:
            turn.rewards.append(credit)
        return math.fsum(credit for _, credit in credits)

    def _overlong(self, play: Trajectory) -> dict[str, float]:
        if self._config.overlong_tokens is None:
            return {}
        start, end = self._config.overlong_tokens
        length = min(max(start, *(turn.end - turn.start for turn in play.turns)), end)
        return {OVERLONG_PART: self._config.overlong_penalty * (start - length) / (end - start)}

    def _stop_if_too_many_unscored(self, plays: Sequence[Trajectory]) -> None:
        """A group counts as one sample, because its episodes tend to go unscored together."""
        shares, limit = self._unscored, self._config.max_unscored
        shares.append(statistics.fmean(play.reward is None for play in plays))
        share = statistics.fmean(shares)
        if share <= limit or not shares[-1] or len(shares) < FEWEST_GROUPS:
            return
        # The added 0 and 1 keep a short streak of equal groups from looking certain.
        if share - 3 * statistics.stdev([*shares, 0, 1]) / len(shares) ** 0.5 > limit:
            silent = dict.fromkeys(name for play in plays for name, part in play.parts.items() if part is None)
            raise RunError(
                f"{share:.0%} of the episodes of the last {len(shares)} groups were not scored, and env.max_unscored "
                f"is {limit:g}. The latest None came from the reward {', '.join(silent)}."
            )


def _made_up_play() -> Trajectory:
    segment = Segment()
    segment.add_sampled([1, 2, 3], [0.0] * 3, [0] * 3)
    history = History([user("What is the answer?"), assistant("The answer is 42.")])
    return Trajectory(0, history, [segment], [Turn(0, 0, 3, "stop")], "done", 0.0, env_steps=[EnvStep(None, None)])
