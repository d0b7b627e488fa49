"""The memory of one generator, and what its KV cache holds. It follows vLLM's accounting, and is not measured."""

import math
from dataclasses import dataclass

from rlray.config import Config
from rlray.models.sizes import ModelSizes
from rlray.planning.hardware import GIB
from rlray.planning.learner_memory import FP32

# The engine's modules load torch, so their constants are repeated here. A test keeps them equal.
GPU_MEMORY = 0.9
CUDA_CONTEXT_BYTES = 2**29
PROMPT_LOGPROBS_CHUNK = 1024
GPU_STAGING_SHARE = 0.25
VLLM_MEMORY_ARGUMENTS = {"gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"}
# vLLM's CUDA graphs and its kernels' workspaces.
GRAPH_BYTES = GIB / 2


@dataclass(frozen=True)
class GeneratorMemory:
    """The bytes on each of a generator's GPUs."""

    weights: float
    update: float
    """A weight version that waits there. It is 0 if that waits in host memory."""
    working: float
    cache: float
    """All that is left, which is below 0 if the rest does not fit."""


def generator_memory(config: Config, model: ModelSizes, gpu_bytes: float) -> GeneratorMemory:
    settings = config.generators
    gpus = tensor_parallel_size(config)
    weight_bytes = 1 if settings.vllm.get("quantization") else model.compute_bytes
    weights = weight_bytes * model.weights / gpus
    update = update_bytes(model) / gpus if _stages_on_gpus(config, model, gpu_bytes) else 0

    # vLLM reads prompts in larger chunks on a large card. Without a graph, a layer frees its activations as it goes.
    chunk_tokens = _number(config, "max_num_batched_tokens") or (16384 if gpu_bytes >= 70 * GIB else 8192)
    activations = chunk_tokens * max(layer.sharded.saved for layer in model.layers) / 2 / gpus
    logits = 3 * FP32 * model.vocab_size * settings.batching.max_size
    working = max(activations, logits) + GRAPH_BYTES + CUDA_CONTEXT_BYTES

    utilization = _number(config, "gpu_memory_utilization")
    if utilization:
        available = utilization * gpu_bytes
    else:
        probe = 2 * FP32 * PROMPT_LOGPROBS_CHUNK * model.vocab_size
        contexts = gpus * CUDA_CONTEXT_BYTES if update else 0
        available = GPU_MEMORY * min(settings.gpus or 1, 1) * gpu_bytes - probe - update - contexts
    cache = _number(config, "kv_cache_memory_bytes") or available - weights - working
    return GeneratorMemory(weights, update, working, cache)


def cache_bytes(config: Config, model: ModelSizes, tokens: float) -> float:
    """What one sequence of that length takes in the cache, on each of a generator's GPUs."""
    gpus = tensor_parallel_size(config)
    is_fp8 = str(config.generators.vllm.get("kv_cache_dtype")).startswith("fp8")
    number_bytes = 1 if is_fp8 else model.compute_bytes
    total = sum(layer.count * layer.state_bytes for layer in model.layers) / gpus
    for attention in model.attention_modules():
        kept = tokens if config.generators.engine == "transformers" else min(tokens, attention.window or tokens)
        heads = math.ceil(attention.cached_heads / gpus)  # With more GPUs than heads, each head is on several.
        total += kept * heads * attention.cached_width * number_bytes
    return total


def update_bytes(model: ModelSizes) -> int:
    """The size of a weight version."""
    return model.compute_bytes * model.trained_weights


def tensor_parallel_size(config: Config) -> int:
    return max(int(config.generators.gpus or 1), 1)


def _stages_on_gpus(config: Config, model: ModelSizes, gpu_bytes: float) -> bool:
    shares_a_gpu = (config.learner.gpus or 1) < 1 or (config.generators.gpus or 1) < 1
    is_broadcast = config.weights.transport != "object_store" and not shares_a_gpu
    if not is_broadcast or config.generators.vllm.keys() & VLLM_MEMORY_ARGUMENTS:
        return False
    return update_bytes(model) <= GPU_STAGING_SHARE * gpu_bytes * tensor_parallel_size(config)


def _number(config: Config, vllm_argument: str) -> float | None:
    value = config.generators.vllm.get(vllm_argument)
    return value if isinstance(value, int | float) else None
