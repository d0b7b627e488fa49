"""An OpenEnv server whose episodes have one step, which takes a lognormal time."""

import asyncio
import itertools
import random
import string
from collections import defaultdict
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

# Counts each seed's episodes. They differ in latency, and yet every run on the same tasks meets the same latencies.
EPISODE_COUNTERS: defaultdict[int | None, itertools.count] = defaultdict(itertools.count)


class Reply(Action):
    text: str


class Prompt(Observation):
    text: str


class Slow(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, median: float = 0, sigma: float = 1, **kwargs: Any) -> Prompt:
        episode = next(EPISODE_COUNTERS[seed])
        self._seconds = median * random.Random(f"{seed} {episode}").lognormvariate(0, sigma)
        return Prompt(text="".join(random.Random(seed).choices(string.ascii_lowercase, k=150)))

    def step(self, action: Reply, **kwargs: Any) -> Prompt:
        return Prompt(text="", reward=0.0, done=True)

    async def step_async(self, action: Reply, **kwargs: Any) -> Prompt:
        await asyncio.sleep(self._seconds)
        return self.step(action)

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(Slow, Reply, Prompt, max_concurrent_envs=1024)
