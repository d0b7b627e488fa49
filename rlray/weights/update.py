"""A weight update as it is announced to generators, and the two ends of a weight transport.

The buffer passes updates on, so this module does not import torch.
"""

import math
import statistics
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from rlray.weights.buckets import Bucket, StagedWeights


class PolicyVersion(NamedTuple):
    """Identifies a set of weights. Version numbers repeat after a rollback, so each restore has a new restart id."""

    restart_id: int
    number: int


@dataclass(frozen=True)
class Probe:
    """A short sequence with the learner's log-prob of each token after the first, at temperature 1.

    A generator scores the same sequence to verify the weights that it has loaded.
    """

    token_ids: list[int]
    logprobs: list[float]
    tolerance: float

    def gap(self, logprobs: Sequence[float]) -> float:
        """Returns the median difference from the learner's log-probs, or infinity if any is not finite.

        Wrong weights move nearly every token, whereas rounding alone can move a single one far.
        """
        gaps = [abs(expected - found) for expected, found in zip(self.logprobs, logprobs, strict=True)]
        return statistics.median(gaps) if all(map(math.isfinite, gaps)) else math.inf


@dataclass(frozen=True)
class WeightUpdate:
    """Tells generators about a new version of the policy, and where to get its weights."""

    version: PolicyVersion
    refs: Any
    """What the Sender returned for its Receiver. None stands for the model's own files."""
    probe: Probe | None = None
    checksums: dict[str, int] | None = None
    """The learner's checksum of each tensor, by its name."""
    is_sampled: bool = True
    """False for a version that nothing will sample from. It has no weights, and only lets the next tasks be leased."""


@dataclass(frozen=True)
class WeightRefs:
    """The handles of one version's weights in an object store."""

    node: str
    """The node that the learner put them on."""
    buckets: list[Any]
    """A handle for each bucket."""
    base: PolicyVersion | None
    """The version that `deltas` apply to."""
    deltas: list[Any]
    """For each bucket, the handle of its delta, or of the bucket itself if a delta would save too little."""


class Sent(NamedTuple):
    """The result of `Sender.send`."""

    refs: Any
    transport: Literal["full", "delta", "broadcast"]
    size: int
    """The bytes that reach a generator which has the previous version."""


class Sender(Protocol):
    """The learner's end of a weight transport. One thread at a time may call it, while another trains."""

    def send(self, version: PolicyVersion, weights: "StagedWeights", lasting: bool) -> Sent:
        """Makes a version's weights available to the generators.

        With `lasting`, the refs also serve generators that join later, for as long as somebody holds them.
        """

    def missed_someone(self) -> bool:
        """Whether some generator cannot get the last version, which should then be sent again with `lasting`."""


class Receiver(Protocol):
    """A generator's end of a weight transport."""

    def receive(self, update: WeightUpdate) -> AbstractAsyncContextManager[Sequence["Bucket"]]:
        """Yields all buckets of a version, bit for bit. Raises DisconnectedError if the version is gone."""
