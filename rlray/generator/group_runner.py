"""Turns one leased task into a scored group: it runs the episodes, retries those that fail, and scores them."""

import asyncio
import logging
import statistics
import time
from collections import Counter
from dataclasses import replace
from functools import partial

from rlray.buffer.messages import Lease
from rlray.chat.renderer import Renderer
from rlray.config import (
    DEFAULT_SET,
    ENV_PART,
    Config,
    DemonstrationsConfig,
    OneEnv,
    SamplingConfig,
    SteppedSection,
    members,
)
from rlray.data.trajectory import Group, Trajectory
from rlray.engines.base import Completion, TokenIds
from rlray.envs.demonstrations import DemonstrationReader
from rlray.envs.openenv.resets import NO_BASELINE
from rlray.envs.threads import StuckError
from rlray.errors import EnvLostError, RunError, TaskError, UserError, WeightsError
from rlray.generator.env_runner import EnvRunner, EnvRunners, EpisodeTimeoutError
from rlray.generator.recorder import EpisodeRecorder, Sampler
from rlray.generator.results import describe
from rlray.generator.teaching import Teacher, add_teacher_logprobs

logger = logging.getLogger(__name__)

# Tries of an episode whose server went away. That is not the task's failure, unless the task keeps bringing it down.
ENV_LOST_ATTEMPTS = 10
# EnvWarnings looks at this many groups of each environment.
REVIEWED_GROUPS = 16


class EngineError(Exception):
    """The engine failed while it sampled. Only a new generator helps."""


# These end the generator, or the run.
_NOT_THE_TASKS_FAULT = (UserError, RunError, WeightsError, StuckError, EngineError)


class GroupRunner:
    """Runs a generator's leases, any number at once."""

    def __init__(
        self,
        name: str,
        config: Config,
        sampler: Sampler | None,
        renderer: Renderer,
        context: int,
        env_runners: EnvRunners,
        reader: DemonstrationReader | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        """`name` is the generator's, and `context` is the model's context length.

        With a `reader`, training tasks are demonstrations, and only evaluation needs the `sampler`.
        """
        self._reader = reader
        self._reading = asyncio.Lock()
        self._teacher = teacher
        self._name = name
        self._sampler = sampler
        self._renderer = renderer
        self._context = context
        self._env_runners = env_runners
        self._replaces_flat = config.loss.replace_flat
        self._training_sampling = config.sampling
        self._eval_sampling = {set_name: eval_set.sampling for set_name, eval_set in config.eval_sets.items()}
        self._warnings = {env_name: EnvWarnings(env_name, env) for env_name, env in members(config.env).items()}

    async def run(self, lease: Lease) -> Group:
        """Runs one episode for each of the lease's seeds, and scores them together.

        If an episode or the reward keeps failing, the group has that error and no trajectories.
        """
        # A training lease has no evaluation set. It runs in the run's own environment, as the default set does.
        env_runner = self._env_runners[lease.eval_set or DEFAULT_SET, lease.task.env]
        group = Group(lease.task.id, lease.group_id, [], self._name, started=time.time())
        if lease.error is not None:
            return replace(group, error=lease.error, finished=group.started)
        try:
            if self._reader and not lease.evaluation:
                await self._read(self._reader, env_runner, lease, group)
            else:
                await self._run_episodes(env_runner, lease, group)
                await self._score(env_runner, lease, group)
        except* _NOT_THE_TASKS_FAULT:
            raise
        except* Exception as errors:  # noqa: BLE001 - Whatever an episode raises is its task's failure.
            group.trajectories = []
            group.error = describe(errors.exceptions[0])
        group.finished = time.time()
        return group

    async def _read(self, reader: DemonstrationReader, env_runner: EnvRunner, lease: Lease, group: Group) -> None:
        """Rows are read in a thread, so that heartbeats go on, and in the order of their leases."""
        env = env_runner.config
        assert isinstance(env, DemonstrationsConfig)
        async with self._reading:
            trajectory = await asyncio.to_thread(reader.read, lease.task, env, env_runner.tool_schemas, lease.step - 1)
        group.trajectories = [trajectory]
        group.seconds = {"environment": time.time() - group.started}

    async def _run_episodes(self, env_runner: EnvRunner, lease: Lease, group: Group) -> None:
        async with asyncio.TaskGroup() as tasks:
            episodes = [
                tasks.create_task(self._run_with_retries(env_runner, lease, seed, group)) for seed in lease.seeds
            ]
        group.trajectories = [episode.result() for episode in episodes]

    async def _run_with_retries(self, env_runner: EnvRunner, lease: Lease, seed: int, group: Group) -> Trajectory:
        """Runs one episode. If it fails it is run again alone, so the rest of the group's work is kept.

        Its failures and its time are noted in `group`.
        """
        assert self._sampler is not None
        stopwatch = Stopwatch(self._sampler)
        sampling = self._training_sampling if lease.eval_set is None else self._eval_sampling[lease.eval_set]
        attempts = env_runner.config.attempts
        preview_reward = None
        if not lease.evaluation:
            preview_reward = partial(env_runner.scorer.preview, lease.task, step=lease.step - 1, attempts=attempts)
        renderer = self._renderer.with_arguments(lease.task.chat_arguments)
        # Nothing runs the calls of a row's own tools, so they are the answer, which a reward may read as text.
        keep_call_text = bool(lease.task.tools) and not env_runner.config.tools
        failures: Counter[str] = Counter()
        while True:
            recorder = EpisodeRecorder(stopwatch, renderer, self._context, sampling, seed, keep_call_text)
            try:
                return await env_runner.run_episode(lease.task, recorder, preview_reward)
            except _NOT_THE_TASKS_FAULT:
                raise
            except Exception as error:
                cause = _failure_cause(error)
                failures[cause] += 1
                group.retries[cause] = group.retries.get(cause, 0) + 1
                if failures["env_lost"] >= ENV_LOST_ATTEMPTS or failures["episode"] + failures["timeout"] >= attempts:
                    raise
                logger.debug("Trying the episode again, because %s", error)
            finally:
                stopwatch.lap()
                group.seconds = stopwatch.seconds  # The slowest episode writes last.

    async def _score(self, env_runner: EnvRunner, lease: Lease, group: Group) -> None:
        steps_done = lease.step if lease.evaluation else lease.step - 1
        began = time.monotonic()
        await env_runner.scorer.score(lease.task, group, steps_done, env_runner.config.attempts)
        if self._teacher and not lease.evaluation and not self._is_rejected(group):
            await add_teacher_logprobs(self._teacher, group)
        group.seconds["reward"] = time.monotonic() - began
        if not lease.evaluation:
            self._warnings[lease.task.env].review(group)
        if lease.task.env:
            _prefix_metrics(lease.task.env, group)

    def _is_rejected(self, group: Group) -> bool:
        """Whether the buffer will replace this group, so that a teacher's work on it would be wasted."""
        return group.problem is not None or (self._replaces_flat and group.equal_rewards)


def _failure_cause(error: Exception) -> str:
    """Returns the key of `Group.retries` under which an episode's failure is counted."""
    if isinstance(error, EnvLostError):
        return "env_lost"
    if isinstance(error, EpisodeTimeoutError):
        return "timeout"
    return "episode"


def _prefix_metrics(env_name: str, group: Group) -> None:
    """Puts a group's metrics and reward parts under its environment's name, so that a mix averages them apart."""
    for trajectory in group.trajectories:
        parts = {f"{env_name}/{name}": part for name, part in trajectory.parts.items()}
        trajectory.parts = {env_name: trajectory.reward} | parts
    metrics = {
        "turns": statistics.fmean(len(trajectory.turns) for trajectory in group.trajectories),
        "truncated_share": statistics.fmean(trajectory.truncated for trajectory in group.trajectories),
        "flat_share": float(group.equal_rewards),
    }
    metrics.update(group.metrics)
    group.metrics = {f"{env_name}/{name}": value for name, value in metrics.items()}


class Stopwatch:
    """Wraps one episode's sampler, and splits the episode's time into generation and environment.

    Any time in which no reply is awaited counts for the environment, which includes its tools and the user's agent.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.seconds = {"generation": 0.0, "environment": 0.0}
        self._sampler = sampler
        self._open_requests = 0
        self._last_lap = time.monotonic()

    async def generate(self, prompt: TokenIds, sampling: SamplingConfig, seed: int) -> Completion:
        self.lap()
        self._open_requests += 1
        try:
            return await self._sampler.generate(prompt, sampling, seed)
        except (TaskError, *_NOT_THE_TASKS_FAULT):
            raise
        except Exception as error:
            raise EngineError(f"{type(error).__name__}: {error}") from error
        finally:
            self.lap()
            self._open_requests -= 1

    def lap(self) -> None:
        """Adds the time since the last lap to `seconds`."""
        now = time.monotonic()
        activity = "generation" if self._open_requests else "environment"
        self.seconds[activity] += now - self._last_lap
        self._last_lap = now


class EnvWarnings:
    """Watches an environment's first groups for an ignored seed and for missing reward fields. Warns once of each.

    `rlray check` finds more, but it sends made-up actions, which a run must not.
    """

    def __init__(self, env_name: str, env: OneEnv) -> None:
        self._prefix = f"env.mix.{env_name}: " if env_name else ""
        self._groups = 0
        # A dataset's prompts cannot differ within a group, and an agent may begin as it likes.
        self._compare_prompts = isinstance(env, SteppedSection)
        self._unseen_fields = list(env.observation_rewards) if isinstance(env, SteppedSection) else []

    def review(self, group: Group) -> None:
        """Looks at one scored training group."""
        self._groups += 1
        if self._groups > REVIEWED_GROUPS:
            return
        if self._compare_prompts and _first_prompts_differ(group):
            self._compare_prompts = False
            logger.warning("%sThe episodes of task %s began differently. %s", self._prefix, group.task_id, NO_BASELINE)

        for trajectory in group.trajectories:
            self._unseen_fields = [path for path in self._unseen_fields if f"{ENV_PART}/{path}" not in trajectory.parts]
        if self._groups == REVIEWED_GROUPS:
            for path in self._unseen_fields:
                logger.warning(
                    "%senv.observation_rewards: no observation of %d groups had the field %s, so it has added nothing.",
                    self._prefix,
                    REVIEWED_GROUPS,
                    path,
                )


def _first_prompts_differ(group: Group) -> bool:
    prompts = set()
    for trajectory in group.trajectories:
        prompt_ids = trajectory.segments[0].token_ids[: trajectory.turns[0].start]
        prompts.add(prompt_ids.tobytes())
    return len(prompts) > 1
