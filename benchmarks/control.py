"""Helpers for the benchmarks of the control plane: a real buffer actor, and a learner that only takes time."""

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
from rlray.buffer.messages import BatchPart
from rlray.buffer.service import BufferService
from rlray.cluster.links import BufferLink
from rlray.cluster.messages import ActorSpec
from rlray.cluster.ray_supervisor import RemoteActor
from rlray.cluster.roles import BufferActor
from rlray.learner.shares import split_into_calls
from rlray.store.run_folder import RunFolder
from rlray.weights.update import PolicyVersion, WeightUpdate

# Steps before the clock starts. The first generators to ask get entire early steps, which takes a few to even out.
WARM_UP_STEPS = 6
START_TIMEOUT = 300
STEP_TIMEOUT = 120


class RunningBuffer(NamedTuple):
    handle: Any
    process: psutil.Process


class Rates(NamedTuple):
    trajectories_per_second: float
    buffer_cpu_ms_per_group: float
    idle_cores: float


class _Clocks(NamedTuple):
    """Seconds of wall time, of the buffer's CPU time, and of the idle time of all cores."""

    wall: float
    buffer_cpu: float
    idle: float


def config_with_tasks(folder: Path, groups_per_step: int) -> Config:
    """Returns the config of a run that never reaches its last step, so its pipeline is as full at the end as before."""
    rows = [{"prompt": f"{index}. " + "text" * 100, "answer": "#### 1"} for index in range(1000)]
    path = folder / "tasks.jsonl"
    path.write_text("\n".join(json.dumps(row) for row in rows))
    env = {"path": str(path), "reward": "gsm8k"}
    train = {"steps": 10**6, "groups_per_step": groups_per_step}
    return config_of(MODEL, output=folder / "run", env=env, train=train)


def link_to(handle: Any, config: Config) -> BufferService:
    link = BufferLink(config.recovery.heartbeat_timeout)
    link.attach(handle)
    return link.service


@contextlib.asynccontextmanager
async def buffer_actor(config: Config) -> AsyncIterator[RunningBuffer]:
    """Starts the buffer's actor, and yields it once it has read the tasks."""
    actor = RemoteActor(BufferActor, ActorSpec("buffer", config, "train", 0, ""), {"num_cpus": 0}, pickles={})
    try:
        async with asyncio.timeout(START_TIMEOUT):
            pid = await _wait_until_ready(actor)
        yield RunningBuffer(actor.handle, psutil.Process(pid))
    finally:
        actor.kill()


async def _wait_until_ready(actor: RemoteActor) -> int:
    """Returns the actor's process id."""
    while True:
        poll = actor.poll()
        if poll.death or poll.returned:
            raise RuntimeError(f"The buffer did not start: {poll.death or poll.returned}")
        if poll.health and poll.health.state.ready:
            return poll.health.pid
        await asyncio.sleep(0.1)


async def simulate_learner(
    buffer: RunningBuffer, config: Config, steps: int, step_seconds: float, send_weights: Callable[[PolicyVersion], Any]
) -> Rates:
    """Takes each step's groups and tokens, sleeps in place of training, and publishes a version. It records no step.

    `send_weights` returns a version's weight refs, or None for no weights.
    """
    service = link_to(buffer.handle, config)
    folder = RunFolder(config.output)
    folder.begin_writing()
    await service.restore(None, False, folder.claim)
    await service.publish(WeightUpdate(PolicyVersion(0, 0), None), False)

    readings = []
    for step in range(1, WARM_UP_STEPS + steps + 1):
        async with asyncio.timeout(STEP_TIMEOUT):
            await _train(service, step, step_seconds / config.train.groups_per_step)
        await service.finish_step(step, step_seconds)
        if step in (WARM_UP_STEPS, WARM_UP_STEPS + steps):
            readings.append(_read_clocks(buffer.process))
        version = PolicyVersion(0, step)
        await service.publish(WeightUpdate(version, send_weights(version)), False)

    start, end = readings
    seconds = end.wall - start.wall
    groups = steps * config.train.groups_per_step
    return Rates(
        trajectories_per_second=round(groups * config.train.group_size / seconds, 1),
        buffer_cpu_ms_per_group=round(1000 * (end.buffer_cpu - start.buffer_cpu) / groups, 2),
        idle_cores=round((end.idle - start.idle) / seconds, 2),
    )


async def _train(service: BufferService, step: int, group_seconds: float) -> None:
    while True:
        part = (await service.next_groups(step)).part
        if part is None:
            continue
        await _fetch_tokens(service, part)
        await asyncio.sleep(group_seconds * len(part.groups))
        if part.is_last:
            return


async def _fetch_tokens(service: BufferService, part: BatchPart) -> None:
    """Fetches all tokens of some groups, as a single rank does."""
    episodes: list[tuple[int, int]] = []
    for group in part.groups:
        episodes.extend((group.id, index) for index in range(len(group.trajectories)))
    for episodes_of_call in split_into_calls(part, episodes):
        await service.tokens(episodes_of_call)


def _read_clocks(buffer: psutil.Process) -> _Clocks:
    cpu = buffer.cpu_times()
    return _Clocks(time.perf_counter(), cpu.user + cpu.system, psutil.cpu_times().idle)
