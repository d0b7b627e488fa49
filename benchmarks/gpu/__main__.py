"""Checks rlray's CUDA paths against plain Transformers, and then measures the learner's speed and memory.

It needs one GPU, and no Ray, vLLM, network or model files. The exit status is 1 unless every part is ok. The
models are random, and take 4 GiB of temporary files. vLLM, NCCL, several ranks, compilation and NF4 are not covered.

The checks compare gradients, log-probs, weight updates, resuming and learning with bare Transformers in fp32. In bf16
they may be 3 times as far off as plain Transformers in bf16 is. A part also fails if rlray falls back from trees or
from flash attention.

The `speed-*` parts time whole steps in bf16, as the median of three, beside a padded baseline: Transformers under
autocast, with the same batch, optimizer and budget, but with a bf16 head and no entropy. TFLOP/s count each prompt
once, without padding or recomputation, on both sides. The gradients' norms should agree within a few percent.

For a machine without a network, download the wheels of benchmarks/gpu/requirements.txt as that file says.
"""

import argparse
import dataclasses
import fnmatch
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.parts import PARTS, Part, Setup

# Leaves half a minute of eight for ending the worker and removing its files.
DEADLINE_SECONDS = 450
# With --small, each part's time limit is this many times longer, since a CPU may be shared with other tests.
SMALL_PATIENCE = 5
# The modules of requirements.txt, and those that it expects the machine to have.
LISTED_MODULES = (
    "annotated_types",
    "docstring_parser",
    "pydantic",
    "pydantic_core",
    "pyvers",
    "tensordict",
    "typing_inspection",
    "websockets",
)
EXPECTED_MODULES = ("cloudpickle", "peft", "psutil", "pyarrow", "requests", "torch", "transformers")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--small", action="store_true", help="run the same code on the CPU, with tiny sizes")
    parser.add_argument("--only", nargs="+", metavar="PATTERN", help="run the parts whose names contain a pattern")
    parser.add_argument("--list", action="store_true", help="print the parts' names, and run nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, after every part")
    parser.add_argument("--deadline", type=float, default=DEADLINE_SECONDS, metavar="SECONDS", help="for the whole run")
    return parser.parse_args()


def select_parts(patterns: Sequence[str] | None) -> list[Part]:
    """The parts that match a pattern, which may have wildcards, in their usual order."""
    if patterns is None:
        return PARTS
    names = [part.name for part in PARTS]
    selected = set()
    for pattern in patterns:
        matches = fnmatch.filter(names, f"*{pattern}*")
        if not matches:
            sys.exit(f"No part's name contains {pattern!r}. --list prints the names.")
        selected.update(matches)
    return [part for part in PARTS if part.name in selected]


def require_packages() -> None:
    missing = [name for name in EXPECTED_MODULES if importlib.util.find_spec(name) is None]
    if missing:
        sys.exit(f"The GPU check needs {', '.join(missing)}. Run: pip install {' '.join(missing)}")
    missing = [name for name in LISTED_MODULES if importlib.util.find_spec(name) is None]
    if missing:
        sys.exit(
            f"The GPU check needs {', '.join(missing)}. Run: pip install --no-deps -r benchmarks/gpu/requirements.txt "
            "(without a network, see docs/performance.md)"
        )


def run(parts: Sequence[Part], arguments: argparse.Namespace) -> bool:
    """Runs the parts and prints their results. Returns whether all are ok."""
    began = time.monotonic()
    # These come after `require_packages`, which has a better message for one that is missing.
    import torch

    from benchmarks.gpu import report, runner

    if not arguments.small and not torch.cuda.is_available():
        sys.exit(f"The GPU check needs a GPU, and torch {torch.__version__} finds none. --small runs it on the CPU.")
    machine = report.describe_machine(arguments.small)
    print(report.machine_line(machine), flush=True)

    results = []
    with tempfile.TemporaryDirectory(prefix="rlray-gpu-", ignore_cleanup_errors=True) as scratch:
        setup = Setup(arguments.small, Path(scratch))
        for result in runner.run_parts(parts, setup, began + arguments.deadline):
            results.append(result)
            print(report.progress_lines(result), flush=True)
            if arguments.json:
                report.write_json(arguments.json, results, machine, arguments.small)
    print()
    print(report.summary(results, machine, time.monotonic() - began))
    return all(result.status == "ok" for result in results)


def main() -> None:
    arguments = parse_arguments()
    parts = select_parts(arguments.only)
    if arguments.list:
        print("\n".join(part.name for part in parts))
        return
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        sys.exit(f"--json should name a file in a folder that exists, not {arguments.json}")
    require_packages()

    # The worker process inherits these.
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if arguments.small:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tensors this small gain nothing from more.
        parts = [dataclasses.replace(part, seconds=SMALL_PATIENCE * part.seconds) for part in parts]
    if not run(parts, arguments):
        sys.exit(1)


if __name__ == "__main__":
    main()
