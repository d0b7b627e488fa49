"""The Transformers engine: continuous batching for machines without vLLM."""

import asyncio
import contextlib
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from rlray.config import BatchingConfig, SamplingConfig
from rlray.engines.base import Completion, check_prompt
from rlray.engines.kv_cache import BatchedDecoder, Decoder, PlainDecoder
from rlray.engines.sampling import sample
from rlray.errors import TaskError
from rlray.models.attention import adopt_custom_attention, causal_attention
from rlray.models.cores import IdleCores
from rlray.models.head import set_head_precision, token_logprobs
from rlray.models.lora import merge, merge_settings
from rlray.models.spec import ModelSpec, layers, named_weights
from rlray.weights.buckets import Bucket

T = TypeVar("T")

# Prompt tokens admitted to one pass, which bounds its memory and the wait of the requests that are decoding.
PREFILL_TOKENS = 8192


@dataclass(eq=False)
class _Request:
    tokens: list[int]
    """The prompt and what has been sampled."""
    sampling: SamplingConfig
    seed: int
    result: asyncio.Future[Completion]
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    @property
    def uniform(self) -> float:
        return random.Random(f"{self.seed}/{len(self.logprobs)}").random()


class TransformersEngine:
    """The event loop schedules; one thread owns the model, so a pass, a score and a load never overlap."""

    def __init__(self, spec: ModelSpec, batching: BatchingConfig, cores: IdleCores | None = None) -> None:
        self._spec, self._batching = spec, batching
        self._model = spec.load(spec.dtype).requires_grad_(False)
        self._base = named_weights(spec.base(spec.dtype)) if spec.lora.rank else None
        set_head_precision(self._model, spec)
        self._decoder = self._choose_decoder()
        if cores:
            cores.follow(layers(self._model))
        self._stop_ids, self._version = spec.stop_ids, 0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._waiting: deque[_Request] = deque()
        self._arrived = asyncio.Event()
        self._scheduler: asyncio.Task[None] | None = None

    async def generate(self, prompt: list[int], sampling: SamplingConfig, seed: int) -> Completion:
        check_prompt(prompt, self._spec)
        request = _Request(list(prompt), sampling, seed, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        self._arrived.set()
        if self._is_idle():
            self._scheduler = asyncio.create_task(self._schedule())
        return await request.result

    async def score(self, token_ids: list[int]) -> list[float]:
        check_prompt(token_ids, self._spec)
        return await self._in_thread(self._score, token_ids)

    async def load(self, buckets: Sequence[Bucket], version: int) -> None:
        await self._in_thread(self._load, buckets, version)

    async def ping(self) -> None:
        if not self._is_idle():
            await self._in_thread(lambda: None)

    async def aclose(self) -> None:
        if self._scheduler is not None:
            self._scheduler.cancel()
        self._thread.shutdown(cancel_futures=True)

    def _is_idle(self) -> bool:
        """Raises what killed the scheduler, if something did, so that its requests do not wait in silence."""
        if self._scheduler is not None and self._scheduler.done():
            self._scheduler.result()
            self._scheduler = None
        return self._scheduler is None

    async def _in_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    async def _schedule(self) -> None:
        """Runs passes until no request is left."""
        await self._gather()
        running: list[_Request] = []
        while running := self._admit([request for request in running if not request.result.done()]):
            for request, outcome in zip(running, await self._in_thread(self._step, running), strict=True):
                if request.result.done():  # Its caller gave up.
                    continue
                if isinstance(outcome, TaskError):
                    request.result.set_exception(outcome)
                else:
                    self._record(request, *outcome)

    async def _gather(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._batching.max_wait):
                while len(self._waiting) < self._batching.min_size:
                    self._arrived.clear()
                    await self._arrived.wait()

    def _admit(self, running: list[_Request]) -> list[_Request]:
        """First come, first served."""
        budget = PREFILL_TOKENS
        while self._waiting and len(running) < self._batching.max_size and budget > 0:
            request = self._waiting.popleft()
            if not request.result.done():
                running.append(request)
                budget -= len(request.tokens)
        return running

    def _record(self, request: _Request, token: int, logprob: float, version: int) -> None:
        request.tokens.append(token)
        request.logprobs.append(logprob)
        request.versions.append(version)
        stopped, count = token in self._stop_ids, len(request.logprobs)
        if stopped or count == request.sampling.max_tokens or len(request.tokens) == self._spec.context:
            request.result.set_result(
                Completion(request.tokens[-count:], request.logprobs, request.versions, "stop" if stopped else "length")
            )

    @torch.inference_mode()
    def _step(self, requests: list[_Request]) -> list[tuple[int, float, int] | TaskError]:
        try:
            logits = self._decoder.next_logits({request: request.tokens for request in requests})
            return [(*sample(logits[i], r.sampling, r.uniform), self._version) for i, r in enumerate(requests)]
        except Exception as error:  # noqa: BLE001 - Whatever a model raises, only the request that caused it may fail.
            self._decoder.clear()
            if len(requests) == 1:
                self._score([0, 0])  # If this fails too, the engine is broken: `ping` raises it, and no task is blamed.
                return [TaskError(f"The engine failed on a request: {error!r}")]
        return [self._step([request])[0] for request in requests]

    @torch.inference_mode()
    def _score(self, token_ids: list[int]) -> list[float]:
        ids = torch.tensor(token_ids, device=self._model.device)
        options = {"attend": causal_attention} if isinstance(self._decoder, BatchedDecoder) else {}
        logits = self._model(input_ids=ids[None, :-1], use_cache=False, **options).logits[0]
        return token_logprobs(logits, 1.0).gather(1, ids[1:, None])[:, 0].tolist()

    @torch.no_grad()
    def _load(self, buckets: Sequence[Bucket], version: int) -> None:
        weights = named_weights(self._model)
        tensors: Iterable[tuple[str, torch.Tensor]] = (pair for bucket in buckets for pair in bucket.tensors())
        if self._base is not None:
            settings = merge_settings(self._model, self._spec.lora)
            tensors = merge(self._base.items(), dict(tensors), *settings, self._model.device)
        for name, tensor in tensors:
            weights[name].copy_(tensor)
        self._decoder.clear()
        self._version = version

    @torch.no_grad()
    def _choose_decoder(self) -> Decoder:
        def two_passes(decoder: Decoder) -> torch.Tensor:
            passes = [{"a": [5, 6, 7], "b": [5, 6, 8, 9]}, {"b": [5, 6, 8, 9, 4], "c": [5, 6, 7, 3]}]
            logprobs = token_logprobs(torch.cat([decoder.next_logits(dict(p.items())) for p in passes]), 1.0)
            decoder.clear()
            return logprobs

        plain, batched = PlainDecoder(self._model), BatchedDecoder(self._model)
        exact = adopt_custom_attention(self._model, self._spec, lambda: two_passes(batched), two_passes(plain))
        return batched if exact else plain
