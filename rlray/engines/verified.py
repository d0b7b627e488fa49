"""Keeps an engine from serving weights that have not been verified."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence

from rlray.config import SamplingConfig
from rlray.engines.base import Completion, Engine, TokenIds
from rlray.errors import WeightsError
from rlray.weights.buckets import Bucket
from rlray.weights.checksums import checksums, mismatches
from rlray.weights.update import Probe


class VerifiedEngine:
    """Wraps an engine, and returns a reply only once every weight version that sampled it has been verified.

    vLLM cannot score a sequence while it is paused, so requests in flight continue on new weights before those are
    verified. Their replies are held back here, and fail if the verification does.
    """

    def __init__(self, engine: Engine, shapes: dict[str, tuple[int, ...]], keep_cache: bool = False) -> None:
        """`shapes` has the name and shape of every tensor that a weight update must contain.

        With `keep_cache`, requests in flight keep their KV cache across an update.
        """
        self.engine = engine
        self.held_seconds = 0.0
        """The total time for which updates have held replies back."""
        self._expected_shapes = shapes
        self._keep_cache = keep_cache
        self._no_update_running = asyncio.Event()
        self._no_update_running.set()
        self._failure: str | None = None

    async def generate(self, prompt: TokenIds, sampling: SamplingConfig, seed: int) -> Completion:
        await self._wait_until_verified()
        completion = await self.engine.generate(prompt, sampling, seed)
        await self._wait_until_verified()  # An update may have started meanwhile.
        return completion

    async def update(
        self,
        buckets: Sequence[Bucket],
        version: int,
        probe: Probe | None,
        learner_checksums: Mapping[str, int] | None = None,
    ) -> None:
        """Loads a weight version and verifies it. Requests are held only once it has been checked and staged.

        `buckets` are byte buffers that together hold every tensor of the version. `probe` is a short token sequence
        with the log-probs that the learner gave it under the same weights, and the engine has to reproduce them.
        Checksums catch a change that is below the probe's tolerance, as many updates in bf16 are. The probe catches
        the right bits with a wrong meaning: a tensor in another's place, a wrong merge, or model code that differs.

        If any step fails, every later request fails too, and the generator is replaced.
        """
        try:
            self._check_names_and_shapes(buckets, version)
            staged = await self.engine.stage(buckets)
            received = await asyncio.to_thread(checksums, staged)
            if learner_checksums is not None:
                _refuse_any(mismatches(learner_checksums, received), f"Weight version {version} arrived damaged")

            with self._holding_requests():
                await self.engine.load(staged, version, self._keep_cache)
                differing = await self.engine.differing_tensors(staged, received)
                _refuse_any(differing, f"The engine does not hold weight version {version} after loading it")
                if probe is not None:
                    await self._check_logprobs_match_learner(probe, version)
        except BaseException as error:
            self._failure = str(error) or f"Loading weight version {version} was interrupted"
            raise

    @contextlib.contextmanager
    def _holding_requests(self) -> Iterator[None]:
        self._no_update_running.clear()
        started = time.monotonic()
        try:
            yield
        finally:
            self.held_seconds += time.monotonic() - started
            self._no_update_running.set()

    async def _wait_until_verified(self) -> None:
        """Waits for a running update to end. Raises WeightsError if any update has failed."""
        await self._no_update_running.wait()
        if self._failure is not None:
            raise WeightsError(self._failure)

    def _check_names_and_shapes(self, buckets: Sequence[Bucket], version: int) -> None:
        expected = self._expected_shapes
        received = {}
        for bucket in buckets:
            for entry in bucket.entries:
                received[entry.name] = entry.shape

        names_by_fault = {
            "missing": expected.keys() - received.keys(),
            "unknown": received.keys() - expected.keys(),
            "misshapen": {name for name in received.keys() & expected.keys() if received[name] != expected[name]},
        }
        problems = []
        for fault, names in names_by_fault.items():
            if names:
                problems.append(f"{len(names)} {fault} tensors, such as {min(names)}")
        if problems:
            raise WeightsError(f"Weight version {version} has {' and '.join(problems)}")

    async def _check_logprobs_match_learner(self, probe: Probe, version: int) -> None:
        engine_logprobs = await self.engine.score(probe.token_ids)
        median_gap = probe.gap(engine_logprobs)
        if median_gap > probe.tolerance:
            raise WeightsError(
                f"Weight version {version} does not score as it does on the learner: the probe's log-probs differ "
                f"by a median of {median_gap:.3g}, and weights.probe_tolerance is {probe.tolerance:g}"
            )


def _refuse_any(tensors: list[str], fault: str) -> None:
    if tensors:
        raise WeightsError(f"{fault}: {tensors[0]} differs from the learner's ({len(tensors)} in all)")
