"""Lets `benchmarks.chaos` strike in the middle of background work. Python runs this file in every process of the run.

If the file CHAOS_TRAPS/publish or CHAOS_TRAPS/checkpoint exists, the next actor to do that work renames the file to
`sprung`, and then stands still for a while.
"""

import contextlib
import os
import re
import sys
import time
from typing import Any

TRAPS = os.environ["CHAOS_TRAPS"]
HOLD_SECONDS = 3


def spring(name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.rename(f"{TRAPS}/{name}", f"{TRAPS}/sprung")
        time.sleep(HOLD_SECONDS)


def trap_checkpoints(event: str, arguments: tuple[Any, ...]) -> None:
    """Stops where a checkpoint has the model's files and lacks the ledger."""
    if event == "os.rename" and re.search(r"/\.step-\d+\.\w+/ledger\.json$", str(arguments[1])):
        spring("checkpoint")


def trap_publishing() -> None:
    import ray

    plain_put = ray.put

    def put(*arguments: Any, **options: Any) -> Any:
        spring("publish")
        return plain_put(*arguments, **options)

    ray.put = put


is_ray_worker = any(argument.endswith("default_worker.py") for argument in sys.orig_argv)
if is_ray_worker:
    sys.addaudithook(trap_checkpoints)
    trap_publishing()
