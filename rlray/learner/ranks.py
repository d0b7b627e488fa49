"""The learner's ranks, and the small Python values that they exchange."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from rlray.weights.rendezvous import Address, Rendezvous, interface_variables, join

T = TypeVar("T")


class Ranks:
    """This process's rank among the learner's. Every rank must make the same calls in the same order.

    The default is a single rank, which needs no process group. Values travel over gloo, also beside GPUs.
    """

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None, background: "Ranks | None" = None) -> None:
        self.rank = rank
        self.size = size
        self._group = group
        self.background = background or self
        """The same ranks for a second thread, whose calls may come in any order with those of the first."""

    @classmethod
    def join(cls, rank: int, size: int, host: str, rendezvous: Rendezvous | Address, timeout: float) -> Self:
        """Sets up torch's default process group. Rank 0 passes the rendezvous, and the other ranks its address."""
        os.environ.update(interface_variables(host))
        store = rendezvous.open(timeout) if isinstance(rendezvous, Rendezvous) else join(rendezvous, timeout)
        limit = timedelta(seconds=timeout)
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        background = cls(rank, size, dist.new_group(backend="gloo", timeout=limit))
        return cls(rank, size, dist.new_group(backend="gloo", timeout=limit), background)

    def broadcast(self, value: Any = None) -> Any:
        """Returns rank 0's value on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self._group)
        return value if self.rank == 0 else values[0]

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def from_rank_zero(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function on rank 0 alone, and returns its result on every rank."""
        return self.broadcast(function(*arguments) if self.rank == 0 else None)
