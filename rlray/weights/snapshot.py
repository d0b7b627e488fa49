"""A weight version as it is announced to generators."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from rlray.weights.buckets import Bucket


class Stamp(NamedTuple):
    """Names a set of weights. Version numbers repeat after a rollback, so each restore is a new incarnation."""

    incarnation: int
    version: int


@dataclass(frozen=True)
class Probe:
    """A short sequence with the learner's log-prob of each token after the first, at temperature 1."""

    token_ids: list[int]
    logprobs: list[float]
    tolerance: float

    def gap(self, logprobs: Sequence[float]) -> float:
        """The median difference. Wrong weights move nearly every token; rounding alone can move a single one far."""
        gaps = [abs(a - b) for a, b in zip(self.logprobs, logprobs, strict=True)]
        return statistics.median(gaps) if all(map(math.isfinite, gaps)) else math.inf


@dataclass(frozen=True)
class Snapshot:
    stamp: Stamp
    handles: list[Any] | None
    """The transport's handle of each bucket. None stands for the model's own files, which an engine starts with."""
    probe: Probe | None = None


class Transport(Protocol):
    def put(self, bucket: "Bucket") -> Any:
        """Offers a bucket for as long as its handle is held. Never waits for a receiver."""

    async def get(self, handle: Any) -> "Bucket":
        """Fetches a bucket, or raises DisconnectedError if its sender is gone."""
