"""Watches vLLM reload its weights, so that a worker can later prove that it computes with what was loaded.

vLLM reloads one layer at a time. It allocates temporary tensors, fills them with this worker's shard of each incoming
tensor, converts them to its kernels' format, and copies them into the live parameters. `ReloadRecord` notes what the
temporary tensors held. So it needs to know nothing of how a model's tensors are named, fused or split across workers.

A layer without a kernel format, such as a norm, is loaded in place. The code of some models writes to such parameters
directly, as gpt-oss's does to its sinks, and vLLM's own reload would drop that.

Three things are left to the probe: vLLM's own quantizing and its scales, tensors that it derives after loading, such as
latent attention's absorbed matrices, and a tensor that it ignores because its code has no such parameter.
"""

import contextlib
from collections.abc import Callable, Container, Iterator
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

from rlray.patching import replaced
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
        """Records the reload that runs within it. vLLM has no hooks for this, so some of its functions are wrapped."""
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
        wrappers = {
            "restore_layer_on_meta": _unless_in_place(layerwise.restore_layer_on_meta),
            "initialize_online_processing": _unless_in_place(layerwise.initialize_online_processing),
            "materialize_layer": materialize_and_record,
            "_copy_and_restore_kernel_tensors": record_and_copy,
        }
        with replaced(layerwise, **wrappers), self._recording_in_place_tensors():
            yield

    @contextlib.contextmanager
    def _recording_in_place_tensors(self) -> Iterator[None]:
        """Fills these tensors with NaN first, so that whatever the reload leaves out shows afterwards."""
        tensors = in_place_tensors(self._model)
        # A buffer may be a constant of vLLM's own, which no checkpoint has.
        constants = {tensor: tensor.clone() for tensor in tensors if not isinstance(tensor, nn.Parameter)}
        for tensor in tensors:
            if tensor.is_floating_point():
                tensor.data.fill_(torch.nan)
        yield
        for tensor in tensors:
            if not tensor.isnan().any():
                self._checksums[tensor] = checksum(tensor.data)
            elif tensor in constants:
                tensor.copy_(constants[tensor])
            else:
                tensor.data.nan_to_num_()  # Paused requests go on until the error has ended the generator.

    def _before_filling(self, layer: nn.Module, info: Any) -> None:
        temporary = get_layer_tensors(layer)
        if is_partly_loaded(layer, info):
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
        for name in loaded_names(info) & live.keys() & temporary.keys():
            self._checksums[live[name]] = checksum(temporary[name].data.to(live[name].dtype))
        if self._unpacked_weight is not None:
            previous = self._samples.get(live["weight"])
            self._samples[live["weight"]] = _ColumnSample.of(self._unpacked_weight, previous)
            self._unpacked_weight = None

    def unloaded(self, quantized: bool) -> list[str]:
        """Returns the parameters that the reload left out, or filled only in part. vLLM would go on without them."""
        return unloaded_parameters(self._model, self._checksums, self._partly_loaded, quantized)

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


def loads_in_place(layer: nn.Module) -> bool:
    """Whether vLLM computes with a layer's own tensors in the form in which they were loaded."""
    return not hasattr(layer, "quant_method") and not is_deferred_attention_layer(layer)


def _unless_in_place(function: Callable[..., None]) -> Callable[..., None]:
    def wrapper(layer: nn.Module, *arguments: Any) -> None:
        if not loads_in_place(layer):
            function(layer, *arguments)

    return wrapper


def in_place_tensors(model: nn.Module) -> set[Tensor]:
    """Returns the live tensors that a reload writes to directly. vLLM itself does so with a router's bias."""
    tensors = set()
    for layer in model.modules():
        for name, tensor in get_layer_tensors(layer).items():
            is_saved = name not in layer._non_persistent_buffers_set
            if is_saved and (loads_in_place(layer) or name in SKIP_LOAD_TENSORS):
                tensors.add(tensor)
    return tensors


def is_partly_loaded(layer: nn.Module, info: Any) -> bool:
    """Whether only some of the tensors have arrived that make up one of a layer's parameters."""
    tensors = get_layer_tensors(layer)
    elements = sum(get_tensor_load_numel(tensors[name]) for name in loaded_names(info))
    return isinstance(layer, FUSED_LAYERS) and info.load_numel < elements


def unloaded_parameters(
    model: nn.Module, loaded: Container[Tensor], partly_loaded: Container[nn.Module], quantized: bool
) -> list[str]:
    """Returns the names of the parameters that are not in `loaded`, or whose layer is in `partly_loaded`."""
    names = []
    for layer_name, layer in model.named_modules():
        parameters = dict(layer.named_parameters(recurse=False))
        missing = {name for name, parameter in parameters.items() if parameter not in loaded}
        # vLLM itself computes the scales of a quantized layer and of a quantized KV cache.
        has_scales = quantized and not loads_in_place(layer) and len(missing) < len(parameters)
        if layer in partly_loaded:
            missing = set(parameters)
        elif has_scales or is_deferred_attention_layer(layer):
            continue
        names += [f"{layer_name}.{name}" for name in sorted(missing)]
    return names


def loaded_names(info: Any) -> set[str]:
    """The names of a layer's tensors for which something has arrived. `info` is vLLM's `LayerReloadingInfo`."""
    return {name for name, _ in info.loaded_weights}


def _has_packed_matrix(layer: nn.Module) -> bool:
    return "cpu_linear" in vars(layer)
