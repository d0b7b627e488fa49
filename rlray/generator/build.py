"""Assembles a generator from a config."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable

from rlray.buffer.service import BufferService
from rlray.chat.renderer import Renderer
from rlray.config import Config
from rlray.engines.base import Engine
from rlray.engines.transformers import TransformersEngine
from rlray.engines.verified import VerifiedEngine
from rlray.engines.vllm import VllmEngine
from rlray.generator.env_runner import open_env_runners
from rlray.generator.group_runner import GroupRunner
from rlray.generator.loop import Generator
from rlray.generator.preflight import check_tasks
from rlray.models.device import idle_cores, keep_to_share, own_device
from rlray.models.spec import ModelSpec
from rlray.weights.broadcast import BroadcastReceiver
from rlray.weights.object_store import ObjectStore, StoreReceiver
from rlray.weights.update import Receiver


class _NeverStoppingSpec(ModelSpec):
    """A model without stop ids, for a smoke run: every reply has the full length."""

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset()


def make_receiver(name: str, config: Config, store: ObjectStore, host: str) -> Receiver:
    """Returns the generator's end of the transport that `weights.transport` names."""
    if config.weights.transport == "object_store":
        return StoreReceiver(store, config.weights.deltas)
    return BroadcastReceiver(name, StoreReceiver(store, deltas=False), host, own_device())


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
) -> AsyncIterator[Generator]:
    """Opens the environments, starts the engine, and yields a Generator that is ready to run.

    With `checks`, the preflight tasks are checked before any weights load. `before_loading` is awaited just before the
    engine starts, and `stats` makes vLLM's statistics logger. Slow work runs in a thread, so that heartbeats go on.
    """
    async with open_env_runners(config) as env_runners:
        spec_class = _NeverStoppingSpec if smoke else ModelSpec
        spec = await asyncio.to_thread(spec_class.from_config, config)
        renderer = await asyncio.to_thread(lambda: Renderer(spec.tokenizer, config.chat.arguments))
        shapes = await asyncio.to_thread(spec.shapes)
        if checks:
            await check_tasks(await buffer.preflight_tasks(), env_runners, renderer, spec.context)
        if before_loading:
            await before_loading()
        engine = await asyncio.to_thread(_start_engine, config, spec, gpus, stats)
        async with contextlib.aclosing(engine):
            verified_engine = VerifiedEngine(engine, shapes)
            group_runner = GroupRunner(name, config, verified_engine, renderer, spec.context, env_runners)
            yield Generator(name, config, verified_engine, group_runner, buffer, receiver)


def _start_engine(config: Config, spec: ModelSpec, gpus: float, stats: Callable[[], type] | None) -> Engine:
    keep_to_share(gpus)
    choice = config.generators.engine
    if choice == "vllm" or (choice == "auto" and spec.device == "cuda"):
        reserved_bytes = 0
        if config.weights.transport == "collective":
            # A broadcast arrives on the GPUs, and is held there beside the weights that it will replace.
            parameters = sum(math.prod(shape) for shape in spec.shapes().values())
            reserved_bytes = parameters * spec.dtype.itemsize
        return VllmEngine(spec, config.generators, gpus, reserved_bytes, stats)
    return TransformersEngine(spec, config.generators.batching, idle_cores(spec.device, config.generators.cpus))
