"""Watches vLLM reload its weights, so that a worker can later prove that it computes with what was loaded.

vLLM reloads one layer at a time. It allocates temporary tensors, fills them with this worker's shard of each incoming
tensor, converts them to its kernels' format, and copies them into the live parameters. `ReloadRecord` notes what the
temporary tensors held. So it needs to know nothing of how a model's tensors are named, fused or split across workers.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS
from vllm.model_executor.model_loader.reload.utils import get_layer_tensors, get_tensor_load_numel
from vllm.platforms import current_platform

from rlray.weights.checksums import checksum

# Several incoming tensors fill one parameter of these layers, so it can be loaded in part.
FUSED_LAYERS = (QKVParallelLinear, MergedColumnParallelLinear, RoutedExperts)
# How many columns of a packed matrix are read back. A matrix is packed all at once, so one changed column would do.
SAMPLED_COLUMNS = 8


class _ColumnSample(NamedTuple):
    """Some columns of a matrix that the CPU build packs. A packed matrix can be read only by multiplying with it."""

    fingerprints: Tensor
    """A number for every column, by which the next version finds the columns that it has changed."""
    indices: Tensor
    values: Tensor  # [len(indices), rows]

    @classmethod
    def of(cls, matrix: Tensor, previous: "_ColumnSample | None") -> "_ColumnSample":
        """Samples columns that differ from the previous version's, or any if none is known to."""
        fingerprints = _column_fingerprints(matrix)
        candidates = torch.arange(matrix.shape[1])
        if previous is not None and not torch.equal(fingerprints, previous.fingerprints):
            candidates = candidates[fingerprints != previous.fingerprints]
        stride = max(len(candidates) // SAMPLED_COLUMNS, 1)
        indices = candidates[::stride][:SAMPLED_COLUMNS]
        return cls(fingerprints, indices, matrix[:, indices].T)

    def is_in_kernel_of(self, layer: Any) -> bool:
        one_hot = nn.functional.one_hot(self.indices, len(self.fingerprints)).to(self.values.dtype)
        found = layer.cpu_linear(one_hot, layer.weight, None)
        # These products are exact, except that a kernel may flush subnormal numbers to zero.
        return torch.allclose(found, self.values, rtol=0, atol=torch.finfo(found.dtype).tiny)


def _column_fingerprints(matrix: Tensor) -> Tensor:
    """Sums each column's bits. Every row has its own odd factor, so that opposite changes do not cancel."""
    bits = matrix.view(torch.int16 if matrix.itemsize == 2 else torch.int32)
    factors = torch.randint(2**30, (len(bits), 1), generator=torch.Generator().manual_seed(0), dtype=torch.int32) | 1
    fingerprints = torch.zeros(bits.shape[1], dtype=torch.int32)
    for rows, row_factors in zip(bits.split(256), factors.split(256), strict=True):  # Few enough to stay in the cache.
        fingerprints += (rows * row_factors).sum(0, dtype=torch.int32)
    return fingerprints


class ReloadRecord:
    """What the latest reload put into each of a model's tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._checksums: dict[Tensor, int] = {}
        """By the live tensor, which tied layers share."""
        self._samples: dict[Tensor, _ColumnSample] = {}
        self._partly_loaded: set[nn.Module] = set()
        self._unpacked_weight: Tensor | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Records the reload that runs within it. vLLM has no hooks for this, so two of its functions are wrapped."""
        materialize = layerwise.materialize_layer
        copy_to_live_tensors = layerwise._copy_and_restore_kernel_tensors

        def materialize_and_record(layer: nn.Module, info: Any) -> None:
            materialize(layer, info)
            self._before_filling(layer, info)

        def record_and_copy(layer: nn.Module, info: Any) -> None:
            self._before_copying(layer, info)
            copy_to_live_tensors(layer, info)

        self._checksums.clear()
        self._partly_loaded.clear()
        layerwise.materialize_layer = materialize_and_record
        layerwise._copy_and_restore_kernel_tensors = record_and_copy
        try:
            yield
        finally:
            layerwise.materialize_layer = materialize
            layerwise._copy_and_restore_kernel_tensors = copy_to_live_tensors

    def _before_filling(self, layer: nn.Module, info: Any) -> None:
        temporary = get_layer_tensors(layer)
        elements = sum(get_tensor_load_numel(temporary[name]) for name in _loaded_names(info))
        if isinstance(layer, FUSED_LAYERS) and info.load_numel < elements:
            self._partly_loaded.add(layer)
        if _has_packed_matrix(layer):  # Packing takes the weight off the layer.
            self._unpacked_weight = temporary["weight"].data

    def _before_copying(self, layer: Any, info: Any) -> None:
        if current_platform.is_cpu() and isinstance(layer, RoutedExperts):
            # The CPU build packs experts as it starts, but not when it reloads them.
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)

        parameters, buffers = info.kernel_tensors
        live = parameters | buffers
        temporary = get_layer_tensors(layer)
        for name in _loaded_names(info) & live.keys() & temporary.keys():
            self._checksums[live[name]] = checksum(temporary[name].data.to(live[name].dtype))
        if self._unpacked_weight is not None:
            previous = self._samples.get(live["weight"])
            self._samples[live["weight"]] = _ColumnSample.of(self._unpacked_weight, previous)
            self._unpacked_weight = None

    def unloaded(self, quantized: bool) -> list[str]:
        """Returns the parameters that the reload left out, or filled only in part. vLLM would go on without them."""
        names = []
        for layer_name, layer in self._model.named_modules():
            parameters = dict(layer.named_parameters(recurse=False))
            missing = {name for name, parameter in parameters.items() if parameter not in self._checksums}
            missing -= SKIP_LOAD_TENSORS  # vLLM writes to these directly.
            # vLLM itself computes the scales of a quantized layer and of a quantized KV cache.
            only_scales = (quantized and len(missing) < len(parameters)) or is_deferred_attention_layer(layer)
            if layer in self._partly_loaded:
                missing = set(parameters)
            elif only_scales:
                continue
            names += [f"{layer_name}.{name}" for name in sorted(missing)]
        return names

    def differing(self) -> list[str]:
        """Returns the tensors that the model computes with, and that do not hold what the reload put into them."""
        names = []
        live = set()
        for layer_name, layer in self._model.named_modules():
            for name, tensor in get_layer_tensors(layer).items():
                if tensor in self._checksums and tensor not in live:
                    live.add(tensor)
                    if checksum(tensor.data) != self._checksums[tensor]:
                        names.append(f"{layer_name}.{name}")
                sample = self._samples.get(tensor)
                if sample is not None and _has_packed_matrix(layer) and not sample.is_in_kernel_of(layer):
                    names.append(f"the packed copy of {layer_name}.{name}")
        if len(live) < len(self._checksums):
            names.append("a tensor that was replaced after it was loaded")
        return names


def _loaded_names(info: Any) -> set[str]:
    """The names of a layer's tensors for which something has arrived. `info` is vLLM's `LayerReloadingInfo`."""
    return {name for name, _ in info.loaded_weights}


def _has_packed_matrix(layer: nn.Module) -> bool:
    return "cpu_linear" in vars(layer)
