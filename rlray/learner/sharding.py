"""Shards a model over the learner's ranks with FSDP2, and fills each rank's shards from the model's files.

FSDP2 cuts every parameter along its first dimension, so a rank's shard is a range of rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from rlray.learner.model_files import ModelFiles
from rlray.models import adapter
from rlray.models.spec import ModelSpec, layers
from rlray.store.location import Location
from rlray.store.run_folder import locate
from rlray.store.transfers import in_parallel
from rlray.watchdog import note_progress


class Target(NamedTuple):
    """Where this rank's part of a stored tensor goes."""

    name: str
    tensor: Tensor
    rows: range | None
    """The rows of the stored tensor that `tensor` takes, or None for all of it."""


def shard(
    root: nn.Module,
    module: PreTrainedModel,
    spec: ModelSpec,
    load: Callable[[], PreTrainedModel],
    saved_model: Location | None = None,
) -> None:
    """Shards `module`, a skeleton under `root`, and loads its weights. A layer is gathered only while it computes.

    Each rank reads its own rows, from `saved_model` or else from the spec's folder. Only for a 4-bit base does
    rank 0 call `load`, which holds all of it in host memory.
    """
    mesh = init_device_mesh(spec.device, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(spec.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for part in (*layers(module), root):
        fully_shard(part, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        assert isinstance(part, FSDPModule)
        # The ranks' gradients add up. The learner divides them once it knows the entire step.
        part.set_gradient_divide_factor(1.0)
        part.set_force_sum_reduction_for_comms(True)
    module.to_empty(device=spec.device)

    if spec.lora.quantize:
        _scatter_from_rank_0(module, load)
    else:
        _read_shards(module, spec, saved_model)


@torch.no_grad()
def _read_shards(module: PreTrainedModel, spec: ModelSpec, saved_model: Location | None) -> None:
    # A second skeleton, without shards or an adapter, has the names and the shapes that the files are matched with.
    skeleton = spec.skeleton(spec.dtype if spec.lora.rank else torch.float32)
    factor_ids = {id(factor) for factor in adapter.factors(module).values()} if spec.lora.rank else set()
    with ModelFiles(saved_model or locate(spec.folder), skeleton, spec.quantization) as files:

        def read(name: str, rows: range | None) -> Tensor:
            weight = files.read(name, rows)
            return weight if saved_model else spec.start.applied(name, weight, rows)

        targets = []
        for name, parameter in module.named_parameters():
            if id(parameter) not in factor_ids:
                targets.append(Target(_without_adapter(name), local(parameter), own_rows(parameter)))
        fill(targets, read)
        _initialize_without_weights(skeleton)
        for name, buffer in module.named_buffers():
            base_name = _without_adapter(name)
            buffer.copy_(files.read(base_name) if base_name in files else skeleton.get_buffer(base_name))

    if spec.lora.rank:
        # Every rank makes the entire new adapter, from the same random numbers as a single rank would.
        initial_factors = adapter.factors(adapter.attach(skeleton, spec))
        for name, factor in adapter.factors(module).items():
            rows = local_rows(factor)
            local(factor).copy_(initial_factors[name][rows.start : rows.stop])


def _without_adapter(name: str) -> str:
    """PEFT moves an adapted layer's own tensors into a submodule."""
    return name.replace(".base_layer", "")


def _initialize_without_weights(skeleton: PreTrainedModel) -> None:
    """Does to a skeleton what `from_pretrained` does to a model once it has read the weights.

    That computes the buffers which no file holds, such as RoPE's frequencies. For some models it also consumes random
    numbers, on which a new adapter then depends.
    """
    for part in skeleton.modules():
        for name, parameter in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            # An expanded scalar takes no memory. Unlike a meta tensor, it makes PEFT create the adapter on the CPU.
            placeholder = nn.Parameter(torch.zeros((), dtype=parameter.dtype).expand(parameter.shape), False)
            placeholder._is_hf_initialized = True  # type: ignore[attr-defined]
            setattr(part, name, placeholder)
        for name, buffer in list(part.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(part, name, torch.zeros_like(buffer, device="cpu"))
    skeleton.initialize_weights()


@torch.no_grad()
def _scatter_from_rank_0(module: PreTrainedModel, load: Callable[[], PreTrainedModel]) -> None:
    is_source = dist.get_rank() == 0
    sources: dict[str, Tensor] = {}
    if is_source:
        loaded = load()
        sources = dict(loaded.named_parameters(remove_duplicate=False)) | dict(loaded.named_buffers())
    for name, parameter in module.named_parameters():
        assert isinstance(parameter, DTensor)
        full = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
        if is_source:
            full.copy_(sources[name])
        parameter.copy_(distribute_tensor(full, parameter.device_mesh, parameter.placements))
    for name, buffer in module.named_buffers():
        if is_source:
            buffer.copy_(sources[name])
        dist.broadcast(buffer, 0)


@torch.no_grad()
def fill(targets: Sequence[Target], read: Callable[[str, range | None], Tensor]) -> None:
    """Copies `read(name, rows)` into each target. Several are read at once, since one shard may be a single request."""
    wanted = [target for target in targets if target.tensor.numel()]
    values = in_parallel(lambda target: read(target.name, target.rows), wanted)
    for target, value in zip(wanted, values, strict=True):
        target.tensor.copy_(value)


def own_rows(tensor: Tensor) -> range | None:
    """As `local_rows`, but None for a tensor that is not sharded."""
    return local_rows(tensor) if isinstance(tensor, DTensor) else None


def local_rows(tensor: Tensor) -> range:
    """Returns the rows of a sharded tensor that this rank holds. The last ranks may have fewer, or none."""
    start = min(dist.get_rank() * _rows_per_rank(tensor), len(tensor))
    return range(start, start + len(local(tensor)))


def _rows_per_rank(tensor: Tensor) -> int:
    return math.ceil(len(tensor) / dist.get_world_size())


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a tensor, or the tensor itself if it is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor on every rank. All ranks have to call this together."""
    detached = tensor.detach()
    return detached.full_tensor() if isinstance(detached, DTensor) else detached


def gather_to(tensor: Tensor, destination: int) -> Tensor | None:
    """Copies a tensor into the host memory of one rank. All ranks call this together, and the others get None.

    A tensor that is not sharded is already on every rank, and is returned on each.
    """
    note_progress()
    if not isinstance(tensor, DTensor):
        return tensor.detach().to("cpu", copy=True)
    own_shard = tensor.detach().to_local()  # type: ignore[attr-defined]
    # A gather needs the same size from every rank.
    padded = own_shard.new_zeros(_rows_per_rank(tensor), *tensor.shape[1:])
    padded[: len(own_shard)] = own_shard
    if dist.get_rank() != destination:
        dist.gather(padded, dst=destination)
        return None
    shards: Tensor = padded.new_empty(dist.get_world_size(), *padded.shape)
    dist.gather(padded, list(shards), dst=destination)
    return shards.flatten(0, 1)[: len(tensor)].cpu()
