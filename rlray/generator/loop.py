"""The generator: pulls leases and weights from the buffer, and streams played groups back."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from rlray.buffer.messages import BufferClient, Heartbeat, Lease, LeaseId, Result
from rlray.buffer.results import evaluation_result, training_result
from rlray.config import Config
from rlray.engines.verified import VerifiedEngine
from rlray.errors import DisconnectedError
from rlray.generator.group_runner import GroupRunner
from rlray.weights.update import PolicyVersion, Receiver, WeightUpdate

logger = logging.getLogger(__name__)
RECONNECT_PAUSE = 0.5


class Generator:
    """It keeps no view of the run. It reports its state and does as it is told, so a new buffer needs no handshake."""

    def __init__(
        self,
        name: str,
        config: Config,
        engine: VerifiedEngine,
        player: GroupRunner,
        buffer: BufferClient,
        receiver: Receiver,
    ) -> None:
        self._name, self._config, self._engine, self._player = name, config, engine, player
        self._buffer, self._receiver = buffer, receiver
        self._playing: dict[LeaseId, tuple[Lease, asyncio.Task[None]]] = {}
        self._finished: dict[LeaseId, Result] = {}
        self._listening: int | None = None
        """The revision that a call is waiting for the buffer to leave."""
        self._loading: PolicyVersion | None = None
        self._stirred = asyncio.Event()
        self._leaving = False
        self._idled = 0.0
        """Seconds for which it has just stood idle while it loaded weights."""
        self.serving: PolicyVersion | None = None
        self.update_seconds: float | None = None
        """How long it took to fetch, apply and prove the last version."""

    @property
    def episodes(self) -> int:
        return sum(len(lease.seeds) for lease, _ in self._playing.values())

    def leave(self) -> None:
        """Takes no more work. `run` returns once what is in play has been handed in."""
        self._leaving = True
        self._stirred.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            watch = tasks.create_task(self._watch_engine())
            while self._playing or self._finished or not self._leaving:
                self._stirred.clear()
                try:
                    revision = await self._check_in(tasks)
                except DisconnectedError:
                    self._listening = None
                    await asyncio.sleep(RECONNECT_PAUSE)
                    continue
                if revision != self._listening:  # One call serves many check-ins, so a group costs only its own.
                    self._listening = revision
                    tasks.create_task(self._listen(revision))
                await self._stirred.wait()  # Released by `_listen`, and by a group or a load that ends here.
            watch.cancel()

    async def _check_in(self, tasks: asyncio.TaskGroup) -> int:
        room = 0 if self._leaving else self._config.generators.max_episodes - self.episodes
        state = Heartbeat(self._name, self.serving, self._loading, frozenset(self._playing), room)
        idled, self._idled = self._idled, 0.0
        # If the results do not arrive, the next check-in shows their leases as lost and they are given out again.
        results, self._finished = self._finished, {}
        orders, revision = await self._buffer.heartbeat(state, results)
        for revoked in orders.revoked & self._playing.keys():
            self._playing.pop(revoked)[1].cancel()
        for lease in orders.leases:
            self._playing[lease.id] = lease, tasks.create_task(self._play(lease, idled))
        if orders.weights is not None:
            self._loading = orders.weights.version
            tasks.create_task(self._load(orders.weights))
        return revision

    async def _listen(self, revision: int) -> None:
        """Stirs it after a change in the buffer, or after a second."""
        with contextlib.suppress(DisconnectedError):  # The next check-in finds that too.
            await self._buffer.changed(revision)
        if self._listening == revision:
            self._listening = None
            self._stirred.set()

    async def _play(self, lease: Lease, idled: float) -> None:
        before = self._engine.held_seconds
        group = await self._player.run(lease)
        held = min(self._engine.held_seconds - before, group.seconds["generation"])
        group.seconds |= {"generation": group.seconds["generation"] - held, "weights": idled + held}
        self._finished[lease.id] = (evaluation_result if lease.evaluation else training_result)(group)
        self._playing.pop(lease.id, None)
        self._stirred.set()

    async def _load(self, snapshot: WeightUpdate) -> None:
        """Fetches while the engine goes on decoding; only applying pauses it."""
        try:
            if snapshot.refs is not None:
                began = time.monotonic()
                deadline = self._engine_deadline(f"Loading weight version {snapshot.version.number}")
                async with deadline, self._receiver.receive(snapshot) as buckets:
                    await self._engine.update(buckets, snapshot.version.number, snapshot.probe)
                self.update_seconds = time.monotonic() - began
                self._idled = 0.0 if self._playing else self.update_seconds
                logger.debug("Loaded version %d in %.2f s", snapshot.version.number, self.update_seconds)
            self.serving = snapshot.version
        except DisconnectedError:  # The learner, or its successor, will publish again.
            await asyncio.sleep(RECONNECT_PAUSE)
        self._loading = None
        self._stirred.set()

    async def _watch_engine(self) -> None:
        """A stuck engine must end the generator, and not be blamed on its tasks as they time out."""
        while True:
            async with self._engine_deadline("The engine's health check"):
                await self._engine.engine.ping()
            await asyncio.sleep(2)

    @contextlib.asynccontextmanager
    async def _engine_deadline(self, what: str) -> AsyncIterator[None]:
        timeout = self._config.recovery.engine_timeout
        try:
            async with asyncio.timeout(timeout):
                yield
        except TimeoutError:
            raise TimeoutError(f"{what} took more than {timeout:g} s (recovery.engine_timeout)") from None
