"""Scripted stand-ins for the engine, with which tests choose what the model says, and helpers that run episodes."""

import asyncio
import itertools
from pathlib import Path

from rlray.buffer.messages import Lease, LeaseId
from rlray.chat.renderer import Renderer
from rlray.config import SamplingConfig
from rlray.engines.base import Completion
from rlray.envs.tasks import RunTasks
from rlray.generator.env_runner import open_env_runners
from rlray.generator.group_runner import GroupRunner
from rlray.generator.recorder import EpisodeRecorder
from tests.tiny import END, END_OF_TEXT, make_tokenizer

OWN_CODE = Path(__file__).parents[1] / "envs" / "own_code.py"
TOKENIZER = make_tokenizer()


def completion_of(token_ids, stops=(END,)):
    finish_reason = "stop" if token_ids[-1] in stops else "length"
    return Completion(token_ids, [-1.0] * len(token_ids), [0] * len(token_ids), finish_reason)


def reply_ids(text):
    """Returns the token ids of a reply that says `text` and stops."""
    return [*TOKENIZER.encode(text), END]


class Script:
    """A sampler that returns the given lists of token ids in order, and keeps each request's prompt and seed."""

    def __init__(self, replies, stops=(END, END_OF_TEXT)):
        self.replies = iter(replies)
        self.stops = stops
        self.prompts = []
        self.seeds = []

    async def generate(self, prompt, sampling, seed):
        self.prompts.append(prompt.tolist())
        self.seeds.append(seed)
        token_ids = next(self.replies)
        await asyncio.sleep(0)
        return completion_of(token_ids, self.stops)


class RepeatingScript:
    """A sampler that cycles through the given texts. An exception among them is raised, and None never returns."""

    def __init__(self, replies):
        self.replies = itertools.cycle(replies)

    async def generate(self, prompt, sampling, seed):
        reply = next(self.replies)
        if isinstance(reply, Exception):
            raise reply
        if reply is None:
            await asyncio.Event().wait()
        await asyncio.sleep(0.01)
        return completion_of(reply_ids(reply)[: sampling.max_tokens])


def scripted_recorder(tokenizer, replies, stops=(END, END_OF_TEXT), **template_arguments):
    """Returns a recorder whose model samples `replies`, and the Script behind it."""
    script = Script(replies, stops)
    return EpisodeRecorder(script, Renderer(tokenizer, template_arguments), 4096, SamplingConfig(), 0), script


def assert_sampled_contexts(recorder, script, replies):
    """Each turn stands in its segment after the very prompt that it was sampled from. Nothing else is trained."""
    for turn, prompt, reply in zip(recorder.turns, script.prompts, replies, strict=True):
        token_ids = recorder.segments[turn.segment].token_ids.tolist()
        assert token_ids[: turn.start] == prompt
        assert token_ids[turn.start : turn.end] == reply
    trained = []
    for segment in recorder.segments:
        trained += segment.token_ids[segment.loss_mask].tolist()
    assert sorted(trained) == sorted(itertools.chain(*replies))
    assert len(set(script.seeds)) == len(replies)


def own(kind, name, **settings):
    """Returns an `env` section of type `kind` for the class or function `name` in own_code.py."""
    return {"type": kind, "code": f"{OWN_CODE}:{name}", "attempts": 1, "reward_workers": 1} | settings


async def run_lease(config, sampler, task, episodes, context=512, eval_set=None):
    """Runs one group of `task` through a real GroupRunner, as a generator of its own would."""
    lease = Lease(LeaseId(1, 1), task, tuple(range(episodes)), 0, 1, eval_set)
    async with open_env_runners(config) as env_runners:
        group_runner = GroupRunner("generator", config, sampler, Renderer(TOKENIZER), context, env_runners)
        return await group_runner.run(lease)


async def run_group(config, replies="1", episodes=1, context=512):
    """Runs a group of the config's first task. The model cycles through `replies`."""
    task = RunTasks(config).training.task_at(0)
    return await run_lease(config, RepeatingScript(replies), task, episodes, context)


async def run_episode(config, replies="1", context=512):
    """Runs the config's first task once, and returns the trajectory."""
    group = await run_group(config, replies, context=context)
    assert group.error is None
    (trajectory,) = group.trajectories
    return trajectory


def texts(trajectory):
    return [message.content for message in trajectory.history]
