"""The episode of a dataset's task: one prompt, one reply."""

import contextlib
from collections.abc import AsyncIterator

from rlray.config import DatasetConfig
from rlray.data.history import History, Message
from rlray.data.task import Task
from rlray.envs.base import Env, Outcome
from rlray.tasks.prompts import conversation


class PromptEnv:
    """Asks once. The reward comes later, for the whole group."""

    def __init__(self, config: DatasetConfig) -> None:
        self._config = config

    async def reset(self, task: Task) -> History:
        return conversation(task.prompt, self._config.system_prompt)

    async def step(self, reply: Message) -> Outcome:
        return Outcome(done=True)


class DatasetProvider:
    max_turns = 1

    def __init__(self, config: DatasetConfig) -> None:
        self._config = config

    async def start(self) -> None:
        """There is nothing to reach."""

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Env]:
        yield PromptEnv(self._config)

    def others_are_playing(self) -> None:
        """There is a place for every episode."""

    async def aclose(self) -> None:
        """It holds nothing."""
