"""The three actors. Each adds Ray to one plain class, and tells the supervisor how it is doing.

torch is imported only once an actor runs: the driver needs none of it, and the thread count must be set first.
"""

import asyncio
import importlib
import logging
import os
import sys
import traceback
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import ray

from rlray.buffer.buffer import Buffer
from rlray.buffer.service import BufferService
from rlray.cluster.links import BufferLink, ObjectStoreTransport
from rlray.cluster.placement import Placement
from rlray.config import Config
from rlray.envs.factory import make_tasks
from rlray.errors import RunError, UserError
from rlray.system import Tether
from rlray.weights.snapshot import Snapshot, Stamp

if TYPE_CHECKING:
    from rlray.learner.loop import LearnerLoop
    from rlray.rollout.generator import Generator

# A metrics row, or a log record's level and text.
Event = dict[str, Any] | tuple[int, str]


@dataclass(frozen=True)
class Health:
    pid: int
    node: str
    ready: bool
    activity: str
    version: int | None
    events: list[Event]


@dataclass(frozen=True)
class Exit:
    """How an actor's work ended. A crash may be mended by a restart; an error ends the run."""

    kind: Literal["done", "stopped", "crash", "error"]
    error: Exception | None = None


class _Forward(logging.Handler):
    def __init__(self, events: deque[Event]) -> None:
        super().__init__(logging.INFO)
        self._events = events

    def emit(self, record: logging.LogRecord) -> None:
        self._events.append((record.levelno, record.getMessage()))


class Actor:
    def __init__(self, name: str, config: Config, incarnation: int, placement: Placement) -> None:
        self._name, self._config, self._incarnation, self._placement = name, config, incarnation, placement
        self._link = BufferLink(config.recovery.heartbeat_timeout)
        self._events: deque[Event] = deque()
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(placement.threads())
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        logger = logging.getLogger("rlray")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(logging.StreamHandler(sys.stderr))
        logger.addHandler(_Forward(self._events))

    def __repr__(self) -> str:
        return self._name

    async def run(self) -> Exit:
        try:
            return Exit("done" if await self._work() else "stopped")
        except Exception as error:  # noqa: BLE001 - Every failure is the supervisor's to judge.
            traceback.print_exc()
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if isinstance(error, UserError | RunError):
                return Exit("error", error)
            return Exit("crash", RunError("".join(traceback.format_exception(error)).rstrip()))

    async def health(self) -> Health:
        ready, activity, version = self._state()
        events = [self._events.popleft() for _ in range(len(self._events))]
        return Health(os.getpid(), ray.util.get_node_ip_address(), ready, activity, version, events)

    async def attach(self, buffer: Any) -> None:
        self._link.attach(buffer)

    async def _work(self) -> bool:
        raise NotImplementedError

    def _state(self) -> tuple[bool, str, int | None]:
        raise NotImplementedError


class BufferActor(Actor):
    _service: BufferService | None = None

    async def call(self, method: str, *args: Any) -> Any:
        return await getattr(self._service, method)(*args)

    async def _open(self) -> BufferService:
        tasks = await asyncio.to_thread(make_tasks, self._config)
        return BufferService(Buffer(self._config, tasks, self._incarnation))

    async def _work(self) -> bool:
        service = await self._open()
        await asyncio.to_thread(importlib.import_module, "tensordict")  # Or the first group would block the loop.
        self._service = service
        return await asyncio.Event().wait()

    def _state(self) -> tuple[bool, str, int | None]:
        return self._service is not None, "serving" if self._service else "reading the tasks", None


class EvaluatingBufferActor(BufferActor):
    """For a run without a learner: has the model's own files evaluated."""

    _awaited = "the tasks"

    async def _work(self) -> bool:
        service = await self._open()
        if not service.buffer.held_out:
            raise UserError("There is nothing to evaluate. Set env.eval_path or env.holdout, and eval.tasks above 0.")
        await service.publish(Snapshot(Stamp(self._incarnation, 0), None), evaluate=True)
        self._service = service
        while not (delivery := await service.collect(None)).evaluations:
            self._awaited = delivery.awaited
        self._events.append(delivery.evaluations[0].metrics())
        return True

    def _state(self) -> tuple[bool, str, int | None]:
        return self._service is not None, f"waiting for {self._awaited}", None


class LearnerActor(Actor):
    _loop: "LearnerLoop | None" = None

    async def stop(self) -> None:
        if self._loop:
            self._loop.stop()

    async def _work(self) -> bool:
        module = await asyncio.to_thread(importlib.import_module, "rlray.learner.loop")
        loop: LearnerLoop = module.LearnerLoop(
            self._config, self._incarnation, self._link, ObjectStoreTransport(), self._events.append
        )
        self._loop = loop
        return await loop.run()

    def _state(self) -> tuple[bool, str, int | None]:
        if self._loop is None:
            return False, "importing its libraries", None
        return self._loop.step is not None, self._loop.activity, self._loop.step


class GeneratorActor(Actor):
    _generator: "Generator | None" = None

    async def stop(self) -> None:
        if self._generator:
            self._generator.leave()

    async def _work(self) -> bool:
        # vLLM's processes join this group, and go when the actor does.
        if os.getpgid(0) != os.getpid():
            os.setpgid(0, 0)
        self._tether = Tether(os.getpid())
        module = await asyncio.to_thread(importlib.import_module, "rlray.rollout.build")
        arguments = (self._name, self._config, self._link, ObjectStoreTransport(), self._placement.gpu_memory)
        async with module.open_generator(*arguments) as generator:
            self._generator = generator
            await generator.run()
        return False

    def _state(self) -> tuple[bool, str, int | None]:
        if self._generator is None:
            return False, "starting its engine", None
        serving = self._generator.serving
        return True, f"playing {self._generator.episodes} episodes", serving and serving.version
