"""The learner's useful arithmetic per second, against the machine's best matrix product in the same precision.

    python -m benchmarks.arithmetic [--model NAME] [--steps 3]

It times whole calls of `Learner.step`: packing, both passes, the loss and AdamW. For a dense model,

    useful FLOP = 6 x (tokens x weights of the layers' matrices + predictions x weights of the head)
                + 12 x layers x heads x head size x pairs

A group's prompt counts once among the tokens and the predictions. A pair is a token and one that it may attend to.
Recomputation, masked pairs, element-wise work and the optimizer take time and earn nothing.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.common import publish
from benchmarks.workload import advantages_of, config_of, parser_of, random_group
from rlray.learner.learner import Learner
from rlray.models.device import keep_freed_memory
from rlray.models.spec import ModelSpec

# The sizes of the square matrices whose product gives the machine's best rate.
MATRIX_SIZES = {"cpu": (1024, 2048), "cuda": (4096, 8192)}


def useful_flop(spec: ModelSpec, group_size: int, prompt: int, reply: int) -> int:
    """Returns the useful FLOP of one group. A reply's last token is predicted, but is never an input."""
    model = spec.skeleton(spec.dtype)
    shape = spec.architecture.get_text_config()
    head_weights = model.get_output_embeddings().weight.numel()
    linear_weights = sum(part.weight.numel() for part in model.modules() if isinstance(part, torch.nn.Linear))
    layer_weights = linear_weights - head_weights
    head_size = getattr(shape, "head_dim", None) or shape.hidden_size // shape.num_attention_heads

    tokens = prompt + group_size * (reply - 1)
    predictions = 1 + group_size * (reply - 1)
    pairs = sum(range(1, prompt + 1)) + group_size * sum(range(prompt + 1, prompt + reply))
    attention = 12 * shape.num_hidden_layers * shape.num_attention_heads * head_size * pairs
    return 6 * (tokens * layer_weights + predictions * head_weights) + attention


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds_of(work: Callable[[], object]) -> float:
    synchronize()
    began = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - began


def best_product_rate(spec: ModelSpec) -> float:
    """Returns the FLOP per second of the quickest of several matrix products."""
    rates = []
    for size in MATRIX_SIZES[spec.device]:
        left = torch.randn(size, size, dtype=spec.dtype, device=spec.device)
        right = torch.randn_like(left)
        out = torch.randn_like(left)
        for _ in range(4):
            seconds = seconds_of(partial(torch.mm, left, right.T, out=out))
            rates.append(2 * size**3 / seconds)
    return max(rates)


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is not")
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=100)
    parser.add_argument("--reply", type=int, default=64)
    parser.add_argument("--micro-batch-tokens", type=int, help="by default the config's")
    parser.add_argument("--compile", action="store_true", help="set learner.compile")
    args = parser.parse_args()
    settings = {"compile": args.compile}
    if args.micro_batch_tokens:
        settings["micro_batch_tokens"] = args.micro_batch_tokens
    config = config_of(args.model, learner=settings)
    spec = ModelSpec.from_config(config)
    keep_freed_memory()  # As a learner's actor does.
    learner = Learner(config, spec)

    shape = (args.group_size, args.prompt, args.reply)
    step_seconds = []
    best_rate = 0.0
    for step in range(args.steps + 1):
        groups = [random_group(step * args.groups + index, spec.vocab_size, *shape) for index in range(args.groups)]
        step_seconds.append(seconds_of(partial(learner.step, groups, advantages_of(groups), 1)))
        best_rate = max(best_rate, best_product_rate(spec))
    assert learner.updates == len(step_seconds), "an update was skipped"

    flop = args.groups * useful_flop(spec, *shape)
    seconds = statistics.median(step_seconds[1:])
    row = {
        "useful_gflop": round(flop / 1e9, 1),
        "step_seconds": round(seconds, 3),
        "learner_gflop_per_second": round(flop / seconds / 1e9, 1),
        "product_gflop_per_second": round(best_rate / 1e9, 1),
        "share": round(flop / seconds / best_rate, 3),
    }
    used = {"micro_batch_tokens": config.learner.micro_batch_tokens, "threads": torch.get_num_threads()}
    publish("arithmetic", [row], vars(args) | used | {"device": spec.device, "dtype": str(spec.dtype)})


if __name__ == "__main__":
    main()
