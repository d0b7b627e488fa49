"""Episodes of an agent against the real endpoint. The engine is scripted, so a test chooses what the model says."""

import asyncio
import itertools

from rlray import Config
from rlray.chat.renderer import Renderer
from rlray.data.task import Task
from rlray.engines.base import Completion
from rlray.engines.stops import StopDetector
from rlray.generator.env_runner import open_env_runner
from rlray.generator.recorder import EpisodeRecorder
from tests.chat.families import tokenizer_for

TOKENIZER = tokenizer_for("qwen3")
END = TOKENIZER.convert_tokens_to_ids("<|im_end|>")


def call_text(name, arguments):
    return f'<tool_call>\n{{"name":"{name}","arguments":{arguments}}}\n</tool_call>'


class Says:
    """A sampler that cycles through texts, and keeps to the request's stop strings and length. None never returns."""

    def __init__(self, *replies, delay=0):
        self.replies = itertools.cycle(replies)
        self.delay = delay
        self.prompts = []

    async def generate(self, prompt, sampling, seed):
        self.prompts.append(TOKENIZER.decode(prompt.tolist()))
        reply = next(self.replies)
        if isinstance(reply, Exception):
            raise reply
        await asyncio.sleep(10**6 if reply is None else self.delay)
        token_ids = [*TOKENIZER.encode(reply), END][: sampling.max_tokens]
        stop = StopDetector(TOKENIZER, frozenset([END]), sampling).search(token_ids)
        token_ids = token_ids[: stop[0]] if stop else token_ids
        count = len(token_ids)
        return Completion(token_ids, [-1.0] * count, [0] * count, "stop" if stop else "length", stop and stop[1])


async def run_episode(env, sampler, context=32768, task=None):
    """Returns the trajectory of one episode in the `env` section."""
    config = Config(model="unused", output="unused", env=env)
    recorder = EpisodeRecorder(sampler, Renderer(TOKENIZER), context, config.sampling, seed=0)
    async with open_env_runner(config.env, 1) as runner:
        return await runner.run_episode(task or Task("7", 11), recorder)


async def run_agent(function, sampler, context=32768, **settings):
    """Runs `function(llm)` as an agent. Returns what it returned, and the trajectory."""
    returned = []

    async def agent(task, llm):
        returned.append(await function(llm))
        return 1.0

    trajectory = await run_episode({"type": "agent", "code": agent, **settings}, sampler, context)
    return next(iter(returned), None), trajectory
