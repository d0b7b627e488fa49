"""Drives the real supervisor, buffer and writer through seeded faults, with simulated actors and simulated storage.

    python -m benchmarks.simulation [--faults 100000] [--seed 0]

It then plants bugs, one at a time, and counts the faults until each is caught.
"""

import json
import time
from collections import Counter

from benchmarks.common import make_parser
from tests.simulation.planted import BUGS
from tests.simulation.run import simulate


def catch(bug: str, faults: int, seed: int) -> str:
    survived = 0
    try:
        with BUGS[bug]():
            for run in simulate(faults, seed):
                survived += run.faults.total()
    except AssertionError as error:
        return f"caught in {error}, after {survived} faults in earlier runs"
    raise SystemExit(f"The planted bug was not caught: {bug}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--faults", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    began = time.monotonic()
    faults: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    for run in simulate(arguments.faults, arguments.seed):
        faults += run.faults
        totals += Counter(runs=1, faults=run.faults.total(), overlapping=run.during_recovery, torn=run.storage.torn)
    summary = {**totals, "seconds": round(time.monotonic() - began), "by_kind": dict(sorted(faults.items()))}
    planted = {bug: catch(bug, arguments.faults, arguments.seed) for bug in BUGS}
    print(json.dumps(summary | {"planted_bugs": planted}, indent=1))


if __name__ == "__main__":
    main()
