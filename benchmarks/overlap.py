"""How much of its time the learner trains, beside the first release: real Ray, a tiny model and an OpenEnv server.

    python -m benchmarks.overlap [--cases streaming pacing background] [--steps 20] [--width 256]

A step has 16 groups of 4, and episodes take a lognormal time. A short run without any delay first measures the
learner's step, which sets the delays:

streaming:   `max_staleness: 0`. A batch's slowest episode takes one step on average.
pacing:      `max_staleness: 4`. A batch's slowest episode takes half a step on average: the learner is slow.
background:  `max_staleness: 2`, and episodes take no time. Sending a version, writing a step's trajectories and
             writing a checkpoint, which is due every 5 steps, each take half a step longer.
"""

import functools
import random
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import REPOSITORY, make_parser, publish, release_checkout
from benchmarks.latency import SIGMA, WIDTH, configure, prepare
from benchmarks.systems import Row, measure_and_print, run_rlray
from rlray import Config

GROUPS = 16
GROUP_SIZE = 4
# Steps before the clock starts. The release needs five to reach a staleness of 4.
WARM_UP_STEPS = 6
TRIAL_STEPS = 3
SLOW_IO = Path(__file__).with_name("slow_io")


class Case(NamedTuple):
    """The times are in learner's steps."""

    max_staleness: int
    slowest_episode: float
    io_delay: float


CASES = {"streaming": Case(0, 1, 0), "pacing": Case(4, 0.5, 0), "background": Case(2, 0, 0.5)}


def slowest_over_median() -> float:
    """The mean time of a batch's slowest episode, where the median episode takes 1."""
    rng = random.Random(0)
    episodes = range(GROUPS * GROUP_SIZE)
    return statistics.fmean(max(rng.lognormvariate(0, SIGMA) for _ in episodes) for _ in range(2000))


def config_of(folder: Path, case: Case, median: float) -> Config:
    overrides = [f"train.groups_per_step={GROUPS}", f"train.group_size={GROUP_SIZE}"]
    if case.io_delay:
        overrides.append("checkpoint.every=5")
    return configure(folder, median, case.max_staleness, overrides, GROUP_SIZE)


def measure(config: Config, steps: int, variables: Mapping[str, str]) -> Row:
    last_step = WARM_UP_STEPS + steps
    record = run_rlray(config, lambda metrics: len(metrics) >= last_step, variables)
    rows = record.events[WARM_UP_STEPS:last_step]
    seconds = record.step_ends[last_step] - record.step_ends[WARM_UP_STEPS]
    return {
        "step_s": round(seconds / steps, 3),
        "train_s": round(statistics.fmean(row["train_seconds"] for row in rows), 3),
        "training": round(sum(row["train_seconds"] for row in rows) / seconds, 3),
        "waiting": round(sum(row["wait_seconds"] for row in rows) / seconds, 3),
        "staleness": round(statistics.fmean(row["staleness_mean"] for row in rows), 2),
    }


def compare(name: str, steps: int, scratch: Path, release: Path) -> list[Row]:
    case = CASES[name]
    trial = config_of(scratch / f"{name}-trial", case._replace(io_delay=0), median=0)
    step_seconds = measure(trial, TRIAL_STEPS, {"PYTHONPATH": str(release)})["train_s"]
    median = case.slowest_episode * step_seconds / slowest_over_median()
    rows = []
    for version, checkout in {"release": release, "current": REPOSITORY}.items():
        variables = {"PYTHONPATH": str(checkout)}
        if case.io_delay:
            variables = {"PYTHONPATH": f"{checkout}:{SLOW_IO}", "SLOW_IO_SECONDS": str(case.io_delay * step_seconds)}
        config = config_of(scratch / f"{name}-{version}", case, median)
        labels = {"case": name, "version": version, "trial_step_s": step_seconds}
        rows.append(measure_and_print(labels, functools.partial(measure, config, steps, variables)))
    if all("step_s" in row for row in rows):
        rows[1]["speedup"] = round(rows[0]["step_s"] / rows[1]["step_s"], 2)
    return rows


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=20, help="timed steps of each run")
    parser.add_argument("--width", type=int, default=WIDTH, help="the model's hidden size, a multiple of 64")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch, release_checkout() as release:
        prepare(Path(scratch), arguments.width)
        for name in arguments.cases:
            rows += compare(name, arguments.steps, Path(scratch), release)
    publish("overlap", rows, vars(arguments))


if __name__ == "__main__":
    main()
