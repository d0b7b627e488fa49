"""The Transformers engine: continuous batching for machines without vLLM."""

import asyncio
import contextlib
import logging
import random
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlray.config import BatchingConfig, SamplingConfig
from rlray.data.trajectory import FinishReason
from rlray.engines.base import Completion, TokenIds, validated_prompt
from rlray.engines.decoders import BatchedDecoder, Decoder, PlainDecoder
from rlray.engines.stops import StopDetector
from rlray.errors import TaskError, WeightsError, is_out_of_memory
from rlray.models.device import IdleCores
from rlray.models.forward import adopt_mixing
from rlray.models.head import find_head, token_logprobs
from rlray.models.lora import merge, merge_settings
from rlray.models.small_batches import speed_up_small_batches
from rlray.models.spec import ModelSpec, layers, named_weights
from rlray.weights.buckets import Bucket
from rlray.weights.checksums import checksum, mismatches

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Prompt tokens admitted to one pass. This bounds its memory, and the wait of the requests that are decoding.
PREFILL_TOKENS = 8192


class _SampledToken(NamedTuple):
    token_id: int
    logprob: float
    version: int


class _Request:
    """One call of `generate`. Its arrays are allocated for the longest reply, and filled token by token."""

    def __init__(
        self, prompt: np.ndarray, sampling: SamplingConfig, seed: int, context: int, stops: StopDetector
    ) -> None:
        self.sampling = sampling
        self._stops = stops
        self.result: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        """Done once the reply is complete, the request has failed, or its caller has given up."""
        self._seed = seed
        self._prompt_length = len(prompt)
        self._reply_length = 0
        self._max_reply_length = min(sampling.max_tokens, context - len(prompt))
        self._token_ids = np.concatenate([prompt, np.zeros(self._max_reply_length, np.int32)])
        self._logprobs = np.zeros(self._max_reply_length, np.float32)
        self._versions = np.zeros(self._max_reply_length, np.int32)

    @property
    def token_ids(self) -> np.ndarray:
        """The prompt and the reply so far."""
        return self._token_ids[: self._prompt_length + self._reply_length]

    def next_uniform(self) -> float:
        """Returns the random number for the next token. It depends only on the seed and the token's index."""
        return random.Random(f"{self._seed}/{self._reply_length}").random()

    def append(self, token: _SampledToken) -> None:
        """Adds a token to the reply, and sets `result` if that ends it."""
        self._token_ids[self._prompt_length + self._reply_length] = token.token_id
        self._logprobs[self._reply_length] = token.logprob
        self._versions[self._reply_length] = token.version
        self._reply_length += 1
        stop = self._stops.add(token.token_id)
        if stop is not None:
            self._finish("stop", stop.string)
        elif self._reply_length == self._max_reply_length:
            self._finish("length")

    def _finish(self, reason: FinishReason, stop_string: str | None = None) -> None:
        # Copies, so that a short reply does not keep the full-length arrays alive.
        token_ids = self.token_ids[self._prompt_length :].copy()
        logprobs = self._logprobs[: self._reply_length].copy()
        versions = self._versions[: self._reply_length].copy()
        self.result.set_result(Completion(token_ids, logprobs, versions, reason, stop_string))


class TransformersEngine:
    """An `Engine` that runs a Transformers model in this process.

    The event loop schedules requests. One thread owns the model, so a forward pass, a score and a load never overlap.
    """

    def __init__(self, spec: ModelSpec, batching: BatchingConfig, cores: IdleCores | None = None) -> None:
        self._spec = spec
        self._batching = batching
        self._model = spec.load(spec.dtype).requires_grad_(False)
        self._lora_base = named_weights(spec.base(spec.dtype)) if spec.lora.rank else None
        """With LoRA, the original weights in host memory. Each adapter is merged into these."""
        self._adapter_checksums: dict[str, int] = {}
        self._merged_checksums: dict[str, int] = {}
        """With LoRA, the checksums of the latest adapter, and of the weights that merging it gave."""
        self._decoder = self._choose_decoder()
        speed_up_small_batches(self._model)
        if cores:
            cores.follow(layers(self._model))
        self._stop_ids = spec.stop_ids
        self._version = 0
        self._max_batch_size = batching.max_size
        """Lowered when a batch runs out of memory, until the next weights."""
        self._model_thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._waiting: deque[_Request] = deque()
        self._request_arrived = asyncio.Event()
        self._scheduler: asyncio.Task[None] | None = None

    async def generate(self, prompt: TokenIds, sampling: SamplingConfig, seed: int) -> Completion:
        stops = StopDetector(self._spec.tokenizer, self._stop_ids, sampling)
        request = _Request(validated_prompt(prompt, self._spec), sampling, seed, self._spec.context, stops)
        self._waiting.append(request)
        self._request_arrived.set()
        if self._is_idle():
            self._scheduler = asyncio.create_task(self._schedule())
        return await request.result

    async def score(self, token_ids: TokenIds) -> list[float]:
        return await self._in_model_thread(self._score, validated_prompt(token_ids, self._spec))

    async def stage(self, buckets: Sequence[Bucket]) -> Sequence[Bucket]:
        return buckets

    async def load_own_files(self) -> None:
        """The engine read them as it started."""

    async def load(self, buckets: Sequence[Bucket], version: int, keep_cache: bool = False) -> None:
        """Copies the new weights into the model between two forward passes."""
        await self._in_model_thread(self._load, _tensors_of(buckets), version, keep_cache)

    @torch.no_grad()
    def _load(self, received: dict[str, Tensor], version: int, keep_cache: bool) -> None:
        weights = named_weights(self._model)
        if self._lora_base is None:
            unloaded = weights.keys() - received.keys()
            if unloaded:
                raise WeightsError(f"Weight version {version} lacks {len(unloaded)} tensors, such as {min(unloaded)}")
            for name, tensor in received.items():
                weights[name].copy_(tensor)
        else:
            self._adapter_checksums = {name: checksum(tensor) for name, tensor in received.items()}
            scale, transposed = merge_settings(self._model, self._spec.lora)
            for name, tensor in merge(self._lora_base.items(), received, scale, transposed, self._model.device):
                merged = tensor.to(weights[name])
                self._merged_checksums[name] = checksum(merged)
                weights[name].copy_(merged)

        if keep_cache:
            self._decoder.stop_sharing()
        else:
            self._decoder.clear()
        self._version = version
        self._max_batch_size = self._batching.max_size

    async def differing_tensors(self, buckets: Sequence[Bucket], checksums: Mapping[str, int]) -> list[str]:
        return await self._in_model_thread(self._differing_tensors, _tensors_of(buckets), checksums)

    def _differing_tensors(self, received: dict[str, Tensor], checksums: Mapping[str, int]) -> list[str]:
        weights = named_weights(self._model)
        found = {name: checksum(weight) for name, weight in weights.items()}
        if self._lora_base is not None:
            return mismatches(checksums, self._adapter_checksums) + mismatches(self._merged_checksums, found)

        expected = dict(checksums)
        for name, tensor in received.items():
            if tensor.dtype != weights[name].dtype:  # Some models keep a few tensors in fp32.
                expected[name] = checksum(tensor.to(weights[name].dtype))
        return mismatches(expected, found)

    async def ping(self) -> None:
        if not self._is_idle():
            await self._in_model_thread(lambda: None)

    async def aclose(self) -> None:
        if self._scheduler is not None:
            self._scheduler.cancel()
        self._model_thread.shutdown(cancel_futures=True)

    def _is_idle(self) -> bool:
        """Returns whether no scheduler runs. If it died, raises its error, so that requests do not wait in silence."""
        if self._scheduler is not None and self._scheduler.done():
            self._scheduler.result()
            self._scheduler = None
        return self._scheduler is None

    async def _in_model_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._model_thread, function, *args)

    async def _schedule(self) -> None:
        """Runs forward passes until no request is left. Each pass adds one token to every request in the batch."""
        await self._wait_for_min_batch()
        batch = self._next_batch([])
        while batch:
            outcomes = await self._in_model_thread(self._step, batch)
            for request, outcome in zip(batch, outcomes, strict=True):
                if request.result.done():  # Its caller gave up during the pass.
                    continue
                if isinstance(outcome, TaskError):
                    request.result.set_exception(outcome)
                else:
                    request.append(outcome)
            batch = self._next_batch(batch)

    async def _wait_for_min_batch(self) -> None:
        """Waits until `min_size` requests have arrived, but for at most `max_wait` seconds."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._batching.max_wait):
                while len(self._waiting) < self._batching.min_size:
                    self._request_arrived.clear()
                    await self._request_arrived.wait()

    def _next_batch(self, previous_batch: list[_Request]) -> list[_Request]:
        """Returns the unfinished requests of the previous batch, then as many waiting ones as fit, oldest first."""
        batch = [request for request in previous_batch if not request.result.done()]
        while len(batch) > self._max_batch_size:
            self._waiting.appendleft(batch.pop())
        prefill_budget = PREFILL_TOKENS
        while self._waiting and len(batch) < self._max_batch_size and prefill_budget > 0:
            request = self._waiting.popleft()
            if not request.result.done():
                batch.append(request)
                prefill_budget -= len(request.token_ids)
        return batch

    @torch.inference_mode()
    def _step(self, batch: list[_Request]) -> list[_SampledToken | TaskError]:
        """Samples one token for each request. If the pass fails, retries each request alone to find the cause."""
        try:
            logits = self._decoder.next_logits({request: request.token_ids for request in batch})
            outcomes: list[_SampledToken | TaskError] = []
            for index, request in enumerate(batch):
                token_id, logprob = sample(logits[index], request.sampling, request.next_uniform())
                outcomes.append(_SampledToken(token_id, logprob, self._version))
            return outcomes
        except Exception as error:  # noqa: BLE001 - Whatever a model raises, only the request that caused it may fail.
            cause = repr(error)

        # Outside the handler, whose traceback holds the tensors of the failed pass.
        self._decoder.clear()
        if len(batch) == 1:
            # If a trivial input fails too, the engine is broken: `ping` raises that error, and no task is blamed.
            self._score(np.zeros(2, np.int32))
            if is_out_of_memory(cause):
                return [TaskError("The engine ran out of memory on a request. Lower generators.max_context.")]
            return [TaskError(f"The engine failed on a request: {cause}")]
        if is_out_of_memory(cause):
            self._max_batch_size = len(batch) // 2
            logger.warning("The engine ran out of memory, and halves its batch. Lower generators.batching.max_size.")
        return [self._step([request])[0] for request in batch]

    @torch.inference_mode()
    def _score(self, token_ids: np.ndarray) -> list[float]:
        logprobs = token_logprobs(self._decoder.all_logits(token_ids[:-1]), 1.0)  # [tokens - 1, vocabulary]
        targets = torch.tensor(token_ids[1:, None], dtype=torch.long, device=logprobs.device)
        return logprobs.gather(1, targets)[:, 0].tolist()

    @torch.no_grad()
    def _choose_decoder(self) -> Decoder:
        """Returns the batched decoder if it gives this model's own log-probs, and otherwise the plain one."""
        head = find_head(self._model, self._spec.fp32_head)
        plain = PlainDecoder(self._model, head)
        batched = BatchedDecoder(self._model, head)
        is_exact = adopt_mixing(
            self._model, self._spec, head, lambda: _self_check_logprobs(plain), lambda: _self_check_logprobs(batched)
        )
        return batched if is_exact else plain


def _tensors_of(buckets: Sequence[Bucket]) -> dict[str, Tensor]:
    return {name: tensor for bucket in buckets for name, tensor in bucket.tensors()}


def _self_check_logprobs(decoder: Decoder) -> Tensor:
    """Runs two passes that cover a shared prefix, a decoding step, and the reuse of a sequence that has ended."""
    first = decoder.next_logits({"a": np.array([5, 6, 7]), "b": np.array([5, 6, 8, 9]), "twin": np.array([5, 6, 7])})
    second = decoder.next_logits({"b": np.array([5, 6, 8, 9, 4]), "c": np.array([5, 6, 7, 3, 2, 1, 8])})
    decoder.clear()
    return token_logprobs(torch.cat([first, second]), 1.0)


def sample(logits: Tensor, sampling: SamplingConfig, uniform: float) -> tuple[int, float]:
    """Samples a token from `logits`, and returns it with its log-prob.

    `uniform` is a random number in [0, 1). Each request brings its own, so the rest of the batch cannot affect it.
    """
    greedy = sampling.temperature == 0
    logprobs = token_logprobs(logits, 1.0 if greedy else sampling.temperature)
    if logprobs[0].isnan():  # One NaN among the logits spreads to all log-probs.
        raise FloatingPointError("the model's logits are not finite")
    if greedy:
        token_id = int(logprobs.argmax())
        return token_id, logprobs[token_id].item()

    if 0 < sampling.top_k < len(logprobs):
        lowest_kept = logprobs.topk(sampling.top_k).values[-1]
        logprobs = _truncate(logprobs, lowest_kept)
    if sampling.top_p < 1:
        ranked = logprobs.sort(descending=True).values
        ranks_below_top_p = int((ranked.exp().cumsum(0) < sampling.top_p).sum())
        lowest_kept = ranked[min(ranks_below_top_p, len(ranked) - 1)]
        logprobs = _truncate(logprobs, lowest_kept)

    cumulative = logprobs.exp().cumsum(0, dtype=torch.float64)
    token_id = int(torch.searchsorted(cumulative, uniform * cumulative[-1], right=True))
    return token_id, logprobs[token_id].item()


def _truncate(logprobs: Tensor, lowest_kept: Tensor) -> Tensor:
    """Removes the tokens that are less likely than `lowest_kept`, and renormalises the rest."""
    return logprobs.masked_fill(logprobs < lowest_kept, -torch.inf).log_softmax(0)
