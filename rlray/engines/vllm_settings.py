"""The environment variables and the arguments that vLLM is started with."""

import dataclasses
import difflib
import importlib.util
import os
import re
from typing import Any

import torch

from rlray.config import GeneratorsConfig
from rlray.engines.vllm_model import OTHER_ENGINE, ServedModel
from rlray.errors import UserError
from rlray.host import cache_folder
from rlray.models.spec import ModelSpec

# The share of its GPUs, or of its fraction of one, that vLLM may fill.
GPU_MEMORY = 0.9
# An estimate of the GPU memory that one CUDA context takes.
CUDA_CONTEXT_BYTES = 2**29
# The number of tokens for which vLLM computes prompt log-probs at a time.
PROMPT_LOGPROBS_CHUNK = 1024
# The class that vLLM mixes into its workers.
WORKER_EXTENSION = "rlray.engines.vllm_worker.WorkerExtension"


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
            "VLLM_CPU_KVCACHE_SPACE": "1",  # In GiB.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Otherwise the CPU platform adds a worker process.
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Each update packs the weights into new memory.
            "TORCH_COMPILE_DISABLE": "1",  # Compiling vLLM's sampler takes a C++ compiler and most of a minute.
        }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def engine_arguments(
    spec: ModelSpec, served: ServedModel, config: GeneratorsConfig, gpus: float, spare_bytes: int
) -> dict[str, Any]:
    """Returns the arguments for vLLM's `AsyncEngineArgs`: rlray's choices, overridden by `generators.vllm`."""
    arguments: dict[str, Any] = {
        "model": str(served.folder),
        "trust_remote_code": spec.trust_remote_code,
        "dtype": str(spec.dtype).removeprefix("torch."),
        "max_model_len": spec.context,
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
    if spec.device == "cpu" or "max_size" in config.batching.model_fields_set:
        arguments["max_num_seqs"] = config.batching.max_size
    if not served.has_weights:
        arguments["load_format"] = "dummy"
    if served.has_towers:
        arguments["language_model_only"] = True
    if served.class_name.startswith("Qwen3_5") and not importlib.util.find_spec("torchvision"):
        arguments["model_class_overrides"] = {served.class_name: f"rlray.engines.vllm_qwen3_5:{served.class_name}"}
    if spec.device == "cpu":
        arguments |= {
            "enforce_eager": True,
            "block_size": 32,  # Only full blocks are cached, and the default of 128 is longer than many prompts.
            # The CPU engine dies when it splits the prompt of a seeded request ("CPU Generator does not use offset").
            "enable_chunked_prefill": False,
            "max_num_batched_tokens": max(spec.context, 2048),
        }
    arguments |= config.vllm
    if isinstance(arguments.get("max_num_seqs"), int):  # Anything else is for vLLM to refuse.
        arguments["max_num_seqs"] += 1  # For `score`. vLLM admits nothing to a full batch, whatever its priority.
    overrides = _config_overrides(spec)
    if overrides:
        arguments["hf_overrides"] = overrides | arguments.get("hf_overrides", {})

    # The workers are child processes, never Ray actors of their own: they stay on this node and die with this actor.
    single_worker = arguments["tensor_parallel_size"] == 1 and arguments.get("pipeline_parallel_size", 1) == 1
    arguments["distributed_executor_backend"] = "uni" if single_worker else "mp"
    return arguments


def _config_overrides(spec: ModelSpec) -> dict[str, Any]:
    """Returns what vLLM has to find in the model's config in order to compute as the learner does."""
    overrides: dict[str, Any] = {}
    if spec.head_dtype != spec.dtype:
        overrides["head_dtype"] = "float32"
    config = spec.architecture.get_text_config().to_dict()
    rope = config.get("rope_parameters") or {}
    if rope.get("llama_4_scaling_beta"):
        # Ministral 3 scales the queries of late tokens, which no probe reaches. vLLM knows only Mistral's key for that.
        overrides["llama_4_scaling"] = {
            "beta": rope["llama_4_scaling_beta"],
            "original_max_position_embeddings": rope["original_max_position_embeddings"],
        }
    if config["model_type"] in ("cohere2", "cohere2_moe"):
        overrides["sliding_window"] = config["sliding_window"] - 1  # vLLM adds a token to their windows.
    return overrides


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


def validated_config(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """Returns vLLM's `AsyncEngineArgs` and `VllmConfig`. Raises UserError for an unknown or invalid argument."""
    from vllm import AsyncEngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    unknown = sorted(arguments.keys() - set(known))
    if unknown:
        nearest = difflib.get_close_matches(unknown[0], known, n=1, cutoff=0.9)
        advice = f" Did you mean {nearest[0]}?" if nearest else ""
        raise UserError(f"generators.vllm: vLLM has no argument {unknown[0]}.{advice}")
    try:
        engine_args = AsyncEngineArgs(**arguments)
        if current_platform.is_cpu():
            _fit_to_cpu_build(engine_args)
        # This usage context selects the defaults of vLLM's offline `LLM` class, which favour throughput.
        return engine_args, engine_args.create_engine_config(UsageContext.LLM_CLASS)
    except (ValueError, TypeError, AssertionError) as error:
        one_line = " ".join(str(error).split())
        unknown_model = re.search(r"Model architecture.*?\.(?= |$)", one_line)  # The rest lists all that vLLM knows.
        if unknown_model:
            raise UserError(f"vLLM cannot run this model: {unknown_model[0]} {OTHER_ENGINE}") from None
        raise UserError(f"vLLM refuses its settings: {one_line:.400}") from None


def _fit_to_cpu_build(engine_args: Any) -> None:
    """Changes the arguments under which the CPU build would fail on this model, or compute it wrongly."""
    model = engine_args.create_model_config()
    if (model.is_hybrid or model.is_attention_free) and not engine_args.enable_chunked_prefill:
        engine_args.enable_prefix_caching = False  # Recurrent states are cached only at the ends of chunks.
    if model.use_mla:
        engine_args.attention_backend = "CPU_MLA"  # The kernel for AMX frees a weight that a reload writes to.
    # This kernel silently misreads queries that have a dimension for heads, as those of DeepSeek and LFM2 do.
    engine_args.compilation_config.custom_ops.append("-rotary_embedding")
