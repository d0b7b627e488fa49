"""Compares the loss presets at a fixed, true staleness. It decides the defaults of `loss` and `train.max_grad_norm`.

    python -m benchmarks.losses [--task classes|sums] [--presets ...] [--staleness 0 1 4] [--seeds 8] [--clip-norm]

The real engine and the real learner take turns in one process. Step s trains on 4 groups of 8 that were sampled by
version s - 1 - staleness, or by version 0. All arms meet the same tasks with the same sampling seeds. On-policy, every
ratio is 1 and all presets are the same loss, so only the first one is run there.

classes: a tiny random model sees one of 4 symbols, and earns a quarter for each of its 4 tokens whose id, modulo 4, is
         the symbol's number. Its rate gives `grpo` a log-prob gap of 0.1 to 0.2 at a
         staleness of 1, on a seed that is not among those compared.
sums:    SmolLM2-135M on the sums of `benchmarks.learning`, at that benchmark's rate.

A version's reward is the mean of the batch that it sampled. A run's `steps` is the first version at which the last
three versions' mean reaches the target, or the length of the run if none does. Its `reward` is the mean of all
versions.

The rules were fixed before the first run:

1. The two presets with the fewest steps on `classes`, over 8 seeds and both staleness 1 and 4, go on to `sums`.
2. There the one with the higher reward at a staleness of 1 wins, if by more than the standard error of their paired
   difference. Otherwise the better one on `classes` wins.
3. Clipping the gradient's norm at 1 becomes the default if it saves the winner more steps on `classes` than the
   standard error of the paired difference.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import statistics
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from transformers import LlamaConfig

from benchmarks.common import make_parser, publish
from benchmarks.learning import make_sums
from benchmarks.rewards import sums
from benchmarks.systems import Row
from benchmarks.workload import MODEL, config_of
from rlray import Config
from rlray.algorithms.advantages import make_estimator
from rlray.data.history import History
from rlray.data.trajectory import Group, Segment, Trajectory, Turn
from rlray.engines.transformers import TransformersEngine
from rlray.learner.learner import Learner
from rlray.models.spec import ModelSpec
from tests.tiny import SIZES, make_model

PRESETS = ["grpo", "cispo", "tis", "mis", "dppo"]
CLASSES = 4
SMOOTHING = 3


@dataclass(frozen=True)
class Problem:
    prompt: list[int]
    reward: Callable[[list[int]], float]


@dataclass(frozen=True)
class Work:
    model: str
    problems: list[Problem]
    max_tokens: int
    rate: float
    versions: int
    target: float


def classes_work(folder: Path) -> Work:
    make_model(folder, LlamaConfig(**SIZES | {"hidden_size": 64, "head_dim": 32}))

    def problem(symbol: int) -> Problem:
        def reward(reply: list[int]) -> float:
            return sum(token % CLASSES == symbol for token in reply) / 4

        return Problem([1, 10 + symbol], reward)

    return Work(str(folder), [problem(symbol) for symbol in range(CLASSES)], 4, rate=5e-3, versions=100, target=0.6)


def sums_work() -> Work:
    tokenizer = ModelSpec.from_config(config_of(MODEL)).tokenizer

    def problem(row: Row) -> Problem:
        def reward(reply: list[int]) -> float:
            return sums([[{"content": tokenizer.decode(reply, skip_special_tokens=True)}]], [row["answer"]])[0]

        return Problem(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"], reward)

    return Work(MODEL, [problem(row) for row in make_sums()[0]], 8, rate=2e-5, versions=16, target=0.3)


async def sample_group(engine: TransformersEngine, config: Config, work: Work, group_id: int) -> Group:
    rng = random.Random(f"{config.seed} {group_id}")
    problem = rng.choice(work.problems)
    seeds = [rng.getrandbits(32) for _ in range(config.train.group_size)]
    replies = await asyncio.gather(*(engine.generate(problem.prompt, config.sampling, seed) for seed in seeds))
    trajectories = []
    for seed, reply in zip(seeds, replies, strict=True):
        segment = Segment()
        segment.add_context(problem.prompt)
        segment.add_sampled(reply.token_ids, reply.logprobs, reply.versions)
        turn = Turn(0, len(problem.prompt), len(segment.token_ids), reply.finish_reason)
        reward = problem.reward(reply.token_ids.tolist())
        trajectories.append(Trajectory(seed, History(), [segment], [turn], "done", reward))
    return Group(f"task-{group_id}", group_id, trajectories)


async def train(config: Config, work: Work, staleness: int) -> Row:
    """One run. Each version samples, as soon as it exists, the batch that will be trained `staleness` steps later."""
    spec = ModelSpec.from_config(config)
    learner = Learner(config, spec)
    estimate = make_estimator(config.loss)
    group_ids = itertools.count()
    batches: deque[list[Group]] = deque()
    rewards = []
    gaps = []
    async with contextlib.aclosing(TransformersEngine(spec, config.generators.batching)) as engine:
        for version in range(work.versions + 1):
            if version:
                batch = batches.popleft()
                metrics = learner.step(batch, [estimate(group) for group in batch], version)
                gaps.append(metrics["logprob_gap"])
                await engine.load(list(learner.weights().buckets()), version)
            for _ in range(1 if version else 1 + staleness):
                ids = itertools.islice(group_ids, config.train.groups_per_step)
                batches.append(await asyncio.gather(*(sample_group(engine, config, work, id) for id in ids)))
            rewards.append(statistics.fmean(reward for group in batches[-1] for reward in group.rewards))

    ends = range(SMOOTHING, len(rewards) + 1)
    reached = [end - 1 for end in ends if statistics.fmean(rewards[end - SMOOTHING : end]) >= work.target]
    steps = min(reached, default=work.versions)
    return {
        "steps": steps,
        "reached": bool(reached),
        "reward": statistics.fmean(rewards),
        "final": statistics.fmean(rewards[-SMOOTHING:]),
        "gap": statistics.fmean(gap for gap in gaps[:steps] if gap is not None),
    }


def summary(runs: list[Row]) -> Row:
    """The means over the seeds, with their standard errors."""
    row: Row = {"reached": f"{sum(run['reached'] for run in runs)} of {len(runs)}"}
    for key, digits in {"steps": 1, "reward": 3, "final": 3, "gap": 3}.items():
        values = [run[key] for run in runs]
        error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0
        row[key] = f"{statistics.fmean(values):.{digits}f} ± {error:.{digits}f}"
    return row


def compare(work: Work, arguments: argparse.Namespace) -> list[Row]:
    arms = []
    for staleness in arguments.staleness:
        arms += [(preset, staleness) for preset in arguments.presets[: None if staleness else 1]]
    runs: dict[tuple[str, int], list[Row]] = {arm: [] for arm in arms}
    for seed, (preset, staleness) in itertools.product(range(arguments.seeds), arms):
        config = config_of(
            work.model,
            seed=seed,
            sampling={"max_tokens": work.max_tokens},
            train={"steps": work.versions, "lr": work.rate, "max_grad_norm": 1.0 if arguments.clip_norm else None},
            loss={"type": preset},
        )
        run = asyncio.run(train(config, work, staleness))
        runs[preset, staleness].append(run)
        print(json.dumps({"preset": preset, "staleness": staleness, "seed": seed} | run), flush=True)
    return [{"preset": preset, "staleness": staleness} | summary(runs[preset, staleness]) for preset, staleness in arms]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--task", choices=["classes", "sums"], default="classes")
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    parser.add_argument("--staleness", nargs="+", type=int, default=[0, 1, 4])
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--clip-norm", action="store_true", help="set train.max_grad_norm to 1")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = classes_work(Path(scratch)) if arguments.task == "classes" else sums_work()
        rows = compare(work, arguments)
    publish("losses", rows, vars(arguments) | {"rate": work.rate, "versions": work.versions, "target": work.target})


if __name__ == "__main__":
    main()
