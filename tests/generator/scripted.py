"""A scripted stand-in for the engine, so that tests choose the sampled ids."""

import asyncio
import itertools

from rlray.chat.renderer import Renderer
from rlray.config import SamplingConfig
from rlray.engines.base import Completion
from rlray.generator.recorder import EpisodeRecorder
from tests.tiny import END, END_OF_TEXT


class Script:
    def __init__(self, replies, stops=(END, END_OF_TEXT)):
        self.replies, self.stops, self.prompts, self.seeds = iter(replies), stops, [], []

    async def generate(self, prompt, sampling, seed):
        self.prompts.append(prompt.tolist())
        self.seeds.append(seed)
        ids = next(self.replies)
        await asyncio.sleep(0)
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids), "stop" if ids[-1] in self.stops else "length")


def scripted_recorder(tokenizer, replies, stops=(END, END_OF_TEXT), **arguments):
    script = Script(replies, stops)
    return EpisodeRecorder(script, Renderer(tokenizer, arguments), 4096, SamplingConfig(), 0), script


def assert_sampled_contexts(policy, script, replies):
    """Each turn stands in its segment after the very prompt that it was sampled from. Nothing else is trained."""
    for turn, prompt, reply in zip(policy.turns, script.prompts, replies, strict=True):
        ids = policy.segments[turn.segment].token_ids.tolist()
        assert (ids[: turn.start], ids[turn.start : turn.end]) == (prompt, reply)
    trained = [id for segment in policy.segments for id in itertools.compress(segment.token_ids, segment.loss_mask)]
    assert sorted(trained) == sorted(itertools.chain(*replies))
    assert len(set(script.seeds)) == len(replies)
