"""Injected delays for `benchmarks.overlap`. Python runs this file in every process that has its folder on its path.

Putting a bucket of weights in Ray's object store, writing a step's trajectories and writing a checkpoint each take
SLOW_IO_SECONDS longer. It knows none of rlray's names, so it slows every release alike.
"""

import os
import re
import sys
import time
from typing import Any

SECONDS = float(os.environ["SLOW_IO_SECONDS"])


def delay_files(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "os.rename" and re.search(r"/(trajectories|checkpoints)/step-\d+(\.parquet)?$", str(arguments[1])):
        time.sleep(SECONDS)


def delay_puts() -> None:
    import ray

    plain_put = ray.put

    def put(*arguments: Any, **options: Any) -> Any:
        time.sleep(SECONDS)
        return plain_put(*arguments, **options)

    ray.put = put


is_ray_worker = any(argument.endswith("default_worker.py") for argument in sys.orig_argv)
if is_ray_worker:
    sys.addaudithook(delay_files)
    delay_puts()
