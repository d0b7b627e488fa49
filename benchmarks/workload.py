"""Helpers for the benchmarks of single parts: their arguments, a config, and groups of random tokens."""

import argparse
import math
import random
from typing import Any

from benchmarks.common import make_parser
from rlray import Config
from rlray.data.history import History, assistant, user
from rlray.data.trajectory import Group, Segment, Trajectory, Turn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser_of(description: str | None, model: str | None = MODEL) -> argparse.ArgumentParser:
    """Returns a parser that has the option `--model`."""
    parser = make_parser(description)
    parser.add_argument("--model", default=model)
    return parser


def config_of(model: str, **sections: Any) -> Config:
    """Returns a config whose output and tasks are placeholders. Only the buffer needs real ones."""
    placeholders = {"model": model, "output": "unused", "env": {"path": "unused.jsonl", "reward": "gsm8k"}}
    return Config.model_validate(placeholders | sections)


def random_group(group_id: int, vocab: int, size: int = 8, prompt: int = 100, reply: int = 64) -> Group:
    """Returns a group whose episodes share their prompt and nothing more, with rewards that alternate 0 and 1."""
    rng = random.Random(group_id)
    prompt_ids = [group_id % vocab, *rng.choices(range(vocab), k=prompt - 1)]
    distinct_first_ids = rng.sample(range(vocab), size)
    trajectories = []
    for index, first_id in enumerate(distinct_first_ids):
        reply_ids = [first_id, *rng.choices(range(vocab), k=reply - 1)]
        segment = Segment()
        segment.add_context(prompt_ids)
        segment.add_sampled(reply_ids, [-math.log(vocab)] * reply, [0] * reply)
        history = History([user("text" * prompt), assistant("text" * reply)])  # A token is about four characters.
        turns = [Turn(0, prompt, prompt + reply, "length")]
        trajectories.append(Trajectory(index, history, [segment], turns, "done", float(index % 2)))
    return Group(f"task-{group_id}", group_id, trajectories)


def advantages_of(groups: list[Group]) -> list[list[float]]:
    """Returns -1 for each reward of 0, and 1 for each reward of 1."""
    advantages = []
    for group in groups:
        advantages.append([2 * reward - 1 for reward in group.rewards])
    return advantages
