"""The protocol that both engines implement."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlray.config import SamplingConfig
from rlray.data.trajectory import FinishReason
from rlray.errors import TaskError
from rlray.models.spec import ModelSpec
from rlray.weights.buckets import Bucket

TokenIds = NDArray[np.int32] | Sequence[int]
"""Token ids as an engine accepts them: an int32 array, or a list that it converts to one."""


class Completion:
    """One sampled reply, as three arrays of equal length. Position i of each describes token i."""

    def __init__(
        self,
        token_ids: ArrayLike,
        logprobs: ArrayLike,
        versions: ArrayLike,
        finish_reason: FinishReason,
        stop_string: str | None = None,
    ) -> None:
        self.token_ids = np.asarray(token_ids, np.int32)
        """The sampled tokens, including the stop id if one was sampled."""
        self.logprobs = np.asarray(logprobs, np.float32)
        """Each token's log-prob after temperature, top-k and top-p. Greedy sampling reports it at temperature 1."""
        self.versions = np.asarray(versions, np.int32)
        """The weight version that sampled each token."""
        self.finish_reason = finish_reason
        self.stop_string = stop_string
        """The string of `sampling.stop` that the last token completed. None if anything else ended the reply."""

    def __repr__(self) -> str:
        return f"Completion({self.token_ids}, {self.logprobs}, {self.versions}, {self.finish_reason!r})"


class Engine(Protocol):
    """An inference engine. It serves requests once it has loaded the model's own files or a weight version."""

    async def generate(self, prompt: TokenIds, sampling: SamplingConfig, seed: int) -> Completion:
        """Samples a reply until a stop id, a stop string, `max_tokens` or the end of the context.

        A TaskError means that this request failed and the engine still works.
        """

    async def score(self, token_ids: TokenIds) -> list[float]:
        """Returns the log-prob of each token after the first, at temperature 1. Used to verify a weight update."""

    async def stage(self, buckets: Sequence[Bucket]) -> Sequence[Bucket]:
        """Returns the buckets in memory from which `load` can read them directly. Requests go on meanwhile."""

    async def load_own_files(self) -> None:
        """Makes the model's own files version 0, for a run without a learner. An engine may have read them already."""

    async def load(self, buckets: Sequence[Bucket], version: int, keep_cache: bool = False) -> None:
        """Replaces all weights with those in `buckets`. Raises WeightsError if they leave a parameter unloaded.

        Requests in flight continue under the new version. Their KV cache is computed again, unless `keep_cache` is set.
        Later requests never use the cache of older weights. With LoRA, the buckets hold an adapter. It is merged into
        a copy of the base model that never changes, so rounding errors do not add up over updates.
        """

    async def differing_tensors(self, buckets: Sequence[Bucket], checksums: Mapping[str, int]) -> list[str]:
        """Returns the tensors that the engine computes with and that are not those of `buckets`, bit for bit.

        `checksums` are those of the buckets' tensors.
        """

    async def ping(self) -> None:
        """Returns once the engine has shown that it is neither dead nor stuck."""

    async def aclose(self) -> None:
        """Stops the engine."""


def validated_prompt(prompt: TokenIds, spec: ModelSpec) -> NDArray[np.int32]:
    """Returns the prompt as an int32 array. Raises TaskError if the model cannot reply to it."""
    token_ids = np.asarray(prompt)
    if not 0 < len(token_ids) < spec.context:
        raise TaskError(f"A prompt has {len(token_ids)} tokens, but the context takes 1 to {spec.context - 1}")
    if token_ids.min() < 0 or token_ids.max() >= spec.vocab_size:
        raise TaskError(f"A prompt has token ids outside the model's vocabulary of {spec.vocab_size}")
    return token_ids.astype(np.int32, copy=False)
