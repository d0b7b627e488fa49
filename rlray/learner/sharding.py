"""Spreads a model over the learner's ranks with FSDP2. Only rank 0 reads weights, and only into host memory."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from rlray.models.spec import ModelSpec, layers


def shard(root: nn.Module, module: PreTrainedModel, spec: ModelSpec, load: Callable[[], PreTrainedModel]) -> None:
    """Turns a skeleton under `root` into shards of what `load` gives. A layer is whole only while it computes."""
    mesh = init_device_mesh(spec.device, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(spec.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for part in (*layers(module), root):
        fully_shard(part, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        assert isinstance(part, FSDPModule)
        # The loss is already divided by the whole step's tokens, so the ranks' gradients add up.
        part.set_gradient_divide_factor(1.0)
        part.set_force_sum_reduction_for_comms(True)
    module.to_empty(device=spec.device)

    sources: dict[str, Tensor] = {}
    if dist.get_rank() == 0:
        loaded = load()
        sources = dict(loaded.named_parameters(remove_duplicate=False)) | dict(loaded.named_buffers())
        module.generation_config = loaded.generation_config
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(scatter(sources.get(name), parameter))
        for name, buffer in module.named_buffers():
            dist.broadcast(buffer.copy_(sources[name]) if sources else buffer, 0)


def scatter(source: Tensor | None, like: Tensor) -> Tensor:
    """Rank 0's tensor, laid out as `like` is."""
    data = (
        torch.empty(like.shape, dtype=like.dtype, device=like.device)
        if source is None
        else source.to(like.device, like.dtype)
    )
    return distribute_tensor(data.detach(), like.device_mesh, like.placements) if isinstance(like, DTensor) else data


def full_tensor(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor. Every rank has to ask for it."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
