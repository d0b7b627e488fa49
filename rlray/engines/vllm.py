"""The vLLM engine. The part of a weight update that runs inside vLLM's worker processes is in `vllm_worker`."""

import asyncio
import dataclasses
import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from rlray.config import GeneratorsConfig, SamplingConfig
from rlray.engines.base import Completion, TokenIds, validated_prompt
from rlray.engines.stops import StopDetector
from rlray.engines.vllm_model import OTHER_ENGINE, ServedModel
from rlray.engines.vllm_settings import engine_arguments, set_environment_defaults, validated_config
from rlray.errors import TaskError, UserError, WeightsError
from rlray.extras import require
from rlray.models.lora import merge_settings
from rlray.models.spec import ModelSpec, named_weights
from rlray.weights.buckets import Bucket, Weights, buffer_names
from rlray.weights.checksums import mismatches
from rlray.weights.shared_memory import locate, shared_copy

# The size of the buckets in which a model that is loaded here is shared with vLLM's workers.
SHARED_BUCKET_BYTES = 2**30


class VllmEngine:
    """An `Engine` that runs vLLM's `AsyncLLM`. The model lives in worker processes that vLLM starts on this node."""

    def __init__(
        self,
        spec: ModelSpec,
        config: GeneratorsConfig,
        gpus: float = 0,
        spare_bytes: int = 0,
        stats: Callable[[], type] | None = None,
    ) -> None:
        """Starts vLLM on `gpus` GPUs, and leaves `spare_bytes` of their memory free.

        `stats` returns a class of vLLM stat logger. It is called only once vLLM may be imported.
        """
        self._spec = spec
        self._stop_ids = spec.stop_ids
        self._request_ids = itertools.count()
        self._load_count = 0
        """Salts the prefix cache. Version numbers cannot, because they repeat after a rollback."""

        set_environment_defaults(spec.device)
        require("vllm")
        from vllm.platforms import current_platform
        from vllm.v1.engine.async_llm import AsyncLLM

        if not gpus and current_platform.is_unspecified():
            raise UserError("This build of vLLM needs a GPU, and there is none. Set generators.engine=transformers.")
        self._served = ServedModel.of(spec)
        self._has_weights = self._served.has_weights
        engine_args, vllm_config = validated_config(engine_arguments(spec, self._served, config, gpus, spare_bytes))
        self._worker_count: int = vllm_config.parallel_config.world_size
        self._slots = asyncio.Semaphore(vllm_config.scheduler_config.max_num_seqs - 1)
        """Requests queue here and not in vLLM. So `score` finds a free slot, and each gets the salt of its start."""

        self._lora_base: list[Bucket] = []
        self._lora_arguments = self._share_lora_base() if spec.lora.rank else None
        """With LoRA, what vLLM's workers need besides an adapter in order to merge it."""
        self._llm = AsyncLLM.from_vllm_config(
            vllm_config, stat_loggers=[stats()] if stats else None, disable_log_stats=engine_args.disable_log_stats
        )

    async def generate(self, prompt: TokenIds, sampling: SamplingConfig, seed: int) -> Completion:
        stops = StopDetector(self._spec.tokenizer, self._stop_ids, sampling)
        async with self._slots:
            result = await self._request(
                prompt,
                # vLLM has no tokenizer here, so stop strings are looked for as the tokens arrive.
                watcher=stops if sampling.stop_strings else None,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k,
                max_tokens=min(sampling.max_tokens, self._spec.context - len(prompt)),
                seed=seed,
                logprobs=0,
                ignore_eos=True,  # Leaves our stop ids as the only ones.
                stop_token_ids=list(stops.ids),
            )
        output = result.outputs[0]
        stop = stops.search(output.token_ids)
        if stop is None and output.finish_reason != "length":
            raise TaskError(f"vLLM ended a request with {output.finish_reason!r}")
        token_ids = output.token_ids
        logprobs = _logprobs_of(token_ids, output.logprobs)
        versions = _token_versions(output.weight_versions)
        if len(versions) != len(token_ids):
            raise RuntimeError(f"vLLM gave versions for {len(versions)} of {len(token_ids)} tokens")
        if stop is None:
            return Completion(token_ids, logprobs, versions, "length")
        # vLLM may have sampled a few more tokens before the abort reached it.
        end = stop.token_count
        return Completion(token_ids[:end], logprobs[:end], versions[:end], "stop", stop.string)

    async def score(self, token_ids: TokenIds) -> list[float]:
        # The lower priority number puts this ahead of waiting requests, because all replies wait for the score.
        result = await self._request(token_ids, priority=-1, max_tokens=1, prompt_logprobs=0)
        return _logprobs_of(token_ids[1:], result.prompt_logprobs)

    async def _request(
        self, prompt: TokenIds, priority: int = 0, watcher: StopDetector | None = None, **options: Any
    ) -> Any:
        """Runs one request with these `SamplingParams` options, and returns vLLM's final `RequestOutput`.

        With a `watcher` the request is streamed, and aborted once that finds a stop.
        """
        from vllm.sampling_params import RequestOutputKind, SamplingParams
        from vllm.v1.engine.exceptions import EngineGenerateError

        if not self._has_weights:
            raise WeightsError("vLLM was started without weights, and has not loaded any")
        token_ids = validated_prompt(prompt, self._spec).tolist()
        vllm_prompt = {"prompt_token_ids": token_ids, "cache_salt": str(self._load_count)}
        output_kind = RequestOutputKind.CUMULATIVE if watcher else RequestOutputKind.FINAL_ONLY
        # Without flat log-probs, each token in flight has two objects for the garbage collector to walk.
        parameters = SamplingParams(detokenize=False, flat_logprobs=True, output_kind=output_kind, **options)
        request_id = str(next(self._request_ids))
        stream = self._llm.generate(vllm_prompt, parameters, request_id, priority=priority)
        try:
            # Cancelling this iteration aborts the request in vLLM.
            async for output in stream:
                if watcher and not output.finished and watcher.search(output.outputs[0].token_ids):
                    await self._llm.abort(request_id)  # The final output follows, with the weight versions.
        except EngineGenerateError as error:
            raise TaskError(f"vLLM failed on a request: {error.__cause__!r}") from error
        return output

    async def stage(self, buckets: Sequence[Bucket]) -> Sequence[Bucket]:
        return await asyncio.to_thread(_in_shared_memory, buckets)

    async def load_own_files(self) -> None:
        """Transformers reads the files that vLLM could not start from. A training run needs only the learner's.

        For a moment this takes host memory for two copies of the model.
        """
        if not self._has_weights:
            on_host = dataclasses.replace(self._spec, device="cpu")
            buckets = await asyncio.to_thread(lambda: _shared_weights(on_host.load(on_host.dtype), on_host.dtype))
            await self._load_in_workers("load_shared_weights", (self._locations(buckets),), version=0)

    async def load(self, buckets: Sequence[Bucket], version: int, keep_cache: bool = False) -> None:
        buckets = await self.stage(buckets)  # This copies nothing if the caller has staged them.
        locations = await asyncio.to_thread(self._locations, buckets)
        if self._lora_arguments is None:
            await self._load_in_workers("load_shared_weights", (locations,), version, keep_cache)
        else:
            await self._load_in_workers("load_shared_adapter", (locations, *self._lora_arguments), version, keep_cache)

    async def _load_in_workers(self, method: str, arguments: Any, version: int, keep_cache: bool = False) -> None:
        """Pauses generation while every worker runs this method of `vllm_worker.WorkerExtension`."""
        if self._load_count == 0:
            await self._llm.collective_rpc("set_stored_parts", args=(self._served.parts,))
        await self._llm.pause_generation(mode="keep", clear_cache=not keep_cache)
        self._load_count += 1
        try:
            answers = await self._llm.collective_rpc(method, args=arguments)
            await self._llm.update_weight_version(str(version))
        finally:
            await self._llm.resume_generation()

        unloaded = sorted(set(itertools.chain.from_iterable(answers)))
        if unloaded:
            raise WeightsError(
                f"vLLM did not load {len(unloaded)} parameters of weight version {version}, such as {unloaded[0]}. "
                f"It may be unable to reload this model. {OTHER_ENGINE}"
            )
        self._has_weights = True

    async def differing_tensors(self, buckets: Sequence[Bucket], checksums: Mapping[str, int]) -> list[str]:
        """Checks that the workers last read these very tensors, and that they still hold what they made of them."""
        read_checksums: dict[str, int] = {}
        differing = set()
        for worker_checksums, worker_differing in await self._llm.collective_rpc("check_loaded_weights"):
            read_checksums.update(worker_checksums)
            differing.update(worker_differing)
        return mismatches(checksums, read_checksums) + sorted(differing)

    def _locations(self, staged: Sequence[Bucket]) -> list[Any]:
        """Describes staged buckets as `vllm_worker.SharedBuckets`."""
        file_ranges = iter(locate([bucket.flat.numpy() for bucket in staged if not bucket.flat.is_cuda]))
        locations: list[Any] = []
        for bucket in staged:
            if bucket.flat.is_cuda:
                # A CUDA IPC handle counts one reader, so each worker gets its own.
                locations.append(([_cuda_ipc_handle(bucket) for _ in range(self._worker_count)], bucket.entries))
            else:
                locations.append((next(file_ranges), bucket.entries))
        return locations

    def _share_lora_base(self) -> tuple[list[Any], float, list[str]]:
        """Puts the base model into shared memory, and returns `load_shared_adapter`'s arguments after the adapter.

        This one copy in host memory serves all workers and every merge. vLLM's own copy cannot: it is packed, split
        across workers and overwritten by each update.
        """
        model = self._spec.base(self._spec.dtype)
        self._lora_base = _shared_weights(model, self._spec.dtype)
        scale, transposed = merge_settings(model, self._spec.lora)
        return self._locations(self._lora_base), scale, transposed

    async def ping(self) -> None:
        await self._llm.get_weight_version()

    async def aclose(self) -> None:
        self._llm.shutdown()
        self._lora_base.clear()


def _logprobs_of(token_ids: TokenIds, flat_logprobs: Any) -> list[float]:
    """Returns the tokens' log-probs from vLLM's `FlatLogprobs`. No alternatives are asked for, so it has only these."""
    if not np.array_equal(flat_logprobs.token_ids, token_ids):
        raise RuntimeError("vLLM gave log-probs for other tokens than the request's")
    return list(flat_logprobs.logprobs)


def _token_versions(spans: Sequence[Any]) -> np.ndarray:
    """Expands vLLM's spans of tokens by weight version into one version for each token."""
    # vLLM calls the weights that it started with "default".
    versions = [0 if span.version == "default" else int(span.version) for span in spans]
    lengths = [span.end - span.start for span in spans]
    return np.repeat(np.array(versions, np.int32), lengths)


def _cuda_ipc_handle(bucket: Bucket) -> bytes:
    """Returns a handle with which one other process can read a bucket on the GPU without copying it."""
    return pickle.dumps(reduce_tensor(bucket.flat))


def _shared_weights(model: torch.nn.Module, dtype: torch.dtype) -> list[Bucket]:
    weights = Weights(named_weights(model), dtype, SHARED_BUCKET_BYTES, unrounded=buffer_names(model))
    return [Bucket(bucket.entries, shared_copy(bucket.flat.numpy())) for bucket in weights.buckets()]


def _in_shared_memory(buckets: Sequence[Bucket]) -> list[Bucket]:
    """Copies the buckets that other processes cannot read. They can read a GPU, Ray's objects and shared arrays."""
    on_host = {index: bucket.flat.numpy() for index, bucket in enumerate(buckets) if not bucket.flat.is_cuda}
    staged = list(buckets)
    for (index, data), file_range in zip(on_host.items(), locate(list(on_host.values())), strict=True):
        if file_range is None:
            staged[index] = Bucket(buckets[index].entries, shared_copy(data))
    return staged
