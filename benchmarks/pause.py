"""What a weight update costs a generator, through `VerifiedEngine.update` with the learner's probe.

    python -m benchmarks.pause [--model NAME] [--engines transformers vllm]

32 requests are in flight: 4 prompts of 100 tokens, each with 8 replies that are 32 tokens in. Medians, in seconds.
The parts are timed on an idle engine, so that none of them includes a wait for a pass:

    staging    making the buckets readable by the engine, and their checksums. Requests go on meanwhile
    stopped    no pass can run: the weights are applied. In vLLM this includes recording what it loads
    check      the exact check of what the engine holds
    probe      scoring the probe
    recompute  filling a dropped KV cache again for those requests, less the decoding pass that this replaces

The entire update is timed with the requests in flight, once for each setting of `weights.kv_cache`:

    together   how much later they end with an update than without one
    held       for how long finished replies and new requests wait

The buckets are in shared memory, as a transport delivers them.
"""

import asyncio
import contextlib
import gc
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.common import publish
from benchmarks.workload import advantages_of, config_of, parser_of, random_group
from rlray import Config
from rlray.config import SamplingConfig
from rlray.engines.base import Completion, Engine
from rlray.engines.transformers import TransformersEngine
from rlray.engines.verified import VerifiedEngine
from rlray.engines.vllm import VllmEngine
from rlray.learner.learner import Learner
from rlray.learner.publisher import make_probe
from rlray.models.spec import ModelSpec
from rlray.weights.buckets import Bucket
from rlray.weights.shared_memory import shared_copy
from rlray.weights.update import Probe

# Decoding passes before the update begins.
PASSES_BEFORE_UPDATE = 2


class SpecWithoutStop(ModelSpec):
    """A model whose replies always reach their full length."""

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset()


class CallTimer:
    """Wraps an object's async method, and keeps the times at which its latest call began and ended."""

    def __init__(self, owner: Any, method: str) -> None:
        self.began = 0.0
        self.ended = 0.0
        self._original = getattr(owner, method)
        setattr(owner, method, self._timed_call)

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    async def _timed_call(self, *arguments: Any, **options: Any) -> Any:
        self.began = time.perf_counter()
        result = await self._original(*arguments, **options)
        self.ended = time.perf_counter()
        return result


def trained_version(config: Config, spec: ModelSpec) -> tuple[list[Bucket], Probe]:
    """Returns the weights after one step, and their probe."""
    learner = Learner(config, spec)
    groups = [random_group(0, spec.vocab_size, size=2, prompt=8, reply=8)]
    learner.step(groups, advantages_of(groups), 1)
    buckets = [Bucket(bucket.entries, shared_copy(bucket.flat.numpy())) for bucket in learner.weights().buckets()]
    return buckets, make_probe(learner, 1, config.weights)


async def seconds_of(work: Awaitable[Any]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


class Trial:
    """Times weight updates on one engine. Each request starts from one of `contexts`, with `tokens` left to decode."""

    def __init__(
        self,
        engine: Engine,
        spec: ModelSpec,
        buckets: list[Bucket],
        probe: Probe,
        contexts: list[np.ndarray],
        tokens: int,
    ) -> None:
        self._engine = engine
        self._shapes = spec.shapes()
        self._buckets = buckets
        self._probe = probe
        self._contexts = contexts
        self._tokens = tokens
        self._version = 0
        self._load = CallTimer(engine, "load")
        self._check = CallTimer(engine, "differing_tensors")
        self._score = CallTimer(engine, "score")
        if isinstance(engine, VllmEngine):
            self._pause = CallTimer(engine._llm, "pause_generation")
            self._resume = CallTimer(engine._llm, "resume_generation")
        else:  # This engine is stopped for all of the load.
            self._pause = self._load
            self._resume = self._load

    async def run(self) -> dict[str, float]:
        began = time.perf_counter()
        await self._update(keep_cache=False)
        seconds = {
            "staging": self._load.began - began,
            "stopped": self._resume.ended - self._pause.began,
            "check": self._check.seconds,
            "probe": self._score.seconds,
        }
        refill = await seconds_of(self._generate(1))
        without_update, _ = await self._time_in_flight(lambda: asyncio.sleep(0, result=0.0))
        decoding_pass = without_update / self._tokens
        seconds["recompute"] = refill - decoding_pass
        for setting in ("recompute", "keep"):
            with_update, held = await self._time_in_flight(partial(self._update, keep_cache=setting == "keep"))
            seconds[f"together_{setting}"] = with_update - without_update
            seconds[f"held_{setting}"] = held
        seconds["decoding_pass"] = decoding_pass
        return seconds

    async def _update(self, keep_cache: bool) -> float:
        """Returns the seconds for which requests were held."""
        self._version += 1
        verified = VerifiedEngine(self._engine, self._shapes, keep_cache)
        await verified.update(self._buckets, self._version, self._probe)
        return verified.held_seconds

    def _generate(self, tokens: int) -> asyncio.Future[list[Completion]]:
        sampling = SamplingConfig(max_tokens=tokens)
        requests = [self._engine.generate(context, sampling, seed) for seed, context in enumerate(self._contexts)]
        return asyncio.gather(*requests)

    async def _time_in_flight(self, event: Callable[[], Awaitable[float]]) -> tuple[float, float]:
        """Runs `event` amid decoding. Returns the seconds from its start to the requests' end, and its result."""
        old_version = self._version
        requests = self._generate(PASSES_BEFORE_UPDATE + self._tokens)
        await asyncio.sleep(0)
        # Engines do not stream, so the end of a short request behind the others shows that they are decoding.
        await self._engine.generate(self._contexts[0], SamplingConfig(max_tokens=PASSES_BEFORE_UPDATE), 0)
        began = time.perf_counter()
        event_seconds = await event()
        completions = await requests
        total_seconds = time.perf_counter() - began
        for completion in completions:
            if set(completion.versions.tolist()) != {old_version, self._version}:
                raise SystemExit("Not every request was in flight during the update. Raise --tokens.")
        return total_seconds, event_seconds


async def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--engines", nargs="+", choices=["transformers", "vllm"], default=["transformers", "vllm"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=256 if torch.cuda.is_available() else 8, help="left to decode")
    args = parser.parse_args()
    config = config_of(args.model)
    spec = SpecWithoutStop.from_config(config)
    buckets, probe = trained_version(config, spec)
    contexts = []
    for group_id in range(4):
        for trajectory in random_group(group_id, spec.vocab_size, reply=32).trajectories:
            contexts.append(trajectory.segments[0].token_ids)

    rows = []
    for name in args.engines:
        gc.collect()  # vLLM wants the memory that the learner or the other engine had.
        torch.cuda.empty_cache()
        engine: Engine
        if name == "vllm":
            engine = await asyncio.to_thread(VllmEngine, spec, config.generators)
        else:
            engine = TransformersEngine(spec, config.generators.batching)
        async with contextlib.aclosing(engine):
            trial = Trial(engine, spec, buckets, probe, contexts, args.tokens)
            repeats = [await trial.run() for _ in range(args.repeats)]
        row = {"engine": name}
        for part in repeats[0]:
            row[part] = round(statistics.median(seconds[part] for seconds in repeats), 3)
        rows.append(row)
        del engine, trial
    used = {"device": spec.device, "dtype": str(spec.dtype), "threads": torch.get_num_threads()}
    publish("pause", rows, vars(args) | used)


if __name__ == "__main__":
    asyncio.run(main())
