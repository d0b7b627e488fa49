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
from rlray.cluster import supervisor
from rlray.cluster.actor import Actor, State


class Idle(Actor):
    def __init__(self, spec, *others):
        super().__init__(spec)

    async def address(self):
        pass

    async def meet(self, generators):
        pass

    async def load(self):
        pass

    async def _work(self):
        await asyncio.Event().wait()

    def _state(self):
        return State("idle", ready=True, checked=True)


def place(settings):
    config = Config(model="m", output="o", env={"url": "http://127.0.0.1"}, **settings)
    with contextlib.closing(supervisor.Supervisor(config, "train", "", [], print)) as run:
        run.start()
        deadline = time.monotonic() + 300
        while not (run.members[-1].role == "generator" and all(member.ready for member in run.members)):
            assert time.monotonic() < deadline, run.status()
            time.sleep(0.2)
            run.tick()
        return run.status()["actors"]


if __name__ == "__main__":
    supervisor.BufferActor = supervisor.LearnerActor = supervisor.GeneratorActor = Idle
    ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False, logging_level="ERROR")
    results = {}
    for name, settings in json.loads(sys.argv[1]).items():
        try:
            results[name] = place(settings)
        except UserError as error:
            results[name] = str(error)
    print(json.dumps(results))
