"""What long prompts and long episodes cost on default settings, against the least that they could.

    python -m benchmarks.long_episodes

The first table has the tokens that the learner computes against those of one tree, and the memory of its step against
that of the longest segment alone. The model is a tiny random Llama, and each measurement has a process of its own.
The second has a generator's CPU time and memory for one episode under Qwen3's template, without an engine.
"""

import asyncio
import dataclasses
import multiprocessing
import os
import pickle
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from transformers import LlamaConfig

from benchmarks.common import make_parser, publish
from benchmarks.workload import config_of, random_group
from rlray.chat.renderer import Renderer
from rlray.data.packed import pack_group
from rlray.data.trajectory import Group
from rlray.learner.learner import Learner
from rlray.learner.packing import Sample, pack
from rlray.models.spec import ModelSpec
from rlray.monitor.memory import peak_memory
from tests.generator import long_episodes
from tests.tiny import SIZES, VOCAB, make_model

CASES = ("a prompt of 2,040", "a prompt of 4,000", "200 turns")
REPEATS = 5


def episode_group(turns: int, renderer: Renderer | None = None) -> Group:
    recorder = long_episodes.make_recorder(long_episodes.Repeats(long_episodes.ANSWER), renderer)
    return Group("task", 0, [asyncio.run(long_episodes.run(recorder, turns))])


def group_of(case: str) -> Group:
    if case == "200 turns":
        return episode_group(200)
    return random_group(0, VOCAB, size=16, prompt=2040 if "2,040" in case else 4000, reply=16)


def only_the_longest(group: Group) -> Group:
    episode = group.trajectories[0]
    turn = dataclasses.replace(episode.turns[-1], segment=0)
    alone = dataclasses.replace(episode, segments=episode.segments[-1:], turns=[turn])
    return dataclasses.replace(group, trajectories=[alone])


def train(model: str, group: Group) -> tuple[int, int]:
    """Returns the tokens that a step on the group computes, and the bytes that it adds to the process at its peak."""
    config = config_of(model)
    learner = Learner(config, ModelSpec.from_config(config))
    learner.step([random_group(0, VOCAB, 2, 4, 4)], [[1.0, -1.0]], 1)
    held = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    metrics = learner.step([group], [[1.0] * len(group.trajectories)], 2)
    return int(metrics["computed_tokens"] or 0), peak_memory()["host"] - held


def learner_row(case: str, model: str, pool: ProcessPoolExecutor) -> dict[str, Any]:
    group = group_of(case)
    segments = [segment for episode in group.trajectories for segment in episode.segments]
    (tree,) = pack([Sample(segment, 1.0) for segment in segments], 2**30)
    computed, memory = pool.submit(train, model, group).result()
    longest, least_memory = pool.submit(train, model, only_the_longest(group)).result()
    return {
        "case": case,
        "each_alone": sum(segment.length - 1 for segment in segments),
        "one_tree": len(tree.token_ids),
        "computed": computed,
        "longest": longest,
        "step_mib": memory >> 20,
        "against_longest": round(memory / least_memory, 2),
    }


def generator_row(turns: int, renderer: Renderer) -> dict[str, Any]:
    def run() -> int:
        return len(pickle.dumps(pack_group(episode_group(turns, renderer))))

    seconds = []
    for _ in range(REPEATS):
        began = time.process_time()
        run()
        seconds.append(time.process_time() - began)
    tracemalloc.start()
    sent = run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {"turns": turns, "cpu_s": round(min(seconds), 4), "memory_kib": peak >> 10, "sent_kib": sent >> 10}


def main() -> None:
    make_parser(__doc__).parse_args()
    # By default glibc keeps freed blocks, and resident memory would count those too.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**16)
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        sizes = SIZES | {"num_hidden_layers": 4, "max_position_embeddings": 2**15}
        model = str(make_model(Path(folder), LlamaConfig(**sizes)))
        publish("long_episodes: learner", [learner_row(case, model, pool) for case in CASES], {})

    renderer = Renderer(long_episodes.TOKENIZER)
    short, long = (generator_row(turns, renderer) for turns in (20, 200))
    ratios = {name: round(long[name] / short[name], 1) for name in long}
    publish("long_episodes: generator", [short, long, ratios | {"turns": "ratio"}], {})


if __name__ == "__main__":
    main()
