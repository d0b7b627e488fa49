"""Wall time to a fixed held-out reward on single-turn sums: TRL's GRPOTrainer, and rlray on each engine.

    python -m benchmarks.learning [--seeds 0 1 2] [--engines ...] [--target 0.4] [--every 4] [--steps 32]

Both get the same tasks in the same order, the same hyperparameters, and the same greedy evaluation, at the start and
at intervals. TRL is on-policy, and rlray has its default loss and staleness. `--rlray train.max_staleness=0` makes it
on-policy too, and then the losses are the same.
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
    make_config,
    measure_and_print,
    run_peer,
    run_rlray,
    systems_of,
    trained_rows,
    use_device,
    write_lines,
)
from rlray import Config
from rlray.models.hub import model_folder

SYSTEM_PROMPT = "Reply with a number only. Do not use any words."
# The sequences are short enough for a whole batch in one pass.
PEER_MICRO_BATCH = 32


def make_sums() -> tuple[list[Row], list[Row]]:
    """Returns the rows for training and those for evaluation. A sum is held out in either order."""
    training = []
    held_out = []
    for a, b in itertools.product(range(1, 21), range(1, 10)):
        prompt = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": f"{a} + {b} = ?"}]
        row = {"prompt": prompt, "answer": a + b}
        if random.Random(f"{sorted((a, b))}").random() < 0.25:
            held_out.append(row)
        else:
            training.append(row)
    return training, held_out


def measure(system: str, config: Config, arguments: argparse.Namespace) -> Row:
    def first_at_target(events: list[Row]) -> Row | None:
        for event in events:
            if event["kind"] == "eval" and event["step"] > 0 and event["reward"] >= arguments.target:
                return event
        return None

    if system == PEER:
        rows = trained_rows(config, range(1, config.train.steps + 1))
        record = run_peer(config, rows, PEER_MICRO_BATCH, arguments.trl, first_at_target)
    else:
        record = run_rlray(config, first_at_target)
        shutil.rmtree(config.output)  # Its checkpoints would fill the disk.

    at_target = first_at_target(record.events)
    result: Row = {"reached": at_target is not None}
    if at_target is not None:
        result["step"] = at_target["step"]
        result["seconds"] = round(at_target["time"] - record.began, 1)
        result["without_startup_s"] = round(at_target["time"] - record.ready, 1)
    evaluations = [event for event in record.events if event["kind"] == "eval"]
    curve = [[event["step"], round(event["time"] - record.began), round(event["reward"], 2)] for event in evaluations]
    staleness = [event["staleness_mean"] for event in record.events if "staleness_mean" in event]
    return result | {
        "staleness": round(statistics.fmean(staleness or [0]), 2),
        "startup_s": round(record.ready - record.began, 1),
        "peak_gib": record.peak_gib,
        "step_seconds_reward": curve,
    }


def means(rows: list[Row], systems: list[str]) -> list[Row]:
    """Returns a row of means for each system that reached the target with every seed.

    Other systems get none, because leaving out their slowest seeds would flatter them.
    """
    mean_rows: dict[str, Row] = {}
    for system in systems:
        own_rows = [row for row in rows if row["system"] == system]
        if not all(row.get("reached") for row in own_rows):
            continue
        mean_rows[system] = {"system": system, "seed": "mean"}
        for key in ("step", "seconds", "without_startup_s"):
            mean_rows[system][key] = round(statistics.fmean(row[key] for row in own_rows), 1)

    if PEER in mean_rows:
        peer = mean_rows[PEER]
        for mean in mean_rows.values():
            mean["speedup"] = round(peer["seconds"] / mean["seconds"], 2)
            mean["speedup_without_startup"] = round(peer["without_startup_s"] / mean["without_startup_s"], 2)
    return list(mean_rows.values())


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--target", type=float, default=0.4, help="the mean held-out reward to reach")
    parser.add_argument("--every", type=int, default=4, help="steps between evaluations")
    parser.add_argument("--steps", type=int, default=32, help="steps after which a run is given up")
    add_arguments(parser)
    arguments = parser.parse_args()
    use_device(arguments.device)
    model_folder(arguments.model)  # Downloads the model now, so that no run's time includes that.
    training, held_out = make_sums()
    settings = {
        "model": arguments.model,
        "sampling": {"temperature": 1.0, "max_tokens": 8},
        "train": {"steps": arguments.steps, "lr": 2e-5, "max_grad_norm": 1.0},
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
            run_settings = settings | {"env": env, "seed": seed}
            config = make_config(Path(scratch, f"{system}-{seed}"), system, run_settings, arguments.rlray)
            labels = {"system": system, "seed": seed}
            rows.append(measure_and_print(labels, functools.partial(measure, system, config, arguments)))
    publish("learning", rows + means(rows, systems_of(arguments)), vars(arguments) | settings)


if __name__ == "__main__":
    main()
