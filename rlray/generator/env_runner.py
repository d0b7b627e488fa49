"""Where tasks are played and how they are scored: for each environment, in training and in each evaluation set."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from rlray.config import HELD_OUT, Config, OneEnv, members
from rlray.data.history import History
from rlray.data.task import Task
from rlray.envs.factory import make_provider
from rlray.errors import UserError
from rlray.generator.agent import AgentEpisodes
from rlray.generator.episode import Episode, play_env
from rlray.rewards.scorer import Scorer
from rlray.tasks.mix import naming_the_env


class Episodes(Protocol):
    """One environment's episodes, whoever drives them. `start`, `open` and the rest are as an EnvProvider's."""

    async def start(self) -> None: ...

    def open(self, task: Task) -> AbstractAsyncContextManager[Episode]: ...

    async def first_prompt(self, task: Task) -> History: ...

    def others_are_playing(self) -> None: ...

    async def aclose(self) -> None: ...


class SteppedEpisodes:
    def __init__(self, config: OneEnv) -> None:
        self._config, self._envs = config, make_provider(config)

    async def start(self) -> None:
        await self._envs.start()

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Episode]:
        async with self._envs.open(task) as env:
            yield lambda policy, judge: play_env(env, task, policy, self._envs.max_turns, self._config, judge)

    async def first_prompt(self, task: Task) -> History:
        async with self._envs.open(task) as env:
            return await env.reset(task)

    def others_are_playing(self) -> None:
        self._envs.others_are_playing()

    async def aclose(self) -> None:
        await self._envs.aclose()


@dataclass(frozen=True)
class Stage:
    config: OneEnv
    episodes: Episodes
    scorer: Scorer


# By evaluation set and environment. Training shares the stages of the run's own held-out tasks.
Stages = Mapping[tuple[str, str], Stage]


@contextlib.asynccontextmanager
async def open_stages(config: Config) -> AsyncIterator[Stages]:
    """The user's code is imported."""
    stages: dict[tuple[str, str], Stage] = {}
    sets = {name: each for name, each in config.eval_sets.items() if name == HELD_OUT or each.tasks}
    async with contextlib.AsyncExitStack() as stack:
        for eval_set, each in sets.items():
            for name, env in members(each.env).items():
                stage = stages.get((HELD_OUT, name))
                if stage is None or stage.config != env:
                    with naming_the_stage(eval_set, name):
                        stage = await _open(env, config.train.steps, stack)
                stages[eval_set, name] = stage
        yield stages


async def _open(env: OneEnv, steps: int, stack: contextlib.AsyncExitStack) -> Stage:
    stage = Stage(env, AgentEpisodes(env) if env.type == "agent" else SteppedEpisodes(env), Scorer(env, steps))
    stack.push_async_callback(stage.scorer.aclose)
    stack.push_async_callback(stage.episodes.aclose)
    await stage.scorer.start()
    await stage.episodes.start()
    return stage


@contextlib.contextmanager
def naming_the_stage(eval_set: str, env: str) -> Iterator[None]:
    try:
        with naming_the_env(env):
            yield
    except UserError as error:
        raise error if eval_set == HELD_OUT else UserError(f"eval.sets.{eval_set}: {error}") from None
