"""The manual's table of model families. Each is a tiny random model, saved as its real checkpoints are.

    python -m benchmarks.families [--families qwen3_5 gpt_oss ...] [--without-vllm]

gradient:  the relative error of the learner's gradient over branching episodes, against plain Transformers, in fp32
tokens:    the tokens computed for a prompt of 256 tokens with 8 replies of 16. Its tree has 376
speedup:   how many times as fast as the first release the learner trains that batch, on one core
vllm:      the largest gap between vLLM's log-probs and those of plain Transformers, after a weight update
export:    whether a trained model is exported with the input's architecture, tensor names and files
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.common import REPOSITORY, make_parser, publish, release_checkout
from benchmarks.families.steps import make_learner
from benchmarks.systems import Row
from tests.exports import export_problem
from tests.families import FAMILIES, branching_groups, gradient_error, make_family


def last_line_of(module: str, folders: Sequence[Path], checkout: Path) -> Any:
    """Runs a sibling module with the rlray of a checkout, on one core, and returns the JSON that it prints last."""
    command = [sys.executable, "-m", f"benchmarks.families.{module}", *map(str, folders)]
    variables = os.environ | {"PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"}
    finished = subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise subprocess.SubprocessError(finished.stderr[-5000:])
    return json.loads(finished.stdout.splitlines()[-1])


def speed_cells(current: Row, released: Row | None) -> Row:
    cells = {"tokens": int(current["tokens"]), "step_ms": round(1000 * current["seconds"], 1)}
    if released is None:
        return cells | {"release_tokens": "not loaded", "speedup": ""}
    speedup = released["seconds"] / current["seconds"]
    return cells | {"release_tokens": int(released["tokens"]), "speedup": round(speedup, 1)}


def vllm_cell(folder: Path) -> str:
    result = last_line_of("engine", [folder], REPOSITORY)
    return f"{result['gap']:.0e}" if "gap" in result else str(result["reason"])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES), metavar="FAMILY")
    parser.add_argument("--without-vllm", action="store_true", help="leave out vLLM, which takes most of the time")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch, release_checkout() as release:
        folders = [make_family(Path(scratch, "models", family), family) for family in arguments.families]
        released = last_line_of("steps", folders, release)
        current = last_line_of("steps", folders, REPOSITORY)
        for folder in folders:
            family = folder.name
            error = gradient_error(make_learner(folder), folder, branching_groups(folder))
            row = {"family": family, "gradient": f"{error:.0e}"} | speed_cells(current[family], released[family])
            if not arguments.without_vllm:
                row["vllm"] = vllm_cell(folder)
            row["export"] = export_problem(folder, Path(scratch, "runs", family)) or "ok"
            print(json.dumps(row), flush=True)
            rows.append(row)
    publish("families", rows, vars(arguments))


if __name__ == "__main__":
    main()
