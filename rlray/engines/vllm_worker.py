"""The part of a weight update that runs inside vLLM's worker processes. `VllmEngine.load` calls it."""

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.platforms import current_platform

from rlray.models.lora import merge
from rlray.weights.buckets import Bucket, Entry

SharedBuckets = list[tuple[str | list[bytes], list[Any]]]
"""A (location, entries) pair for each bucket of weights.

The location is the path of a file to map, or a CUDA IPC handle for each worker. The entries say which tensor lies
where in those bytes. vLLM's RPC delivers each `Entry` as a plain list.
"""


class WorkerExtension:
    """vLLM mixes this class into its worker, so `self` is that worker."""

    def load_shared_weights(self: Any, weights: SharedBuckets) -> None:
        """Replaces the model's weights."""
        _replace_weights(self, _read_tensors(weights, self.rank))

    def load_shared_adapter(
        self: Any, adapter: SharedBuckets, base: SharedBuckets, scale: float, transposed: list[str]
    ) -> None:
        """Replaces the model's weights with a LoRA adapter merged into its base."""
        adapter_tensors = dict(_read_tensors(adapter, self.rank))
        base_tensors = _read_tensors(base, self.rank)
        _replace_weights(self, merge(base_tensors, adapter_tensors, scale, transposed, self.device))


def _read_tensors(buckets: SharedBuckets, rank: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields (name, tensor) pairs. The tensors are views of the engine's memory, not copies."""
    for location, entries in buckets:
        if isinstance(location, str):
            data = np.memmap(location, np.uint8, "r")
        else:
            rebuild_cuda_tensor, arguments = pickle.loads(location[rank])
            data = rebuild_cuda_tensor(*arguments)
        bucket = Bucket([Entry(*entry) for entry in entries], data)
        yield from bucket.tensors()


def _replace_weights(worker: Any, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
    worker.reload_weights(weights_iterator=tensors)
    if current_platform.is_cpu():
        _repack_cpu_weights(worker.get_model(), worker.model_config.hf_config.tie_word_embeddings)
    else:
        # The engine may free the buckets as soon as this call returns, so the copies have to be complete.
        torch.cuda.synchronize()


def _repack_cpu_weights(model: torch.nn.Module, tied_embeddings: bool) -> None:
    """vLLM's CPU build multiplies by weights in a packed layout. This packs the two kinds that its reload omits."""
    for module in model.modules():
        if tied_embeddings and isinstance(module, ParallelLMHead):  # Its packed copy still has the old values.
            module.quant_method.process_weights_after_loading(module)
        elif isinstance(module, RoutedExperts):  # They have the new values, but unpacked.
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)
