"""Measures whole training steps in bf16: the learner's, and those of a padded Transformers baseline.

Both sides have the same batch, fp32 master weights, fused AdamW and the same budget of tokens for a micro-batch.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.gpu import inputs, reference
from benchmarks.gpu.inputs import TEMPERATURE, Shape, Workload
from benchmarks.gpu.parts import Findings, Setup
from benchmarks.gpu.reference import DEVICE, Episode

LEARNING_RATE = 1e-6
# The first step loads kernels and makes the optimizer's state, so it is not timed. The second may still grow the
# allocator's cache, which the median of three leaves out.
TIMED_STEPS = 3


def measure_matmul(setup: Setup) -> Findings:
    return Findings(metrics={"TFLOP/s": _matmul_rate(setup.small) / 1e12})


def measure_rlray(setup: Setup, model: str, workload: str) -> Findings:
    shape = inputs.shape_of(setup, model)
    sizes = inputs.workload_of(setup, workload)
    settings = {"micro_batch_tokens": sizes.micro_batch_tokens, "activation_checkpointing": _recomputes(workload)}
    folder = inputs.model_folder(setup, model)
    learner = inputs.make_learner(
        inputs.make_config(setup, folder, "bfloat16", learner=settings, train={"lr": LEARNING_RATE})
    )
    batch = inputs.random_episodes(sizes, shape.vocabulary)
    groups, advantages = inputs.as_groups(batch)
    return _measure(setup, shape, batch, lambda step: learner.step(groups, advantages, step)["grad_norm"])


def measure_padded(setup: Setup, model: str, workload: str) -> Findings:
    """Running out of memory is a result here, and no failure."""
    try:
        return _measure_padded(setup, model, workload)
    except torch.OutOfMemoryError:
        return Findings(metrics={"peak GiB": "out of memory"})


def _measure_padded(setup: Setup, model: str, workload: str) -> Findings:
    shape = inputs.shape_of(setup, model)
    sizes = inputs.workload_of(setup, workload)
    plain = reference.load(inputs.model_folder(setup, model))
    if _recomputes(workload):
        plain.gradient_checkpointing_enable()
        plain.train()  # Transformers recomputes only in training mode. This model has no dropout.
    optimizer = torch.optim.AdamW(plain.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    batch = inputs.random_episodes(sizes, shape.vocabulary)

    def train(step: int) -> float:
        reference.backward(plain, batch, TEMPERATURE, torch.bfloat16, _padded_rows(sizes))
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in plain.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        return norm.item()

    return _measure(setup, shape, batch, train)


def _recomputes(workload: str) -> bool:
    """Whether both sides use activation checkpointing. Without it, 16k tokens of the 1.5B model exceed 80 GiB."""
    return workload.startswith("16k")


def _padded_rows(sizes: Workload) -> int:
    return max(1, sizes.micro_batch_tokens // (sizes.prompt + sizes.longest_reply))


def _measure(setup: Setup, shape: Shape, batch: list[list[Episode]], train: Callable[[int], float]) -> Findings:
    """`train(step)` takes one step on the batch, and returns the gradient's norm."""
    first_norm = train(1)
    if not 0 < first_norm < math.inf:  # The learner skips such an update, which would make its step look quick.
        raise FloatingPointError(f"The gradient's norm is {first_norm}")
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(_timed(functools.partial(train, step)) for step in range(2, 2 + TIMED_STEPS))
    peak_gib = torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else None

    flop_rate = useful_flops(shape, batch) / seconds
    reply_tokens = sum(len(episode.reply) for episodes in batch for episode in episodes)
    metrics = {
        "TFLOP/s": flop_rate / 1e12,
        "% of matmul": 100 * flop_rate / _matmul_rate(setup.small),
        "tokens/s": reply_tokens / seconds,
        "step s": seconds,
        "peak GiB": peak_gib,
        "grad norm": first_norm,
    }
    return Findings(metrics=metrics)


def useful_flops(shape: Shape, batch: list[list[Episode]]) -> int:
    """The arithmetic that a step needs: each prompt once, no padding, no recomputation, and logits only for replies."""
    tokens = 0
    reply_tokens = 0
    attended_pairs = 0
    for episodes in batch:
        prompt = len(episodes[0].prompt)
        tokens += prompt
        attended_pairs += prompt * (prompt + 1) // 2
        for episode in episodes:
            reply_tokens += len(episode.reply)
            reply_inputs = len(episode.reply) - 1  # The last token predicts nothing.
            tokens += reply_inputs
            attended_pairs += reply_inputs * prompt + reply_inputs * (reply_inputs + 1) // 2

    kv_size = shape.kv_heads * shape.hidden // shape.heads
    layer_weights = shape.hidden * (2 * shape.hidden + 2 * kv_size + 3 * shape.intermediate)
    in_layers = shape.layers * (tokens * layer_weights + attended_pairs * 2 * shape.hidden)
    in_head = reply_tokens * shape.hidden * shape.vocabulary
    # Those are multiply-adds of the forward pass: 2 FLOP each, and twice as many again in the backward pass.
    return 6 * (in_layers + in_head)


@functools.cache
def _matmul_rate(small: bool) -> float:
    """FLOP/s of square products in bf16. The data is random, because a GPU multiplies zeros faster."""
    size = 128 if small else 8192
    repeats = 10
    left, right = torch.randn(2, size, size, dtype=torch.bfloat16, device=DEVICE)

    def multiply() -> None:
        for _ in range(repeats):
            torch.mm(left, right)

    multiply()
    seconds = statistics.median(_timed(multiply) for _ in range(5))
    return repeats * 2 * size**3 / seconds


def _timed(function: Callable[[], object]) -> float:
    """Seconds for a call and all the kernels that it starts."""
    _wait_for_device()
    began = time.perf_counter()
    function()
    _wait_for_device()
    return time.perf_counter() - began


def _wait_for_device() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
