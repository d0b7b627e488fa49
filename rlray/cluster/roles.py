"""The actors. Each adds Ray to one plain class.

torch is imported only once an actor runs: the driver needs none of it, and the thread count must be set first.
"""

import asyncio
import contextlib
import gc
import importlib
import logging
import os
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from rlray.buffer.buffer import Buffer
from rlray.buffer.service import BufferService
from rlray.buffer.writer import RunWriter
from rlray.cluster import ray_internals
from rlray.cluster.actor import Actor, ActorSpec, State
from rlray.cluster.links import BufferLink, GeneratorLinks, RayObjects, TeacherLinks
from rlray.cluster.metrics import stat_logger
from rlray.cluster.own_servers import own_servers
from rlray.data.packed import PackedSegments
from rlray.envs.tasks import RunTasks
from rlray.errors import DisconnectedError, TaskError, UserError
from rlray.host import Tether
from rlray.monitor.gauges import run_label
from rlray.store.run_folder import RunFolder
from rlray.weights.rendezvous import Address, Rendezvous
from rlray.weights.update import PolicyVersion, WeightUpdate

if TYPE_CHECKING:
    from rlray.generator.loop import Generator
    from rlray.generator.teaching import Logprobs, Teacher
    from rlray.learner.loop import LearnerLoop
    from rlray.weights.broadcast import BroadcastInfo

logger = logging.getLogger(__name__)

# How many of a dataset's longest prompts are checked at the start. `rlray check` takes the time for all.
CHECKED_PROMPTS = 1000


async def _import(module: str) -> Any:
    """Imports a module in a thread, so that health checks go on.

    The garbage collector is off meanwhile, since searching the imported objects would add an eighth to the time.
    """
    gc.disable()
    try:
        return await asyncio.to_thread(importlib.import_module, module)
    finally:
        gc.freeze()
        gc.enable()


def _lead_a_process_group() -> Tether:
    """vLLM's processes join this group, and end when the actor does."""
    if os.getpgid(0) != os.getpid():
        os.setpgid(0, 0)
    return Tether(os.getpid())


class BufferActor(Actor):
    """Hosts the `BufferService`. The rows that its writer records go to the driver as events."""

    _service: BufferService | None = None

    async def call(self, method: str, *arguments: Any) -> Any:
        """The other end of `BufferLink`."""
        return await getattr(self._service, method)(*arguments)

    async def _make_service(self) -> BufferService:
        tasks = await asyncio.to_thread(RunTasks, self._config)
        if self._spec.restart_id == 1:
            for warning in await asyncio.to_thread(tasks.warnings):
                logger.warning("%s", warning)
        buffer = Buffer(self._config, tasks.training, tasks.sampled_evaluation, self._spec.restart_id)
        writer = RunWriter(self._config, report=self._events.append)
        return BufferService(buffer, tasks.preflight_tasks(CHECKED_PROMPTS), writer, tasks.held_out_demonstrations)

    async def _work(self) -> bool:
        self._service = await self._make_service()
        return await asyncio.Event().wait()  # It serves until it is killed.

    def _state(self) -> State:
        if self._service is None:
            return State("reading the tasks")
        depth = self._service.buffer.depth
        return State(
            f"holding {depth} finished groups",
            ready=True,
            groups=depth,
            writing=self._service.is_writing,
            killers=self._service.buffer.suspects.killers,
        )


class EvaluatingBufferActor(BufferActor):
    """The buffer of `rlray eval`, which has no learner. It has the model's own files evaluated."""

    async def _work(self) -> bool:
        service = await self._make_service()
        if not service.buffer.held_out:
            raise UserError(
                "There is nothing to evaluate. Set env.eval_path, env.holdout or eval.sets, and eval.tasks above 0. "
                "Rows also need a reward."
            )
        self._service = service
        own_files = WeightUpdate(PolicyVersion(self._spec.restart_id, 0), None)
        evaluation = await service.evaluate(own_files)
        timestamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
        file = RunFolder(self._config.output).root / "evals" / f"{timestamp}.parquet"
        await asyncio.to_thread(file.write, evaluation.conversations())
        logger.info("Conversations: %s", file)
        self._events.append(evaluation.metrics())
        return True

    def _state(self) -> State:
        if self._service is None:
            return State("reading the tasks")
        buffer = self._service.buffer
        return State(f"waiting for {buffer.awaited(None) or 'the driver'}", ready=True, killers=buffer.suspects.killers)


class LearnerActor(Actor):
    """Hosts the `LearnerLoop` of one rank."""

    _role = "learner"
    _loop: "LearnerLoop | None" = None
    _activity = "checking the run's folder"
    _version_word = "step"

    def __init__(self, spec: ActorSpec, rank: int, address: Address | None) -> None:
        """Ranks above 0 get the `address` of rank 0."""
        super().__init__(spec)
        # Every pass has another size, which would fragment the GPU's memory. Such segments cannot be shared through
        # CUDA IPC everywhere, so generators do without. Every transport takes the learner's weights from host memory.
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        self._rank = rank
        self._receivers = GeneratorLinks()
        self._rendezvous: Rendezvous | Address | None = address
        if rank == 0 and self._config.learner.workers > 1:
            self._rendezvous = Rendezvous(self._node)
        # Some of its calls wait for the disk. The supervisor notices a frozen buffer long before this deadline.
        recovery = self._config.recovery
        self._link = BufferLink(recovery.heartbeat_timeout + recovery.start_timeout + recovery.progress_timeout)

    async def address(self) -> Address | None:
        """Where the other ranks connect to rank 0."""
        return self._rendezvous.address if isinstance(self._rendezvous, Rendezvous) else None

    async def set_receivers(self, generators: dict[str, Any]) -> None:
        """Tells rank 0 the generators that its weights should reach, by name."""
        self._receivers.set_handles(generators)

    async def stop(self) -> None:
        if self._loop:
            self._loop.stop()

    async def _work(self) -> bool:
        config = self._config
        spec = self._spec
        await asyncio.to_thread(RunFolder(config.output).check_shared, spec.claim, self._node)
        self._activity = "importing its libraries"
        build = await _import("rlray.learner.build")
        module = await _import("rlray.learner.loop")
        self._activity = "connecting to the other ranks"
        ranks = await asyncio.to_thread(build.join_ranks, config, self._rank, self._node, self._rendezvous, spec.gpus)
        sender = build.make_sender(config, RayObjects(self._receivers), self._receivers, self._node)
        loop: LearnerLoop = module.LearnerLoop(
            config, spec.restart_id, self._link.service, sender, ranks, smoke=spec.mode == "smoke"
        )
        self._loop = loop
        return await loop.run()

    def _state(self) -> State:
        if self._loop is None:
            return State(self._activity)
        return State(self._loop.activity, ready=self._loop.step is not None, version=self._loop.step)


class GeneratorActor(Actor):
    """Hosts a `Generator` and its engine."""

    _role = "generator"
    _generator: "Generator | None" = None
    _checked = False

    def __init__(self, spec: ActorSpec) -> None:
        super().__init__(spec)
        self._may_start_engine = asyncio.Event()
        self._teachers = TeacherLinks()

    async def set_teachers(self, teachers: dict[str, Any]) -> None:
        self._teachers.handles = teachers

    async def start_engine(self) -> None:
        """Lets it start its engine on a GPU that it shares. On a GPU of its own it does not wait for this."""
        self._may_start_engine.set()

    async def stop(self) -> None:
        if self._generator:
            self._generator.leave()

    async def node_id(self) -> str:
        return RayObjects().node

    async def ready_for_broadcast(self) -> bool:
        return bool(await self._receiver.ready())

    async def receive_broadcast(self, info: "BroadcastInfo") -> bool:
        return bool(await self._receiver.receive_broadcast(info))

    async def _work(self) -> bool:
        spec = self._spec
        self._tether = _lead_a_process_group()
        build = await _import("rlray.generator.build")
        self._receiver = build.make_receiver(spec.name, spec.config, RayObjects(), self._node)
        stats = None
        if spec.mode == "train":
            stats = partial(stat_logger, run=run_label(spec.config), generator=spec.name)
        async with (
            own_servers(spec, ray_internals.log_folder(), lambda: self._state().version) as config,
            await self._open_teacher() as teacher,
            build.open_generator(
                spec.name,
                config,
                self._link.service,
                self._receiver,
                spec.gpus,
                checks=spec.checks,
                before_loading=self._before_loading,
                smoke=spec.mode == "smoke",
                stats=stats,
                teacher=teacher,
            ) as generator,
        ):
            self._generator = generator
            await generator.run()
        return False

    async def _open_teacher(self) -> Any:
        """Returns a context manager that gives the run's `Teacher`, or None."""
        if self._spec.mode == "eval" or not self._config.teacher.is_set:
            return contextlib.nullcontext()
        if self._config.teacher.model:
            return contextlib.nullcontext(self._teachers)
        return (await _import("rlray.teachers.server")).open_server_teacher(self._config)

    async def _before_loading(self) -> None:
        self._checked = True
        shares_gpu = self._spec.gpus % 1 != 0
        if shares_gpu:
            await self._may_start_engine.wait()

    def _state(self) -> State:
        generator = self._generator
        if generator is None:
            activity = "starting its engine" if self._checked else "checking the code and the tasks"
            return State(activity, checked=self._checked)
        return State(
            f"running {generator.episodes} episodes",
            ready=True,
            version=generator.serving.number if generator.serving else None,
            checked=True,
            update_seconds=generator.update_seconds,
            episodes=generator.episodes,
        )


class TeacherActor(Actor):
    """Hosts a `ModelTeacher`. It keeps no state, so a generator can repeat a call on its successor."""

    _role = "teacher"
    _teacher: "Teacher | None" = None
    _groups = 0

    async def score(self, episodes: list[PackedSegments]) -> list["Logprobs"]:
        assert self._teacher is not None, "generators are told only of teachers that are ready"
        self._groups += 1
        try:
            return await self._teacher.score(episodes)
        except TaskError:
            raise
        except Exception as error:  # noqa: BLE001 - It ends this actor, and the supervisor judges it.
            if not self._failure.done():
                self._failure.set_exception(error)
            raise DisconnectedError("The teacher has failed") from None
        finally:
            self._groups -= 1

    async def _work(self) -> bool:
        self._failure: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._tether = _lead_a_process_group()
        module = await _import("rlray.teachers.model")
        async with module.open_model_teacher(self._config, self._spec.gpus) as self._teacher:
            return await self._failure

    def _state(self) -> State:
        if self._teacher is None:
            return State("loading its model")
        return State(f"scoring {self._groups} groups", ready=True)
