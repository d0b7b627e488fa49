"""Estimates of a step's time on H100s. Nothing here is measured. On other GPUs, trust only the ratios."""

import math

from rlray.config import Config
from rlray.models.sizes import ModelSizes
from rlray.planning.generator_memory import cache_bytes, tensor_parallel_size
from rlray.planning.hardware import Hardware
from rlray.planning.learner_memory import FP32, offloaded_bytes
from rlray.planning.workload import Workload

UTILIZATION = 0.35
FLOPS = UTILIZATION * 989e12
# Bytes a second, as sustained: a GPU's memory, collectives within a node and between nodes, and the bus to the host.
MEMORY_BANDWIDTH = 2.3e12
NODE_BANDWIDTH = 300e9
NETWORK_BANDWIDTH = 100e9
HOST_BANDWIDTH = 25e9
# The least time that a layer takes: the host's in a learner's pass, and a GPU's in a decoding step.
TRAINING_LAYER_SECONDS = 3e-3
DECODING_LAYER_SECONDS = 6e-5
# Of two things that run side by side, this share of the shorter is taken to be exposed all the same.
EXPOSED = 0.2


def learner_seconds(config: Config, model: ModelSizes, hardware: Hardware, workload: Workload) -> float:
    settings = config.learner
    episodes = config.train.groups_per_step * config.train.group_size
    tokens = workload.step_tokens(config) / min(settings.workers, episodes)

    # In forward passes. The backward pass takes one for the activations' gradient, and one for the weights'.
    repeats = (settings.activation_checkpointing is True) + (config.loss.kl > 0)
    of_weights = (2 if config.lora.rank else 3) + repeats
    flops = of_weights * 2 * model.active_weights + (3.5 + repeats) * _attention_flops(model, workload.typical)
    computing = tokens * flops / FLOPS

    per_pass = TRAINING_LAYER_SECONDS * sum(layer.count for layer in model.layers)
    if settings.workers > 1:  # Each pass gathers the weights twice, and reduces the gradient.
        moved = 2 * model.compute_bytes * model.weights + FP32 * model.trained_weights
        bandwidth = NODE_BANDWIDTH if settings.workers <= hardware.per_node else NETWORK_BANDWIDTH
        per_pass = max(per_pass, moved / bandwidth)
    passes = math.ceil(tokens / max(settings.micro_batch_tokens, workload.typical))
    updating = config.train.updates_per_step * offloaded_bytes(config, model) / HOST_BANDWIDTH
    return _side_by_side(computing, passes * per_pass) + updating


def generator_seconds(config: Config, model: ModelSizes, workload: Workload, episodes_in_cache: float) -> float:
    """The time in which the generators make one batch, if environments and rewards take none."""
    settings = config.generators
    assert settings.count != "auto"
    gpus = tensor_parallel_size(config)
    episodes = config.train.groups_per_step * config.train.group_size
    busy = min(settings.count, config.train.groups_per_step * (config.train.max_staleness + 1))
    in_flight = episodes * (config.train.max_staleness + 1) / busy
    batch = max(1, min(in_flight, settings.max_episodes, settings.batching.max_size, episodes_in_cache))

    # A decoding step reads each weight that one of its tokens meets, and every request's cache.
    idle_weights = model.weights - model.active_weights
    experts = sum(layer.count * layer.expert_weights for layer in model.layers)
    miss_chance = min(1, idle_weights / experts) if experts else 1  # That one token does not choose a given expert.
    unmet = idle_weights * miss_chance ** (batch - 1)
    mean_length = (workload.typical_prompt + workload.typical) / 2
    read = model.compute_bytes * (model.weights - unmet) / gpus + batch * cache_bytes(config, model, mean_length)
    computing = batch * 2 * model.active_weights / gpus / FLOPS
    # Tensor parallelism adds two reductions to each layer.
    latency = DECODING_LAYER_SECONDS * sum(layer.count for layer in model.layers) * (1.5 if gpus > 1 else 1)
    step = latency + _side_by_side(read / MEMORY_BANDWIDTH, computing)

    sampled = episodes * workload.typical_sampled
    read_tokens = workload.step_tokens(config) - sampled
    prefill = read_tokens * (2 * model.active_weights + _attention_flops(model, workload.typical)) / gpus / FLOPS
    return (sampled * step / batch + prefill) / busy


def step_seconds(config: Config, learner: float, generators: float) -> float:
    """Without staleness, or on one GPU, the two take turns."""
    take_turns = config.train.max_staleness == 0 or (config.learner.gpus or 1) < 1
    return learner + generators if take_turns else max(learner, generators)


def _attention_flops(model: ModelSizes, length: float) -> float:
    """Those of a token's forward pass, on average over a sequence of that length."""
    flops = 0.0
    for attention in model.attention_modules():
        keys = min(length / 2, attention.window or length)
        flops += 4 * attention.heads * attention.head_size * keys
    return flops


def _side_by_side(a: float, b: float) -> float:
    return max(a, b) + EXPOSED * min(a, b)
