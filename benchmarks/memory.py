"""Follows the memory of each actor and of the object store over a long run of a tiny model.

    python -m benchmarks.memory [--steps 500]

Prints the peak in MiB over each fifth of the run: unique set size for processes, bytes in use for the object store.
"""

import contextlib
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from benchmarks.common import make_parser
from rlray import Config
from rlray.cluster.local import private_ray
from tests import runs
from tests.system.drivers import Threaded
from tests.tiny import make_model


def make_config(scratch: Path, steps: int) -> Config:
    settings = {
        "model": make_model(scratch / "model"),
        "output": scratch / "run",
        "env": {"server": str(runs.GAMES)},
        "sampling": {"max_tokens": 8},
        "train": {"steps": steps, "groups_per_step": 2, "group_size": 4, "lr": 1e-5},
        "eval": {"tasks": 4},
        "generators": {"count": 2},
    }
    return Config.model_validate(settings)


def bytes_in_use(actors: list[dict[str, Any]], ray_state: Any) -> dict[str, int]:
    """Returns the memory of the object store, of each actor and of this process, which is the driver."""
    used = {"object store": get_memory_info_reply(ray_state).store_stats.object_store_bytes_used}
    for actor in actors:
        with contextlib.suppress(psutil.NoSuchProcess):
            used[actor["name"]] = psutil.Process(actor["pid"]).memory_full_info().uss
    used["driver"] = psutil.Process().memory_full_info().uss
    return used


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    peaks: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * 5)
    with tempfile.TemporaryDirectory() as scratch, private_ray(Path(scratch, "logs"), include_dashboard=False):
        config = make_config(Path(scratch), steps)
        run = Threaded(config)
        ray_state = get_state_from_address(ray.get_runtime_context().gcs_address)
        while not run.ended():
            time.sleep(1)
            status = run.status()
            if not 0 < status["step"] < steps:
                continue
            fifth = 5 * status["step"] // steps
            for part, size in bytes_in_use(status["actors"], ray_state).items():
                peaks[part][fifth] = max(peaks[part][fifth], round(size / 2**20, 1))
        run.finish()
        runs.assert_accounted(config)
    for part, values in peaks.items():
        print(json.dumps({"part": part, "peak_mib_by_fifth": values}))


if __name__ == "__main__":
    main()
