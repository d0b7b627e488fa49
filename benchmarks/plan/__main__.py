"""The learner's peak memory as `rlray plan` gives it, against the learner itself. It should be within 15%.

    python -m benchmarks.plan [real|fake] [--only PATTERN]

`real` trains small random models on the CPU, and measures the process's resident memory. `fake` runs the learner at the
sizes of published models, on tensors that have no values, and counts their bytes. Each case has a process of its own.
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.common import make_parser, publish
from benchmarks.plan import fake, real
from benchmarks.plan.cases import FAKE, REAL, Case
from rlray.models.footprint import model_sizes
from rlray.planning.learner_memory import learner_memory
from tests.real_models import write_config

TOLERANCE = 0.15


def compare(method: str, case: Case) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        if method == "real":
            measured = real.measure(case, real.write_model(folder, case.model))
        else:
            write_config(folder, case.model)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                measured = pool.submit(fake.measure, case, folder).result()
        config = case.config(str(folder))
        planned = learner_memory(config, model_sizes(config), case.tokens, on_gpu=method == "fake").peak
    error = planned / measured - 1
    figures = {"measured_gib": round(measured / 2**30, 3), "plan_gib": round(planned / 2**30, 3)}
    return {"method": method} | case.row() | figures | {"error": f"{error:+.1%}", "ok": abs(error) <= TOLERANCE}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("method", nargs="?", choices=["real", "fake"], help="by default both")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the cases whose model's name contains it")
    args = parser.parse_args()
    rows = []
    for method, cases in (("real", REAL), ("fake", FAKE)):
        for case in cases:
            if args.method in (None, method) and args.only in case.model:
                rows.append(compare(method, case))
                print(rows[-1], file=sys.stderr, flush=True)
    publish("plan", rows, vars(args) | {"tolerance": TOLERANCE})
    sys.exit(0 if all(row["ok"] for row in rows) else 1)


if __name__ == "__main__":
    main()
