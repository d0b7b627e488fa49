"""Assembles a generator from a config."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable

import torch

from rlray.buffer.service import BufferService
from rlray.chat.renderer import Renderer
from rlray.config import Config
from rlray.engines.base import Engine
from rlray.engines.transformers import TransformersEngine
from rlray.engines.verified import VerifiedEngine
from rlray.engines.vllm import VllmEngine
from rlray.envs.demonstrations import DemonstrationReader
from rlray.generator.env_runner import open_env_runners
from rlray.generator.group_runner import GroupRunner
from rlray.generator.loop import Generator
from rlray.generator.preflight import check_tasks
from rlray.generator.teaching import Teacher
from rlray.models.device import idle_cores, keep_freed_memory, keep_to_share, own_device
from rlray.models.spec import ModelSpec
from rlray.weights.broadcast import BroadcastReceiver
from rlray.weights.object_store import ObjectStore, StoreReceiver
from rlray.weights.update import Receiver

# The largest share of a generator's GPU memory in which a broadcast may wait. A larger one waits in host memory.
GPU_STAGING_SHARE = 0.25
VLLM_MEMORY_ARGUMENTS = {"gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"}


class _NeverStoppingSpec(ModelSpec):
    """A model without stop ids, for a smoke run: every reply has the full length."""

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset()


def make_receiver(name: str, config: Config, store: ObjectStore, host: str) -> Receiver:
    """The generator's end of `weights.transport`. An `auto` that `fit_config` has not settled is the object store."""
    if config.weights.transport != "collective":
        return StoreReceiver(store, config.weights.deltas)
    return BroadcastReceiver(name, StoreReceiver(store, deltas=False), host, own_device(), gpu_staging_limit(config))


def gpu_staging_limit(config: Config) -> int:
    """The size in bytes of the largest weight version that may wait on this generator's GPUs."""
    # A user who has sized vLLM's memory has left no room for one.
    if config.weights.transport != "collective" or config.generators.vllm.keys() & VLLM_MEMORY_ARGUMENTS:
        return 0
    memory = sum(torch.cuda.get_device_properties(gpu).total_memory for gpu in range(torch.cuda.device_count()))
    return int(GPU_STAGING_SHARE * memory)


@contextlib.asynccontextmanager
async def open_generator(
    name: str,
    config: Config,
    buffer: BufferService,
    receiver: Receiver,
    gpus: float = 0,
    checks: bool = False,
    before_loading: Callable[[], Awaitable[None]] | None = None,
    smoke: bool = False,
    stats: Callable[[], type] | None = None,
    teacher: Teacher | None = None,
) -> AsyncIterator[Generator]:
    """Opens the environments, starts the engine, and yields a Generator that is ready to run.

    With `checks`, the preflight tasks are checked before any weights load. `before_loading` is awaited just before the
    engine starts, and `stats` makes vLLM's statistics logger. Slow work runs in a thread, so that heartbeats go on.
    """
    async with open_env_runners(config) as env_runners:
        spec_class = _NeverStoppingSpec if smoke and not config.imitates else ModelSpec
        spec = await asyncio.to_thread(spec_class.from_config, config, weights=config.needs_engine)
        renderer = await asyncio.to_thread(lambda: Renderer(spec.tokenizer, config.chat.arguments))
        shapes = await asyncio.to_thread(spec.shapes)
        reader = DemonstrationReader(renderer, spec.stop_ids, spec.context) if config.imitates else None
        if checks:
            await check_tasks(
                await buffer.preflight_tasks(), env_runners, renderer, spec.context, config.loss.type, reader
            )
        if before_loading:
            await before_loading()
        if not config.needs_engine:
            group_runner = GroupRunner(name, config, None, renderer, spec.context, env_runners, reader)
            yield Generator(name, config, None, group_runner, buffer, receiver)
            return
        engine = await asyncio.to_thread(_start_engine, config, spec, gpus, stats)
        async with contextlib.aclosing(engine):
            verified_engine = VerifiedEngine(engine, shapes, keep_cache=config.weights.kv_cache == "keep")
            group_runner = GroupRunner(
                name, config, verified_engine, renderer, spec.context, env_runners, reader, teacher
            )
            yield Generator(name, config, verified_engine, group_runner, buffer, receiver)


def uses_vllm(config: Config, on_gpu: bool) -> bool:
    choice = config.generators.engine
    return choice == "vllm" or (choice == "auto" and on_gpu)


def _start_engine(config: Config, spec: ModelSpec, gpus: float, stats: Callable[[], type] | None) -> Engine:
    keep_to_share(gpus)
    if uses_vllm(config, on_gpu=spec.device == "cuda"):
        # A broadcast that waits on the GPUs does so beside the weights that it will replace.
        update_bytes = sum(math.prod(shape) for shape in spec.shapes().values()) * spec.dtype.itemsize
        reserved_bytes = update_bytes if update_bytes <= gpu_staging_limit(config) else 0
        return VllmEngine(spec, config.generators, gpus, reserved_bytes, stats)
    keep_freed_memory()
    return TransformersEngine(spec, config.generators.batching, idle_cores(spec.device, config.generators.cpus))
