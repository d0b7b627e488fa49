"""Plays one leased task to its end: all its episodes, their retries and the reward."""

import asyncio
import logging
import statistics
import time
from collections import Counter
from functools import partial

from rlray.buffer.messages import Lease
from rlray.chat.renderer import Renderer
from rlray.config import ENV_PART, HELD_OUT, Config, OneEnv, SamplingConfig, SteppedSection, members
from rlray.data.trajectory import Group, Trajectory
from rlray.engines.base import Completion, TokenIds
from rlray.envs.openenv.resets import NO_BASELINE
from rlray.errors import EnvLostError, TaskError
from rlray.generator.env_runner import Stage, Stages
from rlray.generator.recorder import EpisodeRecorder, Sampler

logger = logging.getLogger(__name__)


class Stopwatch:
    """One episode's sampler. The time in which it awaits no reply is the environment's, its tools' or its agent's."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._calls, self._since = sampler, 0, time.monotonic()
        self.seconds = {"generation": 0.0, "environment": 0.0}

    async def generate(self, prompt: TokenIds, sampling: SamplingConfig, seed: int) -> Completion:
        self.lap()
        self._calls += 1
        try:
            return await self._sampler.generate(prompt, sampling, seed)
        finally:
            self.lap()
            self._calls -= 1

    def lap(self) -> None:
        before, self._since = self._since, time.monotonic()
        self.seconds["generation" if self._calls else "environment"] += self._since - before


# Only the first groups are looked at.
GROUPS = 16


class EnvWarnings:
    """Warns once of each. `rlray check` finds more, but it plays made-up actions, which a run must not."""

    def __init__(self, name: str, env: OneEnv) -> None:
        self._within = name and f"env.mix.{name}: "
        self._groups = 0
        # An agent's first call is its own affair.
        self._compares = isinstance(env, SteppedSection)
        self._unseen = list(env.observation_rewards) if isinstance(env, SteppedSection) else []

    def review(self, group: Group) -> None:
        """Takes a scored training group."""
        self._groups += 1
        if self._groups > GROUPS:
            return
        plays = group.trajectories
        first, *others = (play.segments[0].token_ids[: play.turns[0].start].tolist() for play in plays)
        if self._compares and any(other != first for other in others):
            self._compares = False
            logger.warning("%sThe episodes of task %s began differently. %s", self._within, group.task_id, NO_BASELINE)
        self._unseen = [path for path in self._unseen if all(f"{ENV_PART}/{path}" not in p.parts for p in plays)]
        for path in self._unseen if self._groups == GROUPS else ():
            logger.warning(
                "%senv.observation_rewards: no observation of %d groups had the field %s, so it has added nothing.",
                *(self._within, GROUPS, path),
            )


# A lost server is not the task's failure, unless it is the task that keeps bringing it down.
LOST_ATTEMPTS = 10


class EpisodeTimeoutError(TaskError):
    pass


class GroupRunner:
    def __init__(
        self, name: str, config: Config, sampler: Sampler, chat: Renderer, context: int, stages: Stages
    ) -> None:
        self._name, self._stages, self._sampler = name, stages, sampler
        self._samplings = {None: config.sampling} | {name: each.sampling for name, each in config.eval_sets.items()}
        self._doubts = {name: EnvWarnings(name, env) for name, env in members(config.env).items()}
        self.under_way = 0
        """Episodes that have their place in the environment."""
        self._policy = partial(EpisodeRecorder, chat=chat, context=context)

    def others_are_playing(self) -> None:
        for stage in self._stages.values():
            stage.episodes.others_are_playing()

    def _stage(self, lease: Lease) -> Stage:
        return self._stages[lease.eval_set or HELD_OUT, lease.task.env]

    async def play(self, lease: Lease) -> Group:
        """A failure is tried again alone, so the rest of the group's work is kept. If it persists, it is the error."""
        stage, retries = self._stage(lease), Counter[str]()
        group = Group(lease.task.id, lease.group_id, [], self._name, started=time.time())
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
