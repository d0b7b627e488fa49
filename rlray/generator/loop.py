"""The generator's loop: it gets leases and weights from the buffer, and streams finished groups back."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from rlray.buffer.messages import Heartbeat, Lease, LeaseId, Result
from rlray.buffer.service import BufferService
from rlray.config import Config
from rlray.engines.verified import VerifiedEngine
from rlray.errors import DisconnectedError
from rlray.generator.group_runner import GroupRunner
from rlray.generator.results import result_of
from rlray.weights.update import PolicyVersion, Receiver, WeightUpdate

logger = logging.getLogger(__name__)
RECONNECT_SECONDS = 0.5
ENGINE_CHECK_SECONDS = 2


class _RunningGroup(NamedTuple):
    lease: Lease
    task: asyncio.Task[None]


class Generator:
    """Reports its state in each heartbeat and does what the buffer answers.

    It keeps no view of the run, so a restarted buffer needs no handshake.
    """

    def __init__(
        self,
        name: str,
        config: Config,
        engine: VerifiedEngine | None,
        group_runner: GroupRunner,
        buffer: BufferService,
        receiver: Receiver,
    ) -> None:
        """Without an `engine` it is a reader, which only turns demonstrations into tokens."""
        self._name = name
        self._config = config
        self._engine = engine
        self._group_runner = group_runner
        self._buffer = buffer
        self._receiver = receiver
        self._running: dict[LeaseId, _RunningGroup] = {}
        self._finished: dict[LeaseId, Result] = {}
        """The results for the next heartbeat."""
        self._watched_revision: int | None = None
        """The buffer's revision, its count of changes, that `_watch_buffer` is waiting to see rise."""
        self._loading: PolicyVersion | None = None
        self._wake = asyncio.Event()
        self._leaving = False
        self._idle_seconds = 0.0
        """How long it has just stood idle while it loaded weights."""
        self.serving: PolicyVersion | None = None
        self.update_seconds: float | None = None
        """How long it took to fetch, apply and verify the last weight update."""

    @property
    def episodes(self) -> int:
        """The number of episodes in its running groups."""
        return sum(len(running.lease.seeds) for running in self._running.values())

    @property
    def _held_seconds(self) -> float:
        return self._engine.held_seconds if self._engine else 0.0

    def leave(self) -> None:
        """Takes no more leases. `run` returns once the running groups have been sent to the buffer."""
        self._leaving = True
        self._wake.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            engine_watch = tasks.create_task(self._watch_engine())
            while self._running or self._finished or not self._leaving:
                self._wake.clear()
                try:
                    revision = await self._heartbeat(tasks)
                except DisconnectedError:
                    self._watched_revision = None
                    await asyncio.sleep(RECONNECT_SECONDS)
                    continue
                # One watch outlasts many heartbeats, so a finished group costs a single call.
                if revision != self._watched_revision:
                    self._watched_revision = revision
                    tasks.create_task(self._watch_buffer(revision))
                await self._wake.wait()  # Set by `_watch_buffer`, and when a group or a weight update ends.
            engine_watch.cancel()

    async def _heartbeat(self, tasks: asyncio.TaskGroup) -> int:
        """Sends the finished groups, and starts what the buffer assigns. Returns the buffer's revision."""
        capacity = 0 if self._leaving else self._config.generators.max_episodes - self.episodes
        heartbeat = Heartbeat(self._name, self.serving, self._loading, frozenset(self._running), capacity)
        idle_seconds = self._idle_seconds
        self._idle_seconds = 0.0
        # If the results do not arrive, the next heartbeat shows their leases as lost, and they are leased again.
        results = self._finished
        self._finished = {}
        assignment, revision = await self._buffer.heartbeat(heartbeat, results)

        for revoked in assignment.revoked & self._running.keys():
            self._running.pop(revoked).task.cancel()
        for lease in assignment.leases:
            self._running[lease.id] = _RunningGroup(lease, tasks.create_task(self._run_group(lease, idle_seconds)))
        if assignment.weights is not None:
            self._loading = assignment.weights.version
            tasks.create_task(self._load_weights(assignment.weights))
        return revision

    async def _watch_buffer(self, revision: int) -> None:
        """Wakes the main loop when the buffer changes, or after a second."""
        with contextlib.suppress(DisconnectedError):  # The next heartbeat finds that too.
            await self._buffer.wait_for_change(revision)
        if self._watched_revision == revision:
            self._watched_revision = None
            self._wake.set()

    async def _run_group(self, lease: Lease, idle_seconds: float) -> None:
        held_before = self._held_seconds
        group = await self._group_runner.run(lease)
        # The time for which weight updates held replies back is not generation time.
        generation_seconds = group.seconds.get("generation", 0.0)
        held = min(self._held_seconds - held_before, generation_seconds)
        group.seconds |= {"generation": generation_seconds - held, "weights": idle_seconds + held}
        self._finished[lease.id] = result_of(lease, group)
        self._running.pop(lease.id, None)
        self._wake.set()

    async def _load_weights(self, update: WeightUpdate) -> None:
        """Fetches and stages an update while the engine goes on decoding. Only applying it pauses the engine."""
        number = update.version.number
        try:
            deadline = self._engine_deadline(f"Loading weight version {number}")
            if self._engine is None or not update.is_sampled:
                logger.debug("Version %d needs no weights", number)
            elif update.refs is None:
                async with deadline:
                    await self._engine.engine.load_own_files()
            else:
                began = time.monotonic()
                async with deadline, self._receiver.receive(update) as buckets:
                    await self._engine.update(buckets, number, update.probe, update.checksums)
                self.update_seconds = time.monotonic() - began
                self._idle_seconds = 0.0 if self._running else self.update_seconds
                logger.debug("Loaded version %d in %.2f s", number, self.update_seconds)
            self.serving = update.version
        except DisconnectedError:  # The learner, or its successor, will publish again.
            await asyncio.sleep(RECONNECT_SECONDS)
        self._loading = None
        self._wake.set()

    async def _watch_engine(self) -> None:
        """Ends the generator if its engine is stuck. Otherwise its tasks would time out and take the blame."""
        while self._engine:
            async with self._engine_deadline("The engine's health check"):
                await self._engine.engine.ping()
            await asyncio.sleep(ENGINE_CHECK_SECONDS)

    @contextlib.asynccontextmanager
    async def _engine_deadline(self, what: str) -> AsyncIterator[None]:
        timeout = self._config.recovery.engine_timeout
        try:
            async with asyncio.timeout(timeout):
                yield
        except TimeoutError:
            raise TimeoutError(f"{what} took more than {timeout:g} s (recovery.engine_timeout)") from None
