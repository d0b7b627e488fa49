"""The vLLM engine. The part of a weight update that runs inside vLLM's worker processes is in `vllm_worker`."""

import asyncio
import dataclasses
import difflib
import itertools
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from rlray.config import GeneratorsConfig, SamplingConfig
from rlray.data.trajectory import FinishReason
from rlray.engines.base import Completion, TokenIds, validated_prompt
from rlray.errors import TaskError, UserError, WeightsError
from rlray.extras import require
from rlray.host import cache_folder
from rlray.models.lora import merge_settings
from rlray.models.spec import ModelSpec, named_weights
from rlray.weights.buckets import Bucket, Weights
from rlray.weights.checksums import mismatches
from rlray.weights.shared_memory import locate, shared_copy

# The share of its GPUs, or of its fraction of one, that vLLM may fill.
GPU_MEMORY = 0.9
# The size of the buckets in which a LoRA base model is shared with vLLM's workers.
BASE_BUCKET_BYTES = 2**30
# An estimate of the GPU memory that one CUDA context takes.
CUDA_CONTEXT_BYTES = 2**29
# The number of tokens for which vLLM computes prompt log-probs at a time.
PROMPT_LOGPROBS_CHUNK = 1024
# The class that vLLM mixes into its workers.
WORKER_EXTENSION = "rlray.engines.vllm_worker.WorkerExtension"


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
        engine_args, vllm_config = _validated_config(engine_arguments(spec, config, gpus, spare_bytes))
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
        async with self._slots:
            result = await self._request(
                prompt,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k,
                max_tokens=min(sampling.max_tokens, self._spec.context - len(prompt)),
                seed=seed,
                logprobs=0,
                ignore_eos=True,  # Leaves our stop ids as the only ones.
                stop_token_ids=list(self._stop_ids),
            )
        output = result.outputs[0]
        if output.finish_reason not in ("stop", "length"):
            raise TaskError(f"vLLM ended a request with {output.finish_reason!r}")
        token_ids = output.token_ids
        logprobs = _logprobs_of(token_ids, output.logprobs)
        versions = _token_versions(output.weight_versions)
        if len(versions) != len(token_ids):
            raise RuntimeError(f"vLLM gave versions for {len(versions)} of {len(token_ids)} tokens")
        finish_reason: FinishReason = "stop" if token_ids[-1] in self._stop_ids else "length"
        return Completion(token_ids, logprobs, versions, finish_reason)

    async def score(self, token_ids: TokenIds) -> list[float]:
        # The lower priority number puts this ahead of waiting requests, because all replies wait for the score.
        result = await self._request(token_ids, priority=-1, max_tokens=1, prompt_logprobs=0)
        return _logprobs_of(token_ids[1:], result.prompt_logprobs[1:])

    async def _request(self, prompt: TokenIds, priority: int = 0, **options: Any) -> Any:
        """Runs one request with these `SamplingParams` options, and returns vLLM's final `RequestOutput`."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams
        from vllm.v1.engine.exceptions import EngineGenerateError

        token_ids = validated_prompt(prompt, self._spec).tolist()
        vllm_prompt = {"prompt_token_ids": token_ids, "cache_salt": str(self._load_count)}
        parameters = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **options)
        stream = self._llm.generate(vllm_prompt, parameters, str(next(self._request_ids)), priority=priority)
        try:
            # Cancelling this iteration aborts the request in vLLM.
            outputs = [output async for output in stream]
        except EngineGenerateError as error:
            raise TaskError(f"vLLM failed on a request: {error.__cause__!r}") from error
        return outputs[-1]

    async def stage(self, buckets: Sequence[Bucket]) -> Sequence[Bucket]:
        return await asyncio.to_thread(_in_shared_memory, buckets)

    async def load(self, buckets: Sequence[Bucket], version: int, keep_cache: bool = False) -> None:
        """Pauses generation while vLLM's workers read the buckets."""
        buckets = await self.stage(buckets)  # This copies nothing if the caller has staged them.
        locations = await asyncio.to_thread(self._locations, buckets)

        await self._llm.pause_generation(mode="keep", clear_cache=not keep_cache)
        self._load_count += 1
        try:
            # These call the methods of `vllm_worker.WorkerExtension` in every worker.
            if self._lora_arguments is None:
                answers = await self._llm.collective_rpc("load_shared_weights", args=(locations,))
            else:
                answers = await self._llm.collective_rpc("load_shared_adapter", args=(locations, *self._lora_arguments))
            await self._llm.update_weight_version(str(version))
        finally:
            await self._llm.resume_generation()

        unloaded = sorted(set(itertools.chain.from_iterable(answers)))
        if unloaded:
            raise WeightsError(
                f"vLLM did not load {len(unloaded)} parameters of weight version {version}, such as {unloaded[0]}. "
                "If it cannot reload this model, set generators.engine=transformers."
            )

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
        for bucket in Weights(named_weights(model), self._spec.dtype, BASE_BUCKET_BYTES).buckets():
            self._lora_base.append(Bucket(bucket.entries, shared_copy(bucket.flat.numpy())))
        scale, transposed = merge_settings(model, self._spec.lora)
        return self._locations(self._lora_base), scale, transposed

    async def ping(self) -> None:
        await self._llm.get_weight_version()

    async def aclose(self) -> None:
        self._llm.shutdown()
        self._lora_base.clear()


def _logprobs_of(token_ids: TokenIds, candidates_by_position: Sequence[dict[int, Any]]) -> list[float]:
    """Picks each token's log-prob from vLLM's output, which has a {token id: Logprob} for each position."""
    pairs = zip(token_ids, candidates_by_position, strict=True)
    return [candidates[int(token_id)].logprob for token_id, candidates in pairs]


def _token_versions(spans: Sequence[Any]) -> np.ndarray:
    """Expands vLLM's spans of tokens by weight version into one version for each token."""
    # vLLM calls the weights that it started with "default".
    versions = [0 if span.version == "default" else int(span.version) for span in spans]
    lengths = [span.end - span.start for span in spans]
    return np.repeat(np.array(versions, np.int32), lengths)


def _cuda_ipc_handle(bucket: Bucket) -> bytes:
    """Returns a handle with which one other process can read a bucket on the GPU without copying it."""
    return pickle.dumps(reduce_tensor(bucket.flat))


def _in_shared_memory(buckets: Sequence[Bucket]) -> list[Bucket]:
    """Copies the buckets that other processes cannot read. They can read a GPU, Ray's objects and shared arrays."""
    on_host = {index: bucket.flat.numpy() for index, bucket in enumerate(buckets) if not bucket.flat.is_cuda}
    staged = list(buckets)
    for (index, data), file_range in zip(on_host.items(), locate(list(on_host.values())), strict=True):
        if file_range is None:
            staged[index] = Bucket(buckets[index].entries, shared_copy(data))
    return staged


def set_environment_defaults(device: str) -> None:
    """Sets the environment variables that vLLM reads when it is imported. Its child processes inherit them."""
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",  # An engine never spans nodes.
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CACHE_ROOT": str(cache_folder() / "vllm"),
        "VLLM_CONFIG_ROOT": str(cache_folder() / "vllm"),
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "TRITON_HOME": str(cache_folder()),
        "FLASHINFER_WORKSPACE_BASE": str(cache_folder()),
        "TRITON_F32_DEFAULT": "ieee",  # Otherwise fp32 attention would use TF32, which the learner's does not.
    }
    if device == "cpu":
        defaults |= {
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Otherwise the CPU platform adds a worker process.
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Each update packs the weights into new memory.
            "TORCH_COMPILE_DISABLE": "1",  # Compiling vLLM's sampler takes a C++ compiler and most of a minute.
        }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def engine_arguments(spec: ModelSpec, config: GeneratorsConfig, gpus: float, spare_bytes: int) -> dict[str, Any]:
    """Returns the arguments for vLLM's `AsyncEngineArgs`: rlray's choices, overridden by `generators.vllm`."""
    arguments: dict[str, Any] = {
        "model": str(spec.folder),
        "trust_remote_code": spec.trust_remote_code,
        "dtype": str(spec.dtype).removeprefix("torch."),
        "max_model_len": spec.context,
        "max_num_seqs": config.batching.max_size,
        "tensor_parallel_size": max(int(gpus), 1),
        "gpu_memory_utilization": _gpu_memory_utilization(spec, gpus, spare_bytes),
        "enable_prefix_caching": True,
        "scheduling_policy": "priority",  # Lets `score` go ahead of the requests that wait.
        "skip_tokenizer_init": True,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "disable_log_stats": True,
        "worker_extension_cls": WORKER_EXTENSION,
    }
    if spec.device == "cpu":
        arguments |= {
            "enforce_eager": True,
            "block_size": 32,  # Only full blocks are cached, and the default of 128 is longer than many prompts.
            # The CPU engine dies when it splits the prompt of a seeded request ("CPU Generator does not use offset").
            "enable_chunked_prefill": False,
            "max_num_batched_tokens": max(spec.context, 2048),
        }
    arguments |= config.vllm
    if isinstance(arguments["max_num_seqs"], int):  # Anything else is for vLLM to refuse.
        arguments["max_num_seqs"] += 1  # For `score`. vLLM admits nothing to a full batch, whatever its priority.
    if spec.head_dtype != spec.dtype:
        arguments["hf_overrides"] = {"head_dtype": "float32"} | arguments.get("hf_overrides", {})

    # The workers are child processes, never Ray actors of their own: they stay on this node and die with this actor.
    single_worker = arguments["tensor_parallel_size"] == 1 and arguments.get("pipeline_parallel_size", 1) == 1
    arguments["distributed_executor_backend"] = "uni" if single_worker else "mp"
    return arguments


def _gpu_memory_utilization(spec: ModelSpec, gpus: float, spare_bytes: int) -> float:
    """Returns the fraction of each GPU's memory that vLLM may fill."""
    share_of_each_gpu = gpus if 0 < gpus < 1 else 1
    utilization = GPU_MEMORY * share_of_each_gpu
    if spec.device != "cuda":
        return utilization

    # A pass that scores a sequence holds two chunks of fp32 logits, which vLLM's memory profile leaves out.
    reserved_bytes: float = 2 * PROMPT_LOGPROBS_CHUNK * spec.vocab_size * 4
    if spare_bytes:
        # Every worker opens every bucket, and so gets a CUDA context on each of the GPUs.
        gpu_count = max(gpus, 1)
        reserved_bytes += spare_bytes / gpu_count + gpu_count * CUDA_CONTEXT_BYTES
    return utilization - reserved_bytes / torch.cuda.get_device_properties(0).total_memory


def _validated_config(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """Returns vLLM's `AsyncEngineArgs` and `VllmConfig`. Raises UserError for an unknown or invalid argument."""
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    unknown = sorted(arguments.keys() - set(known))
    if unknown:
        nearest = difflib.get_close_matches(unknown[0], known, n=1, cutoff=0)[0]
        raise UserError(f"generators.vllm: vLLM has no argument {unknown[0]}. Did you mean {nearest}?")
    try:
        engine_args = AsyncEngineArgs(**arguments)
        # This usage context selects the defaults of vLLM's offline `LLM` class, which favour throughput.
        return engine_args, engine_args.create_engine_config(UsageContext.LLM_CLASS)
    except (ValueError, TypeError) as error:
        one_line = " ".join(str(error).split())
        raise UserError(f"vLLM refuses its settings: {one_line:.400}") from None
