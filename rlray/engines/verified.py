"""Keeps an engine from serving weights that have not been proven."""

import asyncio
import time
from collections.abc import Sequence

from rlray.config import SamplingConfig
from rlray.engines.base import Completion, Engine, TokenIds
from rlray.errors import WeightsError
from rlray.weights.buckets import Bucket
from rlray.weights.update import Probe


class VerifiedEngine:
    """An engine whose replies leave it only after every version that sampled them passed its checks.

    vLLM cannot score the probe while it is paused, so requests in flight do run ahead of the proof. Their replies
    are held here, and fail with it.
    """

    def __init__(self, engine: Engine, shapes: dict[str, tuple[int, ...]]) -> None:
        self.engine = engine
        self._shapes = shapes
        self._settled = asyncio.Event()
        self._settled.set()
        self._failure: str | None = None
        self.held_seconds = 0.0
        """For how long updates have held replies back, in all."""

    async def generate(self, prompt: TokenIds, sampling: SamplingConfig, seed: int) -> Completion:
        await self._proven()
        completion = await self.engine.generate(prompt, sampling, seed)
        await self._proven()
        return completion

    async def update(self, buckets: Sequence[Bucket], version: int, probe: Probe | None) -> None:
        """Loads and proves a version. If that fails, nothing more is served, and the generator is replaced."""
        self._settled.clear()
        began = time.monotonic()
        try:
            self._check_tensors(buckets, version)
            await self.engine.load(buckets, version)
            if probe is not None:
                await self._check_probe(probe, version)
        except BaseException as error:
            self._failure = str(error) or f"Loading weight version {version} was interrupted"
            raise
        finally:
            self.held_seconds += time.monotonic() - began
            self._settled.set()

    async def _proven(self) -> None:
        await self._settled.wait()
        if self._failure is not None:
            raise WeightsError(self._failure)

    def _check_tensors(self, buckets: Sequence[Bucket], version: int) -> None:
        shapes = {entry.name: entry.shape for bucket in buckets for entry in bucket.entries}
        problems = {
            "missing": self._shapes.keys() - shapes.keys(),
            "unknown": shapes.keys() - self._shapes.keys(),
            "misshapen": {name for name, shape in shapes.items() if self._shapes.get(name, shape) != shape},
        }
        found = [f"{len(names)} {kind} tensors, such as {min(names)}" for kind, names in problems.items() if names]
        if found:
            raise WeightsError(f"Weight version {version} has {' and '.join(found)}")

    async def _check_probe(self, probe: Probe, version: int) -> None:
        gap = probe.gap(await self.engine.score(probe.token_ids))
        if gap > probe.tolerance:
            raise WeightsError(
                f"Weight version {version} does not score as it does on the learner: the probe's log-probs differ "
                f"by a median of {gap:.3g}, and weights.probe_tolerance is {probe.tolerance:g}"
            )
