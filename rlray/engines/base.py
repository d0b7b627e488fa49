"""The protocol that both engines implement."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rlray.config import SamplingConfig
from rlray.data.trajectory import FinishReason
from rlray.errors import TaskError
from rlray.models.spec import ModelSpec
from rlray.weights.buckets import Bucket


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """Ends with the stop id, if one was sampled."""
    logprobs: list[float]
    """Under the distribution that was sampled: after temperature, top-k and top-p. At temperature 1 if greedy."""
    versions: list[int]
    finish_reason: FinishReason


class Engine(Protocol):
    """Serves version 0, the model's own files, until it loads another."""

    async def generate(self, prompt: list[int], sampling: SamplingConfig, seed: int) -> Completion:
        """Samples until a stop id, `max_tokens` or the end of the context. A TaskError concerns this request alone."""

    async def score(self, token_ids: list[int]) -> list[float]:
        """The log-prob of each token after the first, at temperature 1."""

    async def load(self, buckets: Sequence[Bucket], version: int) -> None:
        """Applies a whole set of weights and drops the KV cache. Requests in flight go on under the new version.

        With LoRA the set is an adapter. It is merged into a copy of the base that never changes, so nothing drifts.
        """

    async def ping(self) -> None:
        """Returns once the engine shows that it is neither dead nor stuck."""

    async def aclose(self) -> None: ...


def check_prompt(prompt: list[int], spec: ModelSpec) -> None:
    if not 0 < len(prompt) < spec.context:
        raise TaskError(f"A prompt has {len(prompt)} tokens, but the context takes 1 to {spec.context - 1}")
    if min(prompt) < 0 or max(prompt) >= spec.vocab_size:
        raise TaskError(f"A prompt has token ids outside the model's vocabulary of {spec.vocab_size}")
