"""Simulated: how throughput grows with the number of generator actors, when the model only takes time.

    python -m benchmarks.scaling [--counts 1 2 4 8 16] [--steps 10]

Real: Ray, the Generator class, the packing of groups, the buffer's actor, its links and the object store's transport.
Simulated: an engine that decodes 32 replies at a time in 0.5 to 1.5 s each and pauses 0.05 s for an update, episodes
of one such reply, a few bytes of weights, and a learner whose step takes 0.5 s. A batch is 4 groups of 8 for each
generator, so a step is due about every second. Efficiency is the rate per generator, against that of the first count.
"""

import asyncio
import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
import torch

from benchmarks.common import make_parser, publish
from benchmarks.control import Rates, buffer_actor, config_with_tasks, link_to, simulate_learner
from benchmarks.workload import random_group
from rlray import Config
from rlray.buffer.messages import Lease
from rlray.cluster.links import RayObjects
from rlray.cluster.local import private_ray
from rlray.data.trajectory import Group
from rlray.generator.loop import Generator
from rlray.weights.buckets import Bucket, Weights
from rlray.weights.object_store import StoreReceiver, StoreSender
from rlray.weights.update import PolicyVersion, Probe

SLOTS = 32
GROUPS_PER_GENERATOR = 4
REPLY_SECONDS = 1.0
PAUSE_SECONDS = 0.05
STEP_SECONDS = 0.5


class TimedEngine:
    """Stands in for a VerifiedEngine and for the engine within it."""

    def __init__(self) -> None:
        self.engine = self
        self.version = 0
        self.held_seconds = 0.0
        self._slots = asyncio.Semaphore(SLOTS)
        self._paused_seconds = 0.0

    async def decode(self, seconds: float) -> None:
        """Takes a slot for that many seconds, not counting the pauses for updates."""
        async with self._slots:
            end = self._unpaused_time() + seconds
            while self._unpaused_time() < end:
                await asyncio.sleep(end - self._unpaused_time())

    async def update(self, buckets: Sequence[Bucket], version: int, probe: Probe | None, checksums: object) -> None:
        self._paused_seconds += PAUSE_SECONDS
        await asyncio.sleep(PAUSE_SECONDS)
        self.version = version

    async def load_own_files(self) -> None:
        """Returns at once, since this engine has no weights."""

    async def ping(self) -> None:
        """Returns at once, since this engine is never stuck."""

    def _unpaused_time(self) -> float:
        return time.monotonic() - self._paused_seconds


class TimedGroupRunner:
    """Stands in for a GroupRunner. A group's replies take from half to one and a half times REPLY_SECONDS."""

    def __init__(self, engine: TimedEngine) -> None:
        self._engine = engine
        self._group = random_group(0, 50_000)

    async def run(self, lease: Lease) -> Group:
        version = self._engine.version
        episodes = len(lease.seeds)
        durations = [REPLY_SECONDS * (0.5 + index / (episodes - 1)) for index in range(episodes)]
        await asyncio.gather(*(self._engine.decode(seconds) for seconds in durations))
        # All leases can use the same trajectories, because the generator packs them before anything else runs.
        for trajectory in self._group.trajectories:
            (segment,) = trajectory.segments
            segment.versions[segment.loss_mask] = version
        return dataclasses.replace(self._group, task_id=lease.task.id, id=lease.group_id, seconds={"generation": 0.0})


class SimulatedGenerator:
    """An actor that serves one measurement after another, because its imports take longer than a measurement."""

    async def start(self, name: str, config: Config, buffer: Any) -> None:
        engine: Any = TimedEngine()
        group_runner: Any = TimedGroupRunner(engine)
        receiver = StoreReceiver(RayObjects(), config.weights.deltas)
        generator = Generator(name, config, engine, group_runner, link_to(buffer, config), receiver)
        self._running = asyncio.create_task(generator.run())

    async def stop(self) -> None:
        self._running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._running


async def measure(folder: Path, actors: list[Any], steps: int) -> Rates:
    config = config_with_tasks(folder, GROUPS_PER_GENERATOR * len(actors))
    sender = StoreSender(RayObjects(), deltas=False)
    weights = Weights({"weight": torch.zeros(16)}, torch.float32, 64).stage()

    def send_weights(version: PolicyVersion) -> Any:
        return sender.send(version, weights, lasting=True).refs

    async with buffer_actor(config) as buffer:
        starts = [actor.start.remote(f"generator-{index}", config, buffer.handle) for index, actor in enumerate(actors)]
        await asyncio.gather(*starts)
        try:
            return await simulate_learner(buffer, config, steps, STEP_SECONDS, send_weights)
        finally:  # This also raises the error of a generator that has died.
            await asyncio.gather(*(actor.stop.remote() for actor in actors))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, private_ray(Path(folder), include_dashboard=False):
        actor_class: Any = ray.remote(num_cpus=0)(SimulatedGenerator)
        actors = [actor_class.remote() for _ in range(max(args.counts))]
        ray.get([actor.__ray_ready__.remote() for actor in actors])
        all_rates = [asyncio.run(measure(Path(folder), actors[:count], args.steps)) for count in args.counts]

    baseline = all_rates[0].trajectories_per_second / args.counts[0]
    rows = []
    for count, rates in zip(args.counts, all_rates, strict=True):
        efficiency = rates.trajectories_per_second / count / baseline
        rows.append({"simulated_generators": count} | rates._asdict() | {"efficiency": round(efficiency, 3)})
    publish("scaling (simulated)", rows, vars(args))


if __name__ == "__main__":
    main()
