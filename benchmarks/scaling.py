"""Simulated: how throughput grows with the number of generator actors, when the model only takes time.

    python -m benchmarks.scaling [--counts 1 2 4 8 16] [--steps 10]

Real: Ray, the Generator class, the sealing of groups, the buffer's actor, its links and the object store's transport.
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
from benchmarks.control import Rates, buffer_actor, config_with_tasks, learn, link_to
from benchmarks.workload import random_group
from rlray import Config
from rlray.buffer.messages import Lease
from rlray.cluster.links import RayObjects
from rlray.cluster.local import private_ray
from rlray.data.trajectory import UNSAMPLED, Group
from rlray.generator.loop import Generator
from rlray.weights.buckets import Bucket, Weights
from rlray.weights.object_store import StoreReceiver, StoreSender
from rlray.weights.update import Probe

SLOTS, GROUPS_EACH = 32, 4
REPLY_SECONDS, PAUSE_SECONDS, STEP_SECONDS = 1.0, 0.05, 0.5


class TimedEngine:
    """Stands in for a ProvenEngine and the engine within it."""

    def __init__(self) -> None:
        self.engine, self._slots, self._paused = self, asyncio.Semaphore(SLOTS), 0.0
        self.version, self.held_seconds = 0, 0.0

    async def decode(self, seconds: float) -> None:
        async with self._slots:
            end = time.monotonic() - self._paused + seconds
            while (left := end + self._paused - time.monotonic()) > 0:
                await asyncio.sleep(left)

    async def update(self, buckets: Sequence[Bucket], version: int, probe: Probe | None) -> None:
        self._paused += PAUSE_SECONDS
        await asyncio.sleep(PAUSE_SECONDS)
        self.version = version

    async def ping(self) -> None:
        """It is never stuck."""


class TimedPlayer:
    def __init__(self, engine: TimedEngine) -> None:
        self._engine, self._group = engine, random_group(0, 50_000)

    async def run(self, lease: Lease) -> Group:
        plays, version = len(lease.seeds), self._engine.version
        await asyncio.gather(*(self._engine.decode(REPLY_SECONDS * (0.5 + i / (plays - 1))) for i in range(plays)))
        # One group serves all plays. The generator seals it before anything else runs.
        for play in self._group.trajectories:
            (segment,) = play.segments
            segment.versions = [version if sampled else UNSAMPLED for sampled in segment.loss_mask]
        return dataclasses.replace(self._group, task_id=lease.task.id, id=lease.group_id, seconds={"generation": 0.0})


@ray.remote(num_cpus=0)
class SimulatedGenerator:
    """It serves one measurement after another, because its imports take longer than they do."""

    async def start(self, name: str, config: Config, buffer: Any) -> None:
        engine, receiver = TimedEngine(), StoreReceiver(RayObjects(), config.weights.deltas)
        generator = Generator(name, config, engine, TimedPlayer(engine), link_to(buffer, config), receiver)
        self._running = asyncio.create_task(generator.run())

    async def stop(self) -> None:
        self._running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._running


async def measure(folder: Path, actors: list[Any], steps: int) -> Rates:
    config = config_with_tasks(folder, GROUPS_EACH * len(actors))
    sender, weights = StoreSender(RayObjects(), deltas=False), Weights({"weight": torch.zeros(16)}, torch.float32, 64)
    async with buffer_actor(config) as buffer:
        await asyncio.gather(*(a.start.remote(f"generator-{i}", config, buffer.handle) for i, a in enumerate(actors)))
        rates = await learn(buffer, config, steps, STEP_SECONDS, lambda at: sender.send(at, weights, True).refs)
        await asyncio.gather(*(actor.stop.remote() for actor in actors))
    return rates


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, private_ray(Path(folder), include_dashboard=False):
        actors = [SimulatedGenerator.remote() for _ in range(max(args.counts))]
        ray.get([actor.__ray_ready__.remote() for actor in actors])
        found = [(count, asyncio.run(measure(Path(folder), actors[:count], args.steps))) for count in args.counts]
    each = [rates.trajectories_per_second / count for count, rates in found]
    rows = [
        {"simulated_generators": count} | rates._asdict() | {"efficiency": round(rate / each[0], 3)}
        for (count, rates), rate in zip(found, each, strict=True)
    ]
    publish("scaling (simulated)", rows, vars(args))


if __name__ == "__main__":
    main()
