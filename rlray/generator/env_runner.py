"""Runs the episodes of one environment, of any kind: a dataset, an OpenEnv server, Python, Gym or an agent."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from rlray.config import DEFAULT_SET, Config, DatasetConfig, OneEnv, members
from rlray.data.history import History
from rlray.data.task import Task
from rlray.data.trajectory import Trajectory
from rlray.envs.base import Env, EnvFactory, SingleTurnEnv, with_special_tokens_settled
from rlray.envs.openenv.env import connect_openenv
from rlray.envs.python import PythonEnvFactory
from rlray.envs.with_tools import ToolEnv
from rlray.errors import TaskError, UserError
from rlray.generator.agent import Agent, first_agent_prompt, open_agent, run_agent_episode
from rlray.generator.episode import PreviewReward, run_env_episode
from rlray.generator.recorder import EpisodeRecorder
from rlray.rewards.scorer import Scorer
from rlray.tasks.mix import naming_the_env
from rlray.tools.toolbox import Toolbox, Tools


class EpisodeTimeoutError(TaskError):
    """An episode took more than `env.episode_timeout`."""


class EnvRunner:
    """One environment with its tools and reward functions. `open_env_runner` opens it once for a run."""

    def __init__(
        self, config: OneEnv, scorer: Scorer, tools: Tools, environment: EnvFactory | Agent, needs_reward: bool = True
    ) -> None:
        """`environment` opens an Env for each episode, or is the user's agent, which drives its episodes itself."""
        self.config = config
        self.scorer = scorer
        self._needs_reward = needs_reward
        self._tools = tools
        self._environment = environment
        self._max_env_turns = 1 if isinstance(config, DatasetConfig) else config.max_turns
        self._max_tool_turns = config.max_tool_turns if config.tools else 0

    async def run_episode(
        self, task: Task, recorder: EpisodeRecorder, preview_reward: PreviewReward | None = None
    ) -> Trajectory:
        """Runs one episode. The reward functions have not scored the trajectory yet.

        `preview_reward` decides on a second try (`env.think_again_below`). Without it there is none.
        """
        async with self._tools.open() as toolbox:
            if isinstance(self._environment, Agent):
                async with self._environment.slots, self._episode_deadline():
                    return await run_agent_episode(self._environment, task, recorder, toolbox, self._needs_reward)
            # The deadline starts once the Env is open, so the wait for a session on a server does not count.
            async with self._environment(task) as env, self._episode_deadline():
                max_turns = self._max_env_turns + self._max_tool_turns
                env_with_tools = self._add_tools(env, toolbox)
                return await run_env_episode(env_with_tools, task, recorder, max_turns, self.config, preview_reward)

    async def first_prompt(self, task: Task) -> History:
        """Returns the conversation that the model would see first. The checks before training use it."""
        async with self._tools.open() as toolbox:
            if isinstance(self._environment, Agent):
                return await first_agent_prompt(self._environment, task, toolbox)
            async with self._environment(task) as env:
                return await self._add_tools(env, toolbox).reset(task)

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        """The schemas of `env.tools`."""
        return list(self._tools.schemas)

    def _add_tools(self, env: Env, toolbox: Toolbox) -> Env:
        if not self.config.tools:
            return env
        return ToolEnv(env, toolbox, self._max_env_turns, self._max_tool_turns)

    @contextlib.asynccontextmanager
    async def _episode_deadline(self) -> AsyncIterator[None]:
        timeout = self.config.episode_timeout
        try:
            async with asyncio.timeout(timeout):
                yield
        except TimeoutError:
            raise EpisodeTimeoutError(f"an episode took more than {timeout:g} s (env.episode_timeout)") from None


@contextlib.asynccontextmanager
async def open_env_runner(
    config: OneEnv, total_steps: int, progress_timeout: float | None = None, needs_reward: bool = True
) -> AsyncIterator[EnvRunner]:
    """Starts an environment's workers and imports the user's code. Raises a UserError if no episode could work.

    Reward functions are told `total_steps`. `progress_timeout` bounds the wait for a full OpenEnv server.
    """
    async with contextlib.AsyncExitStack() as stack:
        scorer = await stack.enter_async_context(contextlib.aclosing(Scorer(config, total_steps)))
        await scorer.start()
        tools = await stack.enter_async_context(contextlib.aclosing(Tools(config)))
        await tools.start()

        environment: EnvFactory | Agent
        if isinstance(config, DatasetConfig):
            environment = SingleTurnEnv(config, tools.schemas).open
        elif config.type == "openenv":
            environment = await stack.enter_async_context(connect_openenv(config, progress_timeout))
        elif config.type == "agent" or config.type == "command":
            environment = await stack.enter_async_context(open_agent(config))
        else:
            environment = await asyncio.to_thread(PythonEnvFactory, config)
        yield EnvRunner(config, scorer, tools, environment, needs_reward)


# A run's EnvRunners by (evaluation set, environment name). Training uses those of the set DEFAULT_SET.
EnvRunners = Mapping[tuple[str, str], EnvRunner]


@contextlib.asynccontextmanager
async def open_env_runners(config: Config) -> AsyncIterator[EnvRunners]:
    """Opens the EnvRunners of a run. An evaluation set that changes nothing in an environment shares training's."""
    runners: dict[tuple[str, str], EnvRunner] = {}
    async with contextlib.AsyncExitStack() as stack:
        for set_name, eval_set in config.eval_sets.items():
            if set_name != DEFAULT_SET and not eval_set.tasks:
                continue
            for env_name, env in members(eval_set.env).items():
                env = with_special_tokens_settled(env, config.chat.template)
                runner = runners.get((DEFAULT_SET, env_name))
                if runner is None or runner.config != env:
                    with naming_the_set_and_env(set_name, env_name):
                        opening = open_env_runner(
                            env, config.train.steps, config.recovery.progress_timeout, config.loss.compares_rewards
                        )
                        runner = await stack.enter_async_context(opening)
                runners[set_name, env_name] = runner
        yield runners


@contextlib.contextmanager
def naming_the_set_and_env(set_name: str, env_name: str) -> Iterator[None]:
    """Prefixes a UserError with the config keys of the evaluation set and the environment that it concerns."""
    try:
        with naming_the_env(env_name):
            yield
    except UserError as error:
        if set_name == DEFAULT_SET:
            raise
        raise UserError(f"eval.sets.{set_name}: {error}") from None
