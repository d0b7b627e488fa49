"""Builds vLLM's own model on the meta device, and gives its loaders an update's tensors, which have no values."""

import copy
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from rlray.engines.vllm_model import OTHER_ENGINE
from rlray.engines.vllm_reload import (
    in_place_tensors,
    is_partly_loaded,
    loaded_names,
    loads_in_place,
    unloaded_parameters,
)
from rlray.errors import UserError
from rlray.models.checkpoint_names import StoredPart
from rlray.patching import replaced

# What vLLM's code raises for a config, a name or a shape that it does not expect.
_REFUSALS = (ValueError, LookupError, AttributeError, TypeError, AssertionError)


def rehearse_update(vllm_config: Any, parts: Sequence[StoredPart], arguments: dict[str, Any]) -> list[str]:
    """Raises a UserError unless `parts` fill every parameter. Returns the names of those that vLLM ignores.

    `vllm_config` is for a single worker, and `arguments` say how many the run has.
    """
    model_config = vllm_config.model_config
    tensors = {part.name: torch.empty(part.shape, dtype=model_config.dtype, device="meta") for part in parts}
    if model_config.word_embeddings_untied_by_checkpoint and "lm_head.weight" not in tensors:
        # The files have a copy of the tied head. A real start ties it again once it has compared the two.
        model_config.hf_config.tie_word_embeddings = True
    try:
        _verify_parallelism(vllm_config, arguments)
        with set_current_vllm_config(vllm_config):
            model = _empty_model(vllm_config)
            accesses = _load(model, tensors)
    except _REFUSALS as error:
        cause = " ".join(str(error).split())
        raise UserError(f"vLLM refuses this model ({type(error).__name__}: {cause:.300}). {OTHER_ENGINE}") from None

    loaded = {tensor for tensor in in_place_tensors(model) if tensor.untyped_storage() in accesses.written}
    partly_loaded = set()
    for layer in model.modules():
        info = layerwise.get_layerwise_info(layer)
        loaded.update(getattr(layer, name) for name in loaded_names(info))
        if is_partly_loaded(layer, info):
            partly_loaded.add(layer)
    unloaded = unloaded_parameters(model, loaded, partly_loaded, quantized=model_config.quantization is not None)
    if unloaded:
        raise UserError(
            f"A weight update would leave out {len(unloaded)} of vLLM's parameters for this model, such as "
            f"{unloaded[0]}. {OTHER_ENGINE}"
        )
    return [name for name, tensor in tensors.items() if tensor.untyped_storage() not in accesses.used]


def _verify_parallelism(vllm_config: Any, arguments: dict[str, Any]) -> None:
    parallelism = copy.copy(vllm_config.parallel_config)
    parallelism.tensor_parallel_size = arguments["tensor_parallel_size"]
    parallelism.pipeline_parallel_size = arguments.get("pipeline_parallel_size", 1)
    vllm_config.model_config.verify_with_parallel_config(parallelism)


def _empty_model(vllm_config: Any) -> nn.Module:
    model_config = vllm_config.model_config
    if not torch.distributed.is_initialized():
        with tempfile.TemporaryDirectory() as folder:
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
    with set_default_torch_dtype(model_config.dtype), torch.device("meta"):
        model: nn.Module = initialize_model(vllm_config)
    return model


class _Accesses(TorchDispatchMode):
    """Notes the storages that are computed with, and those that are copied into."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[torch.UntypedStorage] = set()
        self.written: set[torch.UntypedStorage] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not function.is_view:
            self.used.update(leaf.untyped_storage() for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
        if function is torch.ops.aten.copy_.default:
            self.written.add(args[0].untyped_storage())
            if not args[0].is_meta:  # Some small layers are built on the device that they name.
                return args[0]
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def _load(model: Any, tensors: dict[str, Tensor]) -> _Accesses:
    """Runs a reload as far as the point at which a layer's tensors would be allocated."""
    for layer in model.modules():
        if not loads_in_place(layer):
            layerwise.initialize_online_processing(layer)
    with replaced(layerwise, _layerwise_process=lambda layer, info: None), _Accesses() as accesses:
        model.load_weights(iter(tensors.items()))
    return accesses
