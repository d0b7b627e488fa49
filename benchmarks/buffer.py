"""How many trajectories a second pass through the buffer's actor on Ray: leased, submitted and fetched.

    python -m benchmarks.buffer [--steps 60]

Each group is 8 trajectories of 2,000 tokens with their text, packed once beforehand. The generators and the learner
take no time, and are coroutines of this process that use the real link. In the first row each group costs a heartbeat
of its own, as when groups end one by one. No model is involved, and no step is recorded: `benchmarks.tokens` measures
the buffer's writer.
"""

import asyncio
import dataclasses
import pickle
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import make_parser, publish
from benchmarks.control import buffer_actor, config_with_tasks, link_to, simulate_learner
from benchmarks.workload import random_group
from rlray import Config
from rlray.buffer.messages import Heartbeat, LeaseId, Result, training_result
from rlray.buffer.service import BufferService
from rlray.cluster.local import private_ray


def copy_for_lease(pickled_result: bytes, group_id: int, version: int) -> Result:
    """Returns a result that shares no object with another, because pickle would send that only once in a call."""
    result = pickle.loads(pickled_result)
    result.packed.summary.id = group_id
    return dataclasses.replace(result, group_id=group_id, versions=(version, version))


async def simulate_generator(name: str, buffer: BufferService, pickled_result: bytes, capacity: int) -> None:
    """Returns a result for each lease with its next heartbeat, and serves each new version at once."""
    serving = None
    results: dict[LeaseId, Result] = {}
    while True:
        assignment, revision = await buffer.heartbeat(Heartbeat(name, serving, None, frozenset(), capacity), results)
        results = {}
        for lease in assignment.leases:
            assert serving is not None
            results[lease.id] = copy_for_lease(pickled_result, lease.group_id, serving.number)
        if assignment.weights:
            serving = assignment.weights.version
        elif not assignment.leases:
            await buffer.wait_for_change(revision)


async def measure(
    config: Config, pickled_result: bytes, generators: int, groups_per_heartbeat: int, steps: int
) -> dict[str, Any]:
    capacity = groups_per_heartbeat * config.train.group_size
    async with buffer_actor(config) as buffer, asyncio.TaskGroup() as tasks:
        service = link_to(buffer.handle, config)
        generator_tasks = []
        for index in range(generators):
            generator = simulate_generator(f"generator-{index}", service, pickled_result, capacity)
            generator_tasks.append(tasks.create_task(generator))
        rates = await simulate_learner(buffer, config, steps, step_seconds=0, send_weights=lambda version: None)
        for task in generator_tasks:
            task.cancel()
    return {"most_groups_per_heartbeat": groups_per_heartbeat} | rates._asdict()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--groups-per-step", type=int, default=64)
    parser.add_argument("--generators", type=int, default=16)
    args = parser.parse_args()
    group = random_group(0, vocab=50_000, size=8, prompt=200, reply=1800)
    pickled_result = pickle.dumps(training_result(group))
    rows = []
    with tempfile.TemporaryDirectory() as folder, private_ray(Path(folder), include_dashboard=False):
        config = config_with_tasks(Path(folder), args.groups_per_step)
        for groups_per_heartbeat in (1, 8):
            rows.append(asyncio.run(measure(config, pickled_result, args.generators, groups_per_heartbeat, args.steps)))
    publish("buffer", rows, vars(args) | {"group_bytes": len(pickled_result)})


if __name__ == "__main__":
    main()
