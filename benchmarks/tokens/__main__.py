"""Host memory and CPU time per token, from the generators' results to the model's micro-batches and to Parquet.

    python -m benchmarks.tokens [--ranks 1 2 4 8] [--release-ranks 1 2 4 8] [--groups 64] [--tokens 8192]

It runs one step of the real learner loop and the real buffer, without a model: every micro-batch is built and then
dropped. The buffer and each rank are new processes. Calls to the buffer are pickled and sent over pipes in place of
Ray, and the ranks use gloo. The first release is taken from git, and runs on the same data.

Every figure is per token of the entire batch, and is that of the busiest rank or of the buffer's process:

    memory   peak resident bytes, above what the process held after a warm-up step with very short episodes
    cpu      microseconds of CPU time in all its threads
    fetched  bytes that the rank receives from the buffer
"""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.common import RELEASE_COMMIT, REPOSITORY, make_parser, publish, release_checkout
from benchmarks.tokens.workload import Workload


def measure_current(workload: Workload, rank_counts: list[int]) -> list[dict[str, Any]]:
    return _run_version("benchmarks.tokens.current", REPOSITORY, workload, rank_counts)


def measure_release(workload: Workload, rank_counts: list[int]) -> list[dict[str, Any]]:
    with release_checkout() as checkout:
        return _run_version("benchmarks.tokens.release", checkout, workload, rank_counts)


def _run_version(module: str, checkout: Path, workload: Workload, rank_counts: list[int]) -> list[dict[str, Any]]:
    """Runs one version's module in a process that imports rlray from `checkout`, and this package from here."""
    variables = os.environ | {"PYTHONPATH": str(REPOSITORY), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    job = json.dumps({"workload": dataclasses.asdict(workload), "rank_counts": rank_counts})
    output = subprocess.check_output([sys.executable, "-m", module, job], cwd=checkout, env=variables, text=True)
    rows: list[dict[str, Any]] = json.loads(output.splitlines()[-1])
    return rows


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--release-ranks", type=int, nargs="*", help="by default as --ranks; none leaves it out")
    parser.add_argument("--groups", type=int, default=Workload.groups)
    parser.add_argument("--group-size", type=int, default=Workload.group_size)
    parser.add_argument("--tokens", type=int, default=Workload.episode_tokens, help="in each episode; a multiple of 32")
    arguments = parser.parse_args()
    if arguments.tokens % 32:
        parser.error("--tokens should be a multiple of 32")
    workload = Workload(arguments.groups, arguments.group_size, arguments.tokens)
    release_ranks = arguments.ranks if arguments.release_ranks is None else arguments.release_ranks

    rows = [{"version": "current"} | row for row in measure_current(workload, arguments.ranks)]
    if release_ranks:
        rows += [{"version": "release"} | row for row in measure_release(workload, release_ranks)]
    publish("tokens", rows, dataclasses.asdict(workload) | {"release_commit": RELEASE_COMMIT})


if __name__ == "__main__":
    main()
