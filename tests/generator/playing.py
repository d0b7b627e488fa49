"""Plays a config's first task through the real player. A scripted stand-in for the engine gives the replies."""

import asyncio
import itertools
from pathlib import Path

from rlray.buffer.messages import Lease, LeaseId
from rlray.chat.renderer import Renderer
from rlray.engines.base import Completion
from rlray.envs.tasks import RunTasks
from rlray.generator.env_runner import open_env_runners
from rlray.generator.group_runner import GroupRunner
from tests.tiny import END, make_tokenizer

CODE = Path(__file__).parents[1] / "envs" / "own_code.py"
TOKENIZER = make_tokenizer()


def own(kind, name, **settings):
    return {"type": kind, "code": f"{CODE}:{name}", "attempts": 1, "reward_workers": 1} | settings


class Replies:
    """They repeat. An exception among them is raised, and None never comes."""

    def __init__(self, replies):
        self.replies = itertools.cycle(replies)

    async def generate(self, prompt, sampling, seed):
        if isinstance(reply := next(self.replies), Exception):
            raise reply
        await (asyncio.Event().wait() if reply is None else asyncio.sleep(0.01))
        ids = [*TOKENIZER.encode(reply), END][: sampling.max_tokens]
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids), "stop" if ids[-1] == END else "length")


async def play(config, replies="1", plays=1, context=512, draw=0):
    task = RunTasks(config).training.task_at(draw)
    async with open_env_runners(config) as stages:
        player = GroupRunner("generator", config, Replies(replies), Renderer(TOKENIZER), context, stages)
        return await player.run(Lease(LeaseId(1, 1), task, tuple(range(plays)), 0, 1, None))


def texts(trajectory):
    return [message.content for message in trajectory.history]
