"""Times a learner's step on each model folder that it is given, and prints the results as one line of JSON.

It runs on the current rlray and on the first release, so it uses only what both have.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import torch

from rlray import Config, History, UserError
from rlray.data.trajectory import Group, Segment, Trajectory, Turn
from rlray.learner.learner import Learner
from rlray.models.spec import ModelSpec

WARM_UP_STEPS = 2
TIMED_STEPS = 7


def shared_prompt_group(prompt: int = 256, replies: int = 8, reply: int = 16) -> Group:
    """A group whose replies differ from their first token on."""
    generator = torch.Generator().manual_seed(0)
    context = torch.randint(3, 250, (prompt,), generator=generator).tolist()
    trajectories = []
    for index in range(replies):
        segment = Segment()
        segment.add_context(context)
        token_ids = [10 + index, *torch.randint(3, 250, (reply - 1,), generator=generator).tolist()]
        segment.add_sampled(token_ids, [-5.7] * reply, [0] * reply)
        turn = Turn(0, prompt, prompt + reply, "stop")
        trajectories.append(Trajectory(index, History(), [segment], [turn], "done", float(index)))
    return Group("task", 0, trajectories)


def make_learner(folder: Path) -> Learner:
    env = {"path": "unread.jsonl", "reward": "gsm8k"}
    # A set number of `cpus` keeps the learner from borrowing idle cores.
    # The loss and the temperature are those of the plain gradient.
    settings = {"loss": {"type": "grpo"}, "sampling": {"temperature": 0.7}, "learner": {"cpus": 1}}
    config = Config(model=str(folder), output="unused", env=env, **settings)
    return Learner(config, ModelSpec(folder))


def measure(folder: Path) -> dict[str, float | None]:
    learner = make_learner(folder)
    group = shared_prompt_group()
    advantages = [[1.0, -1.0] * 4]
    seconds = []
    for step in range(1, 1 + WARM_UP_STEPS + TIMED_STEPS):
        began = time.perf_counter()
        metrics = learner.step([group], advantages, step)
        seconds.append(time.perf_counter() - began)
    return {"tokens": metrics["computed_tokens"], "seconds": statistics.median(seconds[WARM_UP_STEPS:])}


def main() -> None:
    results = {}
    for folder in map(Path, sys.argv[1:]):
        try:
            results[folder.name] = measure(folder)
        except UserError:  # The release cannot load every family.
            results[folder.name] = None
    print(json.dumps(results))


if __name__ == "__main__":
    main()
