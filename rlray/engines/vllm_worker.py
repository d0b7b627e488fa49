"""The part of a weight update that runs inside vLLM's worker processes. `VllmEngine` calls it."""

import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.platforms import current_platform

from rlray.engines.vllm_delta_net import use_delta_net_fallback
from rlray.engines.vllm_reload import ReloadRecord
from rlray.models.checkpoint_names import as_stored
from rlray.models.lora import merge
from rlray.weights.buckets import Bucket, Entry
from rlray.weights.checksums import checksum
from rlray.weights.shared_memory import FileRange

SharedBuckets = list[tuple[list[Any], list[Any]]]
"""A (location, entries) pair for each bucket of weights.

The location is a `FileRange` to map, or a CUDA IPC handle for each worker. The entries say which tensor lies where in
those bytes. vLLM's RPC delivers each named tuple as a plain list.
"""
NamedTensors = Iterator[tuple[str, torch.Tensor]]

if current_platform.is_cpu():  # A worker runs nothing else of rlray's before it builds its model.
    use_delta_net_fallback()


class WorkerExtension:
    """vLLM mixes this class into its worker, so `self` is that worker."""

    reload_record: ReloadRecord | None = None
    read_checksums: dict[str, int] | None = None
    """The checksums of this worker's share of the tensors that the latest load read."""

    def set_stored_parts(self, parts: dict[str, list[Any]]) -> None:
        """Takes `ServedModel.parts`, by which every load turns the learner's tensors into those that vLLM knows."""
        self.stored_parts = parts

    def load_shared_weights(self: Any, weights: SharedBuckets) -> list[str]:
        """Replaces the model's weights. Returns the parameters that were not loaded."""
        return _load(self, weights, lambda tensors: tensors)

    def load_shared_adapter(
        self: Any, adapter: SharedBuckets, base: SharedBuckets, scale: float, transposed: list[str]
    ) -> list[str]:
        """The same for a LoRA adapter, which is merged into its base."""

        def merged(adapter_tensors: NamedTensors) -> NamedTensors:
            return merge(_read_tensors(base, self.rank), dict(adapter_tensors), scale, transposed, self.device)

        return _load(self, adapter, merged)

    def check_loaded_weights(self: Any) -> tuple[dict[str, int], list[str]]:
        """Returns `read_checksums`, and the model's tensors that do not hold what the latest load made of those."""
        if self.reload_record is None:
            return {}, []
        return self.read_checksums, self.reload_record.differing()


def _load(worker: Any, buckets: SharedBuckets, to_model_weights: Callable[[NamedTensors], NamedTensors]) -> list[str]:
    model = worker.get_model()
    if worker.reload_record is None:
        worker.reload_record = ReloadRecord(model)
    worker_count = worker.parallel_config.world_size
    pending = {}

    def read_and_sum(thread: ThreadPoolExecutor) -> NamedTensors:
        # All workers read the same memory, so they divide the checksums, and compute them while vLLM copies.
        for index, (name, tensor) in enumerate(_read_tensors(buckets, worker.rank)):
            if index % worker_count == worker.rank:
                pending[name] = thread.submit(checksum, tensor)
            yield name, tensor

    with ThreadPoolExecutor(1) as thread, torch.no_grad(), worker.reload_record.recording():
        weights = to_model_weights(read_and_sum(thread))
        worker.reload_weights(weights_iterator=as_stored(weights, worker.stored_parts))
    worker.read_checksums = {name: future.result() for name, future in pending.items()}

    if not current_platform.is_cpu():
        # The engine may free the buckets as soon as this call returns, so the copies have to be complete.
        torch.cuda.synchronize()
    else:
        _repack_tied_head(model)
    unloaded: list[str] = worker.reload_record.unloaded(quantized=worker.model_config.quantization is not None)
    return unloaded


def _read_tensors(buckets: SharedBuckets, rank: int) -> NamedTensors:
    """Yields (name, tensor) pairs. The tensors are views of the engine's memory, not copies."""
    for location, entries in buckets:
        if isinstance(location[0], str):
            data = FileRange(*location).map()
        else:
            rebuild_cuda_tensor, arguments = pickle.loads(location[rank])
            data = rebuild_cuda_tensor(*arguments)
        bucket = Bucket([Entry(*entry) for entry in entries], data)
        yield from bucket.tensors()


def _repack_tied_head(model: torch.nn.Module) -> None:
    """vLLM's CPU build multiplies by a packed copy of each matrix. A reload leaves a tied head's as it was."""
    embeddings = {module.weight for module in model.modules() if _is_embedding(module)}
    for module in model.modules():
        if isinstance(module, ParallelLMHead) and module.weight in embeddings:
            module.quant_method.process_weights_after_loading(module)


def _is_embedding(module: torch.nn.Module) -> bool:
    return isinstance(module, VocabParallelEmbedding) and not isinstance(module, ParallelLMHead)
