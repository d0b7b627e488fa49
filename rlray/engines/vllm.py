"""The vLLM engine."""

import asyncio
import contextlib
import dataclasses
import difflib
import itertools
import os
import pickle
from collections.abc import Callable, Sequence
from typing import IO, Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from rlray.config import GeneratorsConfig, SamplingConfig
from rlray.engines.base import Completion, TokenIds, validated_prompt
from rlray.errors import TaskError, UserError
from rlray.extras import require
from rlray.host import cache_folder
from rlray.models.lora import merge_settings
from rlray.models.spec import ModelSpec, named_weights
from rlray.weights.buckets import Bucket, Weights

# The share of its GPUs, or of its fraction of one, that vLLM may fill.
GPU_MEMORY = 0.9
BASE_BUCKET_BYTES = 2**30
CONTEXT_BYTES = 2**29  # An estimate.
PROMPT_LOGPROBS_CHUNK = 1024  # Tokens, as vLLM has it.


def _set_defaults(device: str) -> None:
    """vLLM reads these when it is imported, and its child processes inherit them."""
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",  # An engine never spans nodes.
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CACHE_ROOT": str(cache_folder() / "vllm"),
        "VLLM_CONFIG_ROOT": str(cache_folder() / "vllm"),
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "TRITON_HOME": str(cache_folder()),
        "FLASHINFER_WORKSPACE_BASE": str(cache_folder()),
        "TRITON_F32_DEFAULT": "ieee",  # Or attention in fp32 would use TF32, where the learner does not.
    }
    if device == "cpu":
        defaults |= {
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Or the CPU platform adds a worker process.
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Each update packs the weights into new memory.
            "TORCH_COMPILE_DISABLE": "1",  # Its sampler would take a C++ compiler and most of a minute.
        }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _cpu_arguments(spec: ModelSpec) -> dict[str, Any]:
    return {
        "enforce_eager": True,
        "block_size": 32,  # Only whole blocks are cached, and the default of 128 is longer than many prompts.
        # The CPU engine dies when it splits the prompt of a seeded request ("CPU Generator does not use offset").
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": max(spec.context, 2048),
    }


def engine_arguments(spec: ModelSpec, config: GeneratorsConfig, gpus: float, spare_bytes: int) -> dict[str, Any]:
    memory = GPU_MEMORY * min(gpus or 1, 1)
    if spec.device == "cuda":
        # A pass with the probe in it holds two chunks of fp32 logits, which vLLM's memory profile leaves out.
        spare: float = 2 * PROMPT_LOGPROBS_CHUNK * spec.vocab_size * 4
        if spare_bytes:  # Every worker opens every bucket, and so gets a CUDA context on each of the GPUs.
            spare += spare_bytes / max(gpus, 1) + max(gpus, 1) * CONTEXT_BYTES
        memory -= spare / torch.cuda.get_device_properties(0).total_memory
    arguments: dict[str, Any] = {
        "model": str(spec.folder),
        "trust_remote_code": spec.trust_remote_code,
        "dtype": str(spec.dtype).removeprefix("torch."),
        "max_model_len": spec.context,
        "max_num_seqs": config.batching.max_size,
        "tensor_parallel_size": max(int(gpus), 1),
        "gpu_memory_utilization": memory,
        "enable_prefix_caching": True,
        "scheduling_policy": "priority",  # For the probe: replies are held until it is scored.
        "skip_tokenizer_init": True,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "disable_log_stats": True,
        "worker_extension_cls": "rlray.engines.vllm_worker.WorkerExtension",
        **(_cpu_arguments(spec) if spec.device == "cpu" else {}),
        **config.vllm,
    }
    if spec.head_dtype != spec.dtype:
        arguments["hf_overrides"] = {"head_dtype": "float32"} | arguments.get("hf_overrides", {})
    alone = arguments["tensor_parallel_size"] == arguments.get("pipeline_parallel_size", 1) == 1
    # Its workers are child processes, never Ray actors of their own: they stay on this node and die with this actor.
    return arguments | {"distributed_executor_backend": "uni" if alone else "mp"}


class VllmEngine:
    def __init__(
        self,
        spec: ModelSpec,
        config: GeneratorsConfig,
        gpus: float = 0,
        spare_bytes: int = 0,
        stats: Callable[[], type] | None = None,
    ) -> None:
        """`gpus` is what it has been given, and `spare_bytes` the memory that it must leave free on them.

        `stats` gives a class of stat logger. It is called only once vLLM may be imported.
        """
        self._spec, self._stop_ids = spec, spec.stop_ids
        _set_defaults(spec.device)
        require("vllm")
        from vllm import AsyncEngineArgs
        from vllm.platforms import current_platform
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        if not gpus and current_platform.is_unspecified():
            raise UserError("This build of vLLM needs a GPU, and there is none. Set generators.engine=transformers.")
        arguments = engine_arguments(spec, config, gpus, spare_bytes)
        known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
        if unknown := sorted(arguments.keys() - set(known)):
            nearest = difflib.get_close_matches(unknown[0], known, n=1, cutoff=0)[0]
            raise UserError(f"generators.vllm: vLLM has no argument {unknown[0]}. Did you mean {nearest}?")
        try:
            engine_args = AsyncEngineArgs(**arguments)
            settings = engine_args.create_engine_config(UsageContext.LLM_CLASS)  # For throughput, as `LLM` is.
        except (ValueError, TypeError) as error:
            raise UserError(f"vLLM refuses its settings: {' '.join(str(error).split()):.400}") from None
        self._workers: int = settings.parallel_config.world_size
        self._files = contextlib.ExitStack()
        self._lora = self._stage_base() if spec.lora.rank else None
        self._llm = AsyncLLM.from_vllm_config(
            settings, stat_loggers=[stats()] if stats else None, disable_log_stats=engine_args.disable_log_stats
        )
        self._request_ids = itertools.count()

    def _stage_base(self) -> tuple[Any, ...]:
        """One copy in host memory serves all workers and every merge. vLLM's own is packed, split and overwritten."""
        model, staged = self._spec.base(self._spec.dtype), []
        for bucket in Weights(named_weights(model), self._spec.dtype, BASE_BUCKET_BYTES).buckets():
            staged.append((_path(self._files.enter_context(_stage(bucket))), bucket.entries))
        return staged, *merge_settings(model, self._spec.lora)

    async def generate(self, prompt: TokenIds, sampling: SamplingConfig, seed: int) -> Completion:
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
        token_ids = list(output.token_ids)
        logprobs = [choices[token].logprob for token, choices in zip(token_ids, output.logprobs, strict=True)]
        versions = [
            0 if span.version == "default" else int(span.version)
            for span in output.weight_versions
            for _ in range(span.start, span.end)
        ]
        if len(versions) != len(token_ids):
            raise RuntimeError(f"vLLM gave versions for {len(versions)} of {len(token_ids)} tokens")
        return Completion(token_ids, logprobs, versions, "stop" if token_ids[-1] in self._stop_ids else "length")

    async def score(self, token_ids: TokenIds) -> list[float]:
        result = await self._request(token_ids, priority=-1, max_tokens=1, prompt_logprobs=0)
        return [c[token].logprob for token, c in zip(token_ids[1:], result.prompt_logprobs[1:], strict=True)]

    async def _request(self, prompt: TokenIds, priority: int = 0, **options: Any) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams
        from vllm.v1.engine.exceptions import EngineGenerateError

        token_ids = validated_prompt(prompt, self._spec).tolist()
        parameters = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **options)
        # Cancelling this iteration aborts the request in vLLM.
        outputs = self._llm.generate(
            {"prompt_token_ids": token_ids}, parameters, str(next(self._request_ids)), priority=priority
        )
        try:
            return [output async for output in outputs][-1]
        except EngineGenerateError as error:
            raise TaskError(f"vLLM failed on a request: {error.__cause__!r}") from error

    async def load(self, buckets: Sequence[Bucket], version: int) -> None:
        with contextlib.ExitStack() as files:
            staged = []
            source: str | list[bytes]
            for bucket in buckets:
                if bucket.flat.is_cuda:  # A CUDA IPC handle counts one reader, so each worker gets its own.
                    source = [pickle.dumps(reduce_tensor(bucket.flat)) for _ in range(self._workers)]
                else:
                    source = _path(files.enter_context(await asyncio.to_thread(_stage, bucket)))
                staged.append((source, bucket.entries))
            await self._llm.pause_generation(mode="keep", clear_cache=True)
            try:
                await self._llm.collective_rpc("load_staged_weights", args=(staged, self._lora))
                await self._llm.update_weight_version(str(version))
            finally:
                await self._llm.resume_generation()

    async def ping(self) -> None:
        await self._llm.get_weight_version()

    async def aclose(self) -> None:
        self._llm.shutdown()
        self._files.close()


def _stage(bucket: Bucket) -> IO[bytes]:
    """Puts a bucket where vLLM's process can map it. Unlike a file in /dev/shm, this dies with us."""
    file = os.fdopen(os.memfd_create("rlray-weights"), "wb")
    file.write(bucket.flat.numpy().data)
    file.flush()
    return file


def _path(file: IO[bytes]) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"
