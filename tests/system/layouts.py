"""A driver for test_nodes.py: places actors with the real supervisor, and prints where each one ended up.

The actors are stand-ins that do no work, because sixteen copies of torch would not fit the machine.
"""

import asyncio
import contextlib
import json
import os
import sys
import time

import ray

from rlray import Config, UserError
from rlray.cluster import ray_supervisor
from rlray.cluster.actor import Actor, State


class IdleActor(Actor):
    """Stands in for every role. It is ready at once."""

    def __init__(self, spec, *others):
        super().__init__(spec)

    async def address(self):
        pass

    async def set_receivers(self, generators):
        pass

    async def start_engine(self):
        pass

    async def _work(self):
        await asyncio.Event().wait()

    def _state(self):
        return State("idle", ready=True, checked=True)


def all_ready(members):
    has_generators = any(member.role == "generator" for member in members)
    return has_generators and all(member.ready for member in members)


def place(settings):
    """Starts the actors for these settings, and returns their entries in the status."""
    config = Config(model="m", output="o", env={"url": "http://127.0.0.1"}, **settings)
    with contextlib.closing(ray_supervisor.RaySupervisor(config, "train", "", [], print)) as run:
        run.start()
        deadline = time.monotonic() + 300
        while not all_ready(run.members):
            assert time.monotonic() < deadline, run.status()
            time.sleep(0.2)
            run.tick()
        return run.status()["actors"]


if __name__ == "__main__":
    ray_supervisor.BufferActor = IdleActor
    ray_supervisor.LearnerActor = IdleActor
    ray_supervisor.GeneratorActor = IdleActor
    ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False, logging_level="ERROR")
    results = {}
    for name, settings in json.loads(sys.argv[1]).items():
        try:
            results[name] = place(settings)
        except UserError as error:
            results[name] = str(error)
    print(json.dumps(results))
