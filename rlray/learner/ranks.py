"""The learner's ranks. Rank 0 decides; the others do as it says, in step with it."""

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

import torch
import torch.distributed as dist

from rlray.weights.process_group import interface
from rlray.weights.rendezvous import Address, Rendezvous, join

T = TypeVar("T")
P = ParamSpec("P")


class Ranks:
    """By default a team of one, which needs no process group. Small values travel over gloo, also beside GPUs."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self._group = rank, size, group

    @classmethod
    def join(cls, rank: int, size: int, host: str, meeting: Rendezvous | Address, timeout: float) -> Self:
        """Rank 0 brings the meeting, and the others its address. Sets up torch's default group."""
        os.environ.update(interface(host))
        store = meeting.open(timeout) if isinstance(meeting, Rendezvous) else join(meeting, timeout)
        limit = timedelta(seconds=timeout)
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        return cls(rank, size, dist.new_group(backend="gloo", timeout=limit))

    def share(self, value: Any = None) -> Any:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def deal(self, hands: list[T] | None) -> T:
        """This rank's entry of rank 0's list."""
        box: list[Any] = [hands and hands[0]]
        if self.size > 1:
            dist.scatter_object_list(box, hands, 0, self._group)
        return box[0]  # type: ignore[no-any-return, unused-ignore]

    def collect(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values


class _Member(Protocol):
    team: Ranks


M = TypeVar("M", bound=_Member)


def on_every_rank(method: Callable[Concatenate[M, P], T]) -> Callable[Concatenate[M, P], T]:
    """A call on rank 0 is made on the other ranks too, by `follow`. Such methods must not call each other."""

    @functools.wraps(method)
    def call(self: M, /, *args: P.args, **options: P.kwargs) -> T:
        if self.team.rank == 0:
            self.team.share((method.__name__, args, options))
        return method(self, *args, **options)

    return call
