"""The actors. Each adds Ray to one plain class.

torch is imported only once an actor runs: the driver needs none of it, and the thread count must be set first.
"""

import asyncio
import gc
import importlib
import os
from functools import partial
from typing import TYPE_CHECKING, Any

from rlray.buffer.buffer import Buffer
from rlray.buffer.service import BufferService
from rlray.cluster.actor import Actor, ActorSpec, State
from rlray.cluster.links import GeneratorLinks, RayObjects
from rlray.cluster.metrics import stat_logger
from rlray.envs.tasks import RunTasks
from rlray.errors import UserError
from rlray.host import Tether
from rlray.monitor.gauges import run_label
from rlray.store.run_folder import RunFolder
from rlray.weights.rendezvous import Rendezvous
from rlray.weights.update import PolicyVersion, WeightUpdate

if TYPE_CHECKING:
    from rlray.generator.loop import Generator
    from rlray.learner.loop import LearnerLoop
    from rlray.weights.broadcast import BroadcastInfo

# How many of a dataset's longest prompts are checked at the start. `rlray check` takes the time for all.
CHECKED_PROMPTS = 1000


async def _import(module: str) -> Any:
    """In a thread, so that heartbeats go on. Looking for garbage among what is imported would add an eighth."""
    gc.disable()
    try:
        return await asyncio.to_thread(importlib.import_module, module)
    finally:
        gc.freeze()
        gc.enable()


class BufferActor(Actor):
    _service: BufferService | None = None

    async def call(self, method: str, *args: Any) -> Any:
        return await getattr(self._service, method)(*args)

    async def _open(self) -> BufferService:
        tasks = await asyncio.to_thread(RunTasks, self._config)
        buffer = Buffer(self._config, tasks.training, tasks.evaluation, self._spec.restart_id)
        return BufferService(buffer, tasks.preflight_tasks(CHECKED_PROMPTS))

    async def _work(self) -> bool:
        self._service = await self._open()
        return await asyncio.Event().wait()

    def _state(self) -> State:
        if self._service is None:
            return State("reading the tasks")
        depth = self._service.buffer.depth
        return State(f"holding {depth} finished groups", ready=True, groups=depth)


class EvaluatingBufferActor(BufferActor):
    """For a run without a learner: has the model's own files evaluated."""

    _awaited = "the tasks"

    async def _work(self) -> bool:
        service = await self._open()
        if not service.buffer.held_out:
            raise UserError(
                "There is nothing to evaluate. Set env.eval_path, env.holdout or eval.sets, and eval.tasks above 0."
            )
        await service.publish(WeightUpdate(PolicyVersion(self._spec.restart_id, 0), None), evaluate=True)
        self._service = service
        while not (delivery := await service.collect(None)).evaluations:
            self._awaited = delivery.awaited
        self._events.append(delivery.evaluations[0])
        return True

    def _state(self) -> State:
        return State(f"waiting for {self._awaited}", ready=self._service is not None)


class _Rank(Actor):
    _activity = "checking the run's folder"

    async def _join(self, rank: int, meeting: Any) -> Any:
        await asyncio.to_thread(RunFolder(self._config.output).check_shared, self._spec.claim, self._node)
        self._activity = "importing its libraries"
        build = await _import("rlray.learner.build")
        self._activity = "meeting the other ranks"
        self._team = await asyncio.to_thread(build.form_team, self._config, rank, self._node, meeting, self._spec.gpus)
        return build


class LearnerActor(_Rank):
    """Rank 0."""

    _loop: "LearnerLoop | None" = None
    _version_word = "step"

    def __init__(self, spec: ActorSpec) -> None:
        super().__init__(spec)
        self._generators = GeneratorLinks()
        self._meeting = Rendezvous(self._node) if self._config.learner.workers > 1 else None

    async def address(self) -> Any:
        """Where the other ranks meet it."""
        return self._meeting and self._meeting.address

    async def meet(self, generators: dict[str, Any]) -> None:
        self._generators.handles = generators

    async def stop(self) -> None:
        if self._loop:
            self._loop.stop()

    async def _work(self) -> bool:
        build = await self._join(0, self._meeting)
        sender = build.make_sender(self._config, RayObjects(), self._generators, self._node)
        module, job, report = await _import("rlray.learner.loop"), self._spec, self._events.append
        loop: LearnerLoop = module.LearnerLoop(
            job.config, job.restart_id, self._link, sender, report, self._team, smoke=job.mode == "smoke"
        )
        self._loop = loop
        return await loop.run()

    def _state(self) -> State:
        if self._loop is None:
            return State(self._activity)
        return State(self._loop.activity, self._loop.step is not None, self._loop.step)


class FollowerActor(_Rank):
    """A rank above 0. Its work ends only with a fault."""

    _following = False

    def __init__(self, spec: ActorSpec, rank: int, address: Any) -> None:
        super().__init__(spec)
        self._rank, self._address = rank, address

    async def _work(self) -> bool:
        build = await self._join(self._rank, self._address)
        self._following = True
        return bool(await asyncio.to_thread(build.follow, self._config, self._team))

    def _state(self) -> State:
        return State("following rank 0", ready=True) if self._following else State(self._activity)


class GeneratorActor(Actor):
    _generator: "Generator | None" = None
    _checked = False

    def __init__(self, spec: ActorSpec) -> None:
        super().__init__(spec)
        self._turn = asyncio.Event()

    async def load(self) -> None:
        """Lets it start its engine on a GPU that it shares."""
        self._turn.set()

    async def stop(self) -> None:
        if self._generator:
            self._generator.leave()

    async def roll_call(self) -> bool:
        return bool(await self._receiver.ready())

    async def attend(self, ticket: "BroadcastInfo") -> bool:
        return bool(await self._receiver.attend(ticket))

    async def _work(self) -> bool:
        # vLLM's processes join this group, and go when the actor does.
        if os.getpgid(0) != os.getpid():
            os.setpgid(0, 0)
        self._tether = Tether(os.getpid())
        build, job = await _import("rlray.generator.build"), self._spec
        self._receiver = build.make_receiver(job.name, job.config, RayObjects(), self._node)
        stats = partial(stat_logger, run=run_label(job.config), generator=job.name) if job.mode == "train" else None
        async with build.open_generator(
            job.name,
            job.config,
            self._link,
            self._receiver,
            job.gpus,
            checks=job.checks,
            before_loading=self._before_loading,
            smoke=job.mode == "smoke",
            stats=stats,
        ) as generator:
            self._generator = generator
            await generator.run()
        return False

    async def _before_loading(self) -> None:
        self._checked = True
        if self._spec.gpus % 1:
            await self._turn.wait()

    def _state(self) -> State:
        if (generator := self._generator) is None:
            return State(
                "starting its engine" if self._checked else "checking the code and the tasks",
                checked=self._checked,
            )
        version, episodes = generator.serving and generator.serving.number, generator.episodes
        return State(
            f"playing {episodes} episodes",
            ready=True,
            version=version,
            checked=True,
            update_seconds=generator.update_seconds,
            episodes=episodes,
        )
