"""Counts the bytes of one rank of the real learner, at any size, on fake tensors and a fake process group.

Everything that a step does to memory is the learner's own: FSDP2, autocast, checkpointing, trees, the head and AdamW.
What needs values is left out: loading, the self-check, and the gradient's norm. It takes the GPU's kernels.
"""

import contextlib
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.plan.cases import Case
from benchmarks.workload import advantages_of, random_group
from rlray.learner import attention, head
from rlray.learner.learner import Learner
from rlray.learner.model import PolicyModel
from rlray.learner.ranks import Ranks
from rlray.models.forward import use_mixing
from rlray.models.head import Head
from rlray.models.spec import ModelSpec


class ByteCounter(TorchDispatchMode):
    """Makes every new floating-point tensor a fake one, and counts the bytes of all that are alive.

    Indices stay real, since the learner reads them to lay out its trees.
    """

    def __init__(self) -> None:
        super().__init__()
        self.alive = 0
        self.peak = 0
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        if DTensor in types:  # It comes back as operations on its shard.
            return NotImplemented
        options = options or {}
        inputs = [leaf for leaf in tree_leaves((args, options)) if isinstance(leaf, Tensor)]
        if any(isinstance(tensor, FakeTensor) and tensor.fake_mode is not self._fake_mode for tensor in inputs):
            return operator(*args, **options)  # DTensor works out shapes on fake tensors of its own.
        has_fake_input = any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if has_fake_input and operator is torch.ops.aten._local_scalar_dense.default:
            return 1
        if not has_fake_input and not self._makes_floats(operator, inputs, options):
            return operator(*args, **options)
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*args, **options)
        with self._fake_mode:
            result = operator(*args, **options)
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.device.type == "cpu":
                self.count(tensor.untyped_storage())
        return result

    @staticmethod
    def _makes_floats(operator: Any, inputs: list[Tensor], options: dict[str, Any]) -> bool:
        if not inputs:
            is_factory = operator.namespace == "aten" and operator is not torch.ops.aten.arange.start
            return is_factory and (options.get("dtype") or torch.float32).is_floating_point and _on_cpu(options)
        return inputs[0].is_meta and _on_cpu(options)

    def count(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.alive += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.alive)

    def _forget(self, key: int) -> None:
        self.alive -= self._sizes.pop(key)


def _on_cpu(options: dict[str, Any]) -> bool:
    return options.get("device") == torch.device("cpu")


class OneOfManyRanks(Ranks):
    """Rank 0 of ranks that all have the same work."""

    def all_gather(self, value: Any) -> list[Any]:
        return [value] * self.size


def measure(case: Case, folder: Path) -> int:
    config = case.config(str(folder))
    spec = ModelSpec(folder, dtype=getattr(torch, case.dtype), lora=config.lora)
    if case.ranks > 1:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=case.ranks)
    counter = ByteCounter()
    with _without_values(counter), counter:
        learner = Learner(config, spec, ranks=OneOfManyRanks(0, case.ranks))
        small = [random_group(0, spec.vocab_size, size=1, prompt=2, reply=2)] * case.ranks
        learner.step(small, [[1.0]] * case.ranks, 1)  # Now the optimizer has its state.
        learner.accumulate(small, [[1.0]] * case.ranks, 2)  # And now there is the gradient of an earlier pass.
        counter.peak = 0
        groups = [case.group(number, spec.vocab_size) for number in range(case.ranks)]
        metrics = learner.step(groups, advantages_of(groups), 2)
    assert case.tokens < metrics["busiest_rank_tokens"] < case.tokens + 8
    return counter.peak


@contextlib.contextmanager
def _without_values(counter: ByteCounter) -> Iterator[None]:
    resize = torch.UntypedStorage.resize_

    def counted_resize(storage: torch.UntypedStorage, size: int) -> None:
        resize(storage, size)  # FSDP2 frees and refills its gathered weights this way.
        counter.count(storage)

    def adopt_trees(policy: PolicyModel, samples: Any) -> bool:
        use_mixing(policy.module)
        return True

    with (
        mock.patch.object(torch.UntypedStorage, "resize_", counted_resize),
        mock.patch.object(nn.Module, "_apply", _replace_tensors),
        mock.patch.object(ModelSpec, "load", lambda spec, dtype, trained: spec.skeleton(dtype).to_empty(device="cpu")),
        mock.patch("rlray.learner.sharding._read_shards"),
        mock.patch("rlray.learner.model.find_head", lambda model, fp32: Head(model.get_output_embeddings(), fp32)),
        mock.patch.object(PolicyModel, "_adopt_trees", adopt_trees),
        # The rest takes the branches that a GPU takes.
        mock.patch("rlray.learner.model._use_sparse_lookup_gradient"),
        mock.patch.object(attention, "_flash_applies", lambda query, rules: True),
        mock.patch.object(attention, "_flash_is_right", lambda *arguments: True),
        mock.patch.object(head, "SLICE_LOGITS", head.GPU_SLICE_LOGITS),
        mock.patch.object(head, "fp32_product", _fp32_product),
        mock.patch("rlray.models.head.fp32_product", _fp32_product),
    ):
        yield


def _fp32_product(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(len(left), right.shape[1], dtype=torch.float32)


def _replace_tensors(root: nn.Module, change: Any, recurse: bool = True) -> nn.Module:
    """Stands in for the method behind `to` and `to_empty`, which cannot swap fake tensors. Tied weights stay tied."""
    replaced: dict[Tensor, Tensor] = {}
    for module in root.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                with torch.no_grad():
                    replaced.setdefault(parameter, nn.Parameter(change(parameter), parameter.requires_grad))
                setattr(module, name, replaced[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, change(buffer))
    return root
