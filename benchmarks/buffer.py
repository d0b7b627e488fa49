"""How many trajectories a second pass through the buffer's actor on Ray: leased, submitted and collected.

    python -m benchmarks.buffer [--steps 60]

Each group is 8 trajectories of 2,000 tokens with their text, sealed once beforehand. The generators and the learner
take no time, and are coroutines of this process that use the real link. In the first row each group costs a check-in
of its own, as when groups end one by one.
The buffer never opens a group, so no model is involved.
"""

import asyncio
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import make_parser, publish
from benchmarks.control import buffer_actor, config_with_tasks, learn, link_to
from benchmarks.workload import random_group
from rlray import Config
from rlray.buffer.messages import BufferClient, Heartbeat, Result, training_result
from rlray.cluster.local import private_ray


def played(result: Result, draw: int, version: int) -> Result:
    """With bytes of its own: pickle would send the same object only once in a call."""
    return dataclasses.replace(
        result, group_id=draw, versions=(version, version), group=bytes(memoryview(result.group))
    )


async def feed(name: str, buffer: BufferClient, result: Result, room: int) -> None:
    serving, results = None, {}
    while True:
        orders, revision = await buffer.heartbeat(Heartbeat(name, serving, None, frozenset(), room), results)
        results = {lease.id: played(result, lease.group_id, serving.number) for lease in orders.leases}
        if orders.weights:
            serving = orders.weights.version
        elif not orders.leases:
            await buffer.changed(revision)


async def measure(config: Config, result: Result, generators: int, groups: int, steps: int) -> dict[str, Any]:
    async with buffer_actor(config) as buffer, asyncio.TaskGroup() as tasks:
        link, room = link_to(buffer.handle, config), groups * config.train.group_size
        feeds = [tasks.create_task(feed(f"generator-{index}", link, result, room)) for index in range(generators)]
        rates = await learn(buffer, config, steps, 0, lambda stamp: None)
        for task in feeds:
            task.cancel()
    return {"most_groups_per_check_in": groups} | rates._asdict()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--groups-per-step", type=int, default=64)
    parser.add_argument("--generators", type=int, default=16)
    args = parser.parse_args()
    result = training_result(random_group(0, 50_000, 8, 200, 1800))
    with tempfile.TemporaryDirectory() as folder, private_ray(Path(folder), include_dashboard=False):
        config = config_with_tasks(Path(folder), args.groups_per_step)
        rows = [asyncio.run(measure(config, result, args.generators, groups, args.steps)) for groups in (1, 8)]
    publish("buffer", rows, vars(args) | {"group_bytes": len(result.group)})


if __name__ == "__main__":
    main()
