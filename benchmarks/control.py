"""For the benchmarks of the control plane: a real buffer actor, and a learner that only takes time."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.workload import MODEL, config_of
from rlray import Config
from rlray.buffer.messages import BufferState
from rlray.cluster.actor import ActorSpec
from rlray.cluster.links import BufferLink
from rlray.cluster.member import Member
from rlray.cluster.roles import BufferActor
from rlray.weights.update import PolicyVersion, WeightUpdate

# Steps before the clock starts. The first to ask get whole early steps, and that takes a few to even out.
WARM_UP = 6
STEP_TIMEOUT = 120


class Rates(NamedTuple):
    trajectories_per_second: float
    buffer_cpu_ms_per_group: float
    idle_cores: float


def config_with_tasks(folder: Path, groups_per_step: int) -> Config:
    """The run never reaches its last step, so the pipeline is as full at the end as at the start."""
    rows = ({"prompt": f"{index}. " + "text" * 100, "answer": "#### 1"} for index in range(1000))
    (path := folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    env = {"path": str(path), "reward": "gsm8k"}
    return config_of(MODEL, env=env, train={"steps": 10**6, "groups_per_step": groups_per_step})


def link_to(handle: Any, config: Config) -> BufferLink:
    link = BufferLink(config.recovery.heartbeat_timeout)
    link.attach(handle)
    return link


@contextlib.asynccontextmanager
async def buffer_actor(config: Config) -> AsyncIterator[Member]:
    buffer = Member(BufferActor, "buffer", ActorSpec("buffer", config, "train", 0, ""), {"num_cpus": 0})
    try:
        while not buffer.ready:
            await asyncio.sleep(0.1)
            buffer.poll()
            if buffer.exit:
                raise RuntimeError("The buffer did not start") from buffer.exit.error
        yield buffer
    finally:
        buffer.kill()


async def learn(
    buffer: Member, config: Config, steps: int, step_seconds: float, parcel_of: Callable[[PolicyVersion], Any]
) -> Rates:
    """Collects each batch, sleeps in place of a step, and publishes a version."""
    assert buffer.health is not None
    link, process, marks = link_to(buffer.handle, config), psutil.Process(buffer.health.pid), []
    await link.restore(BufferState(), branch=False)
    await link.publish(WeightUpdate(PolicyVersion(0, 0), None), evaluate=False)
    for step in range(1, WARM_UP + steps + 1):
        async with asyncio.timeout(STEP_TIMEOUT):
            while (batch := (await link.collect(step)).batch) is None:
                pass
        assert len(batch.results) == config.train.groups_per_step
        if step in (WARM_UP, WARM_UP + steps):
            marks.append((time.perf_counter(), sum(process.cpu_times()[:2]), psutil.cpu_times().idle))
        await asyncio.sleep(step_seconds)
        await link.publish(WeightUpdate(PolicyVersion(0, step), parcel_of(PolicyVersion(0, step))), evaluate=False)
    seconds, cpu, idle = (end - start for start, end in zip(*marks, strict=True))
    groups = steps * config.train.groups_per_step
    rate = groups * config.train.group_size / seconds
    return Rates(round(rate, 1), round(1000 * cpu / groups, 2), round(idle / seconds, 2))
