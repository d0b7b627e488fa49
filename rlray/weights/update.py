"""A weight version as it is announced to generators."""

import math
import statistics
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from rlray.weights.buckets import Bucket, Weights


class PolicyVersion(NamedTuple):
    """Names a set of weights. Version numbers repeat after a rollback, so each restore is a new incarnation."""

    restart_id: int
    number: int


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
class WeightUpdate:
    version: PolicyVersion
    refs: Any
    """What a Sender made of the weights. None stands for the model's own files, which an engine starts with."""
    probe: Probe | None = None


@dataclass(frozen=True)
class WeightRefs:
    """A version in an object store. The buffer passes it on, so it lives apart from all that needs torch."""

    node: str
    whole: list[Any]
    """A handle for each bucket."""
    base: PolicyVersion | None
    changes: list[Any]
    """For a receiver that holds `base`: the handle of each bucket's delta, or of the bucket where that is smaller."""


class Sent(NamedTuple):
    refs: Any
    transport: Literal["full", "delta", "broadcast"]
    size: int
    """The bytes that reach a generator which has the version before."""


class Sender(Protocol):
    """The learner's end of a weight transport."""

    def send(self, stamp: PolicyVersion, weights: "Weights", lasting: bool) -> Sent:
        """A `lasting` parcel serves any generator, whenever it comes, for as long as somebody holds the parcel."""

    def missed_someone(self) -> bool:
        """Whether a generator cannot get the last version, which should then be sent again as a lasting one."""


class Receiver(Protocol):
    """A generator's end of a weight transport."""

    def receive(self, snapshot: WeightUpdate) -> AbstractAsyncContextManager[Sequence["Bucket"]]:
        """All of a version, bit for bit, for the length of the block. Raises DisconnectedError if it is gone."""
