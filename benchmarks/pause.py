"""What a weight update costs a generator, through `ProvenEngine.update` with the learner's probe.

    python -m benchmarks.pause [--model NAME] [--engines transformers vllm]

32 requests are in flight: 4 prompts of 100 tokens, each with 8 replies that are 32 tokens in. Medians, in seconds.
The parts are timed on an idle engine, so that none of them includes a wait for a pass:

    stopped    no pass can run: the weights are applied. vLLM stages them before that, while it decodes
    staging    the rest of the load
    probe      scoring the probe
    recompute  filling the dropped KV cache again for those requests, less the decoding pass that this replaces

and the whole is timed with the requests in flight:

    together   how much later they end with an update than without one
    held       how long `update` takes, during which finished replies and new requests wait
"""

import asyncio
import contextlib
import dataclasses
import gc
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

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
from rlray.weights.update import Probe

# Passes before the update begins.
LEAD = 2


class Endless(ModelSpec):
    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset()


def trained_version(config: Config, spec: ModelSpec) -> tuple[list[Bucket], Probe]:
    learner, groups = Learner(config, spec), [random_group(0, spec.vocab_size, 2, 8, 8)]
    learner.step(groups, advantages_of(groups), 1)
    return list(learner.weights().buckets()), make_probe(learner, 1, config.weights)


def watch(owner: Any, method: str) -> list[float]:
    """A list that holds when the method's latest call began and ended."""
    span, call = [0.0, 0.0], getattr(owner, method)

    async def watched(*args: Any, **options: Any) -> Any:
        span[0] = time.perf_counter()
        result = await call(*args, **options)
        span[1] = time.perf_counter()
        return result

    setattr(owner, method, watched)
    return span


async def seconds_of(work: Awaitable[Any]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


@dataclasses.dataclass
class Trial:
    engine: Engine
    spec: ModelSpec
    buckets: list[Bucket]
    probe: Probe
    contexts: list[list[int]]
    tokens: int

    def __post_init__(self) -> None:
        self._proven, self._version = VerifiedEngine(self.engine, self.spec.shapes()), 0
        self._load, self._score = watch(self.engine, "load"), watch(self.engine, "score")
        self._pause = self._resume = self._load
        if isinstance(self.engine, VllmEngine):
            self._pause = watch(self.engine._llm, "pause_generation")
            self._resume = watch(self.engine._llm, "resume_generation")

    async def run(self) -> dict[str, float]:
        await self._update()
        stopped = self._resume[1] - self._pause[0]
        staging, probe = self._load[1] - self._load[0] - stopped, self._score[1] - self._score[0]
        refill = await seconds_of(self._generate(1))
        plain, _ = await self._in_flight(lambda: asyncio.sleep(0))
        updated, held = await self._in_flight(self._update)
        decoding_pass = plain / self.tokens
        return {
            "stopped": stopped,
            "staging": staging,
            "probe": probe,
            "recompute": refill - decoding_pass,
            "together": updated - plain,
            "held": held,
            "decoding_pass": decoding_pass,
        }

    async def _update(self) -> None:
        self._version += 1
        await self._proven.update(self.buckets, self._version, self.probe)

    def _generate(self, tokens: int) -> asyncio.Future[list[Completion]]:
        sampling = SamplingConfig(max_tokens=tokens)
        return asyncio.gather(*(self._proven.generate(ids, sampling, seed) for seed, ids in enumerate(self.contexts)))

    async def _in_flight(self, event: Callable[[], Awaitable[None]]) -> tuple[float, float]:
        """The seconds from the event's start to the requests' end, and to its own."""
        requests, before = self._generate(LEAD + self.tokens), self._version
        await asyncio.sleep(0)
        # Engines do not stream, so a short request behind the others tells that they are decoding.
        await self._proven.generate(self.contexts[0], SamplingConfig(max_tokens=LEAD), 0)
        began = time.perf_counter()
        own = await seconds_of(event())
        completions = await requests
        whole = time.perf_counter() - began
        if any(set(each.versions) != {before, self._version} for each in completions):
            raise SystemExit("Not every request was in flight during the update. Raise --tokens.")
        return whole, own


async def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--engines", nargs="+", choices=["transformers", "vllm"], default=["transformers", "vllm"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=256 if torch.cuda.is_available() else 8, help="left to decode")
    args = parser.parse_args()
    config = config_of(args.model)
    spec = Endless.from_config(config)
    buckets, probe = trained_version(config, spec)
    groups = [random_group(index, spec.vocab_size, reply=32) for index in range(4)]
    contexts = [play.segments[0].token_ids for group in groups for play in group.trajectories]
    rows = []
    for name in args.engines:
        gc.collect()  # vLLM wants the memory that the learner or the other engine had.
        torch.cuda.empty_cache()
        if name == "vllm":
            engine = await asyncio.to_thread(VllmEngine, spec, config.generators)
        else:
            engine = TransformersEngine(spec, config.generators.batching)
        async with contextlib.aclosing(engine):
            trial = Trial(engine, spec, buckets, probe, contexts, args.tokens)
            runs = [await trial.run() for _ in range(args.repeats)]
        rows.append({"engine": name} | {key: round(statistics.median(run[key] for run in runs), 3) for key in runs[0]})
        del engine, trial
    used = {"device": spec.device, "dtype": str(spec.dtype), "threads": torch.get_num_threads()}
    publish("pause", rows, vars(args) | used)


if __name__ == "__main__":
    asyncio.run(main())
