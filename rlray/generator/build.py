"""Assembles a generator from a config."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable

from rlray.buffer.messages import BufferClient
from rlray.chat.renderer import Renderer
from rlray.config import Config
from rlray.engines.base import Engine
from rlray.engines.transformers import TransformersEngine
from rlray.engines.verified import VerifiedEngine
from rlray.engines.vllm import VllmEngine
from rlray.generator.env_runner import open_stages
from rlray.generator.group_runner import GroupRunner
from rlray.generator.loop import Generator
from rlray.generator.preflight import check_tasks
from rlray.models.device import idle_cores, keep_to_share, own_device
from rlray.models.spec import ModelSpec
from rlray.weights.broadcast import BroadcastReceiver
from rlray.weights.object_store import ObjectStore, StoreReceiver
from rlray.weights.update import Receiver


class _Endless(ModelSpec):
    """For a smoke run: every reply has the full length."""

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset()


def make_receiver(name: str, config: Config, store: ObjectStore, host: str) -> Receiver:
    if config.weights.transport == "object_store":
        return StoreReceiver(store, config.weights.deltas)
    return BroadcastReceiver(name, StoreReceiver(store, deltas=False), host, own_device())


@contextlib.asynccontextmanager
async def open_generator(
    name: str,
    config: Config,
    buffer: BufferClient,
    receiver: Receiver,
    gpus: float = 0,
    checks: bool = False,
    before_loading: Callable[[], Awaitable[None]] | None = None,
    smoke: bool = False,
    stats: Callable[[], type] | None = None,
) -> AsyncIterator[Generator]:
    """With `checks`, the tasks are checked before weights load. Slow work runs in a thread, so heartbeats go on."""
    async with open_stages(config) as stages:
        spec = await asyncio.to_thread((_Endless if smoke else ModelSpec).from_config, config)
        chat = await asyncio.to_thread(lambda: Renderer(spec.tokenizer, config.chat.arguments))
        shapes = await asyncio.to_thread(spec.shapes)
        if checks:
            await check_tasks(await buffer.preflight_tasks(), stages, chat, spec.context)
        if before_loading:
            await before_loading()
        async with contextlib.aclosing(await asyncio.to_thread(_start_engine, config, spec, gpus, stats)) as engine:
            proven = VerifiedEngine(engine, shapes)
            player = GroupRunner(name, config, proven, chat, spec.context, stages)
            yield Generator(name, config, proven, player, buffer, receiver)


def _start_engine(config: Config, spec: ModelSpec, gpus: float, stats: Callable[[], type] | None) -> Engine:
    keep_to_share(gpus)
    choice = config.generators.engine
    if choice == "vllm" or (choice == "auto" and spec.device == "cuda"):
        # A broadcast waits on the GPUs, beside the weights that it will replace.
        elements = sum(map(math.prod, spec.shapes().values())) if config.weights.transport == "collective" else 0
        return VllmEngine(spec, config.generators, gpus, elements * spec.dtype.itemsize, stats)
    return TransformersEngine(spec, config.generators.batching, idle_cores(spec.device, config.generators.cpus))
