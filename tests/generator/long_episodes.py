"""Scripted episodes of many turns under Qwen3's template, which drops old thinking."""

from rlray.chat.renderer import Renderer
from rlray.config import SamplingConfig
from rlray.data.history import History, tool_result, user
from rlray.data.trajectory import Trajectory
from rlray.generator.recorder import EpisodeRecorder
from tests.chat.families import tokenizer_for
from tests.generator.scripted import completion_of

TOKENIZER = tokenizer_for("qwen3")
STOP = TOKENIZER.convert_tokens_to_ids("<|im_end|>")
ANSWER = [*TOKENIZER.encode("<think>\nan idea\n</think>\n\nmy move"), STOP]
CALL = [*TOKENIZER.encode('<think>\nan idea\n</think>\n\n<tool_call>{"name":"look","arguments":{}}</tool_call>'), STOP]


class Repeats:
    """A sampler that cycles through some replies, and keeps no prompt."""

    def __init__(self, *replies):
        self.replies = replies
        self.count = 0

    async def generate(self, prompt, sampling, seed):
        self.count += 1
        return completion_of(self.replies[self.count % len(self.replies)], [STOP])


def make_recorder(sampler, renderer=None):
    return EpisodeRecorder(sampler, renderer or Renderer(TOKENIZER), 2**17, SamplingConfig(), 0)


async def take_turn(recorder, history):
    reply = await recorder.chat(history)
    history.append(reply)
    observation = f"After {len(history):03} messages, this is all that there is to be seen around here."
    history.extend([tool_result(call, observation) for call in reply.tool_calls] or [user(observation)])


async def run(recorder, turns, tools=(), opening="Begin."):
    history = History([user(opening)], tools)
    for _ in range(turns):
        await take_turn(recorder, history)
    return Trajectory(0, history, recorder.segments, recorder.turns, "done", 0.0)
