"""Wall time to a fixed held-out reward on single-turn sums: TRL's GRPOTrainer, and rlray on each engine.

    python -m benchmarks.learning [--seeds 0 1 2] [--engines ...] [--target 0.4] [--every 4] [--steps 32]

Both get the same tasks in the same order, the same loss and hyperparameters, and the same greedy evaluation, at the
start and at intervals. Both are on-policy, unless `--rlray train.max_staleness=1` says otherwise.
The clock stops when an evaluation at or above the target is recorded, and so does the run.
"""

import argparse
import functools
import itertools
import random
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import make_parser, publish
from benchmarks.systems import (
    PEER,
    REWARDS,
    Row,
    add_arguments,
    drawn_rows,
    make_config,
    run_peer,
    run_rlray,
    shown,
    systems_of,
    use_device,
    write_lines,
)
from rlray import Config
from rlray.models.hub import model_folder

SYSTEM_PROMPT = "Reply with a number only. Do not use any words."
# The sequences are short enough for a whole batch in one pass.
PEER_MICRO_BATCH = 32
TIMES = ("seconds", "without_startup_s")


def make_sums() -> tuple[list[Row], list[Row]]:
    """For training and for evaluation. A sum is held out in either order."""
    training, held_out = [], []
    for a, b in itertools.product(range(1, 21), range(1, 10)):
        prompt = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": f"{a} + {b} = ?"}]
        held = random.Random(f"{sorted((a, b))}").random() < 0.25
        (held_out if held else training).append({"prompt": prompt, "answer": a + b})
    return training, held_out


def measure(system: str, config: Config, arguments: argparse.Namespace) -> Row:
    def reached(events: list[Row]) -> Row | None:
        evaluations = (row for row in events if row["kind"] == "eval" and row["step"])
        return next((row for row in evaluations if row["reward"] >= arguments.target), None)

    if system == PEER:
        rows = drawn_rows(config, range(1, config.train.steps + 1))
        record = run_peer(config, rows, PEER_MICRO_BATCH, arguments.trl, reached)
    else:
        record = run_rlray(config, reached)
        shutil.rmtree(config.output)  # Its checkpoints would fill the disk.
    figures = {}
    if hit := reached(record.events):
        times = (round(hit["time"] - start, 1) for start in (record.began, record.ready))
        figures = {"step": hit["step"], **dict(zip(TIMES, times, strict=True))}
    evaluations = (row for row in record.events if row["kind"] == "eval")
    return {
        "reached": hit is not None,
        **figures,
        "startup_s": round(record.ready - record.began, 1),
        "peak_gb": record.peak_gb,
        "step_seconds_reward": [
            [row["step"], round(row["time"] - record.began), round(row["reward"], 2)] for row in evaluations
        ],
    }


def means(rows: list[Row], systems: list[str]) -> list[Row]:
    """Only for a system that reached the target with every seed: leaving out its slowest would flatter it."""
    found = {}
    for system in systems:
        own = [row for row in rows if row["system"] == system]
        if all(row.get("reached") for row in own):
            found[system] = {key: round(statistics.fmean(row[key] for row in own), 1) for key in ("step", *TIMES)}
    for mean in found.values() if PEER in found else ():
        for name, key in zip(("speedup", "speedup_without_startup"), TIMES, strict=True):
            mean[name] = round(found[PEER][key] / mean[key], 2)
    return [{"system": system, "seed": "mean"} | mean for system, mean in found.items()]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--target", type=float, default=0.4, help="the mean held-out reward to reach")
    parser.add_argument("--every", type=int, default=4, help="steps between evaluations")
    parser.add_argument("--steps", type=int, default=32, help="steps after which a run is given up")
    add_arguments(parser)
    arguments = parser.parse_args()
    use_device(arguments.device)
    model_folder(arguments.model)  # So that no run's time holds the download.
    training, held_out = make_sums()
    settings = {
        "model": arguments.model,
        "sampling": {"temperature": 1.0, "max_tokens": 8},
        "train": {"steps": arguments.steps, "max_staleness": 0, "lr": 2e-5, "max_grad_norm": 1.0},
        "eval": {"every": arguments.every, "tasks": len(held_out), "sampling": {"temperature": 0}},
        "precision": {"dtype": arguments.dtype},
    }
    with tempfile.TemporaryDirectory() as scratch:
        env = {
            "path": write_lines(Path(scratch, "training.jsonl"), training),
            "eval_path": write_lines(Path(scratch, "held_out.jsonl"), held_out),
            "reward": f"{REWARDS}:sums",
        }
        rows = []
        for seed, system in itertools.product(arguments.seeds, systems_of(arguments)):
            own = settings | {"env": env, "seed": seed}
            config = make_config(Path(scratch, f"{system}-{seed}"), system, own, arguments.rlray)
            rows.append(shown({"system": system, "seed": seed}, functools.partial(measure, system, config, arguments)))
    publish("learning", rows + means(rows, systems_of(arguments)), vars(arguments) | settings)


if __name__ == "__main__":
    main()
