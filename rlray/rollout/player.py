"""Plays one leased task to its end: all its episodes, their retries and the reward."""

import asyncio
import logging
import statistics
import time
from collections import Counter
from functools import partial

from rlray.buffer.messages import Lease
from rlray.config import Config
from rlray.config.env import members
from rlray.config.evaluation import HELD_OUT
from rlray.data.trajectory import Group, Trajectory
from rlray.envs.base import EnvLostError
from rlray.errors import TaskError
from rlray.rollout.chat import ChatFormat
from rlray.rollout.doubts import Doubts
from rlray.rollout.policy import Policy, Sampler
from rlray.rollout.stage import Stage, Stages
from rlray.rollout.stopwatch import Stopwatch

logger = logging.getLogger(__name__)

# A lost server is not the task's failure, unless it is the task that keeps bringing it down.
LOST_ATTEMPTS = 10


class EpisodeTimeoutError(TaskError):
    pass


class Player:
    def __init__(
        self, name: str, config: Config, sampler: Sampler, chat: ChatFormat, context: int, stages: Stages
    ) -> None:
        self._name, self._stages, self._sampler = name, stages, sampler
        self._samplings = {None: config.sampling} | {name: each.sampling for name, each in config.eval_sets.items()}
        self._doubts = {name: Doubts(name, env) for name, env in members(config.env).items()}
        self.under_way = 0
        """Episodes that have their place in the environment."""
        self._policy = partial(Policy, chat=chat, context=context)

    def others_are_playing(self) -> None:
        for stage in self._stages.values():
            stage.episodes.others_are_playing()

    def _stage(self, lease: Lease) -> Stage:
        return self._stages[lease.eval_set or HELD_OUT, lease.task.env]

    async def play(self, lease: Lease) -> Group:
        """A failure is tried again alone, so the rest of the group's work is kept. If it persists, it is the error."""
        stage, retries = self._stage(lease), Counter[str]()
        group = Group(lease.task.id, lease.draw, [], self._name, started=time.time())
        try:
            async with asyncio.TaskGroup() as tasks:
                plays = [tasks.create_task(self._persist(lease, seed, retries, group)) for seed in lease.seeds]
            group.trajectories = [play.result() for play in plays]
            steps_done = lease.step if lease.evaluation else lease.step - 1
            began = time.monotonic()
            await stage.scorer.score(lease.task, group, steps_done, stage.config.attempts)
            group.seconds["reward"] = time.monotonic() - began
            if not lease.evaluation:
                self._doubts[lease.task.env].review(group)
            if lease.task.env:
                _file_under(lease.task.env, group)
        except* TaskError as errors:
            group.trajectories, group.error = [], str(errors.exceptions[0]).encode(errors="replace").decode()
        group.retries, group.finished = {**group.retries, **retries}, time.time()
        return group

    async def _episode(self, lease: Lease, seed: int, sampler: Sampler) -> Trajectory:
        policy = self._policy(sampler, sampling=self._samplings[lease.eval_set], seed=seed)
        stage = self._stage(lease)
        timeout = stage.config.episode_timeout
        judge = partial(stage.scorer.preview, lease.task, step=lease.step - 1, attempts=stage.config.attempts)
        async with stage.episodes.open(lease.task) as play:
            self.under_way += 1
            try:
                async with asyncio.timeout(timeout):
                    return await play(policy, None if lease.evaluation else judge)
            except TimeoutError:
                raise EpisodeTimeoutError(f"an episode took more than {timeout:g} s (env.episode_timeout)") from None
            finally:
                self.under_way -= 1

    async def _persist(self, lease: Lease, seed: int, retries: Counter[str], group: Group) -> Trajectory:
        failures: Counter[bool] = Counter()
        watch = Stopwatch(self._sampler)
        while True:
            try:
                return await self._episode(lease, seed, watch)
            except TaskError as error:
                lost = isinstance(error, EnvLostError)
                failures[lost] += 1
                retries["env_lost" if lost else "timeout" if isinstance(error, EpisodeTimeoutError) else "episode"] += 1
                if failures[lost] >= (LOST_ATTEMPTS if lost else self._stage(lease).config.attempts):
                    raise
                logger.debug("Trying the episode again, because %s", error)
            finally:
                watch.lap()
                group.seconds = watch.seconds  # The slowest episode writes last.


def _file_under(env: str, group: Group) -> None:
    """Puts a group's figures under its environment's name, so that those of a mix are averaged apart."""
    plays = group.trajectories
    for play in plays:
        play.parts = {env: play.reward} | {f"{env}/{name}": part for name, part in play.parts.items()}
    own = {
        "turns": statistics.fmean(len(play.turns) for play in plays),
        "truncated_share": statistics.fmean(play.truncated for play in plays),
        "flat_share": float(group.equal_rewards),
    }
    group.metrics = {f"{env}/{name}": value for name, value in (own | group.metrics).items()}
