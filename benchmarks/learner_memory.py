"""The learner's peak memory against the size of the batch and the micro-batch budget.

    python -m benchmarks.learner_memory [--model NAME] [--budget 2048]

The default model is a tiny random Llama. Each case has a process of its own, which takes one very small step, so that
the optimizer has its state, and then the measured one. `step_mib` is the peak above what was held between the two,
with the batch already in memory. On a GPU it measures what torch allocated there, and otherwise resident memory.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import LlamaConfig

from benchmarks.common import publish
from benchmarks.workload import advantages_of, config_of, parser_of, random_group
from rlray.learner.learner import Learner
from rlray.models.spec import ModelSpec
from rlray.monitor.memory import peak_memory
from tests.tiny import SIZES, make_model


def measure(model: str, budget: int, group_count: int, shape: tuple[int, int, int]) -> dict[str, Any]:
    """`shape` is a group's size, its prompt's tokens and each reply's tokens."""
    config = config_of(model, learner={"micro_batch_tokens": budget})
    spec = ModelSpec.from_config(config)
    learner = Learner(config, spec)
    small = [random_group(0, spec.vocab_size, 2, 4, 4)]
    learner.step(small, advantages_of(small), 1)
    groups = [random_group(index, spec.vocab_size, *shape) for index in range(group_count)]
    on_gpu = spec.device == "cuda"
    held = torch.cuda.memory_allocated() if on_gpu else psutil.Process().memory_info().rss
    metrics = learner.step(groups, advantages_of(groups), 1)
    peak = torch.cuda.max_memory_allocated() if on_gpu else peak_memory()["host"]
    return {
        "budget": budget,
        "computed_tokens": metrics["computed_tokens"],
        "peak_mib": peak >> 20,
        "step_mib": (peak - held) >> 20,
    }


def main() -> None:
    parser = parser_of(__doc__, model=None)
    parser.add_argument("--budget", type=int, default=2048, help="learner.micro_batch_tokens")
    parser.add_argument("--groups", type=int, default=16, help="in the plain batch, each of 8 x (100 + 64) tokens")
    parser.add_argument("--long", type=int, default=2048, help="tokens in each episode of the long group")
    args = parser.parse_args()
    usual = (8, 100, 64)
    prompt = args.long // 16
    cases = {
        "a batch": (args.budget, args.groups, usual),
        "ten times the batch": (args.budget, 10 * args.groups, usual),
        "twice the budget": (2 * args.budget, args.groups, usual),
        f"one group of 16 x {args.long:,}": (args.budget, 1, (16, prompt, args.long - prompt)),
    }
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        # Deep enough for its activations to stand out from the libraries.
        tiny = LlamaConfig(**SIZES | {"num_hidden_layers": 8, "max_position_embeddings": args.long})
        model = args.model or str(make_model(Path(folder), tiny))
        rows = [{"case": name} | pool.submit(measure, model, *case).result() for name, case in cases.items()]
    publish("learner_memory", rows, vars(args) | {"device": "cuda" if torch.cuda.is_available() else "cpu"})


if __name__ == "__main__":
    main()
