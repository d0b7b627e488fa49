"""Runs rlray and TRL from one rlray config, each in a process tree of its own, and reads when things happened."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import yaml

from benchmarks.common import hardware, running
from rlray import Config
from rlray.config import load_config
from rlray.models.hub import model_folder
from rlray.store.checkpoints import step_name
from rlray.tasks.dataset import DatasetTasks

Row = dict[str, Any]
PEER = "trl"
REWARDS = Path(__file__).with_name("rewards.py")
NEVER = 10**6


@dataclass(frozen=True)
class Record:
    """All times are by `time.time()`."""

    began: float
    ready: float
    """When the first reply was asked for."""
    events: list[Row]
    """The end of each step and evaluation, with `kind`, `step` and `time`."""
    peak_gb: float

    @property
    def step_ends(self) -> dict[int, float]:
        return {0: self.ready} | {row["step"]: row["time"] for row in self.events if row["kind"] == "train"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    engines = ["transformers", "vllm"]
    parser.add_argument("--engines", nargs="*", choices=engines, default=engines)
    parser.add_argument("--no-peer", action="store_true", help="leave TRL out")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if hardware()["gpus"] else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rlray", nargs="+", default=[], metavar="KEY=VALUE", help="as in learner.cpus=4")
    parser.add_argument("--trl", nargs="+", default=[], metavar="KEY=VALUE", help="as in use_vllm=true")


def systems_of(arguments: argparse.Namespace) -> list[str]:
    return [PEER] * (not arguments.no_peer) + arguments.engines


def use_device(device: str) -> None:
    """Every system gets the same one GPU, or none."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first if device == "cuda" else ""


def read_lines(path: Path) -> list[Row]:
    """Without a last line that is still being written."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def write_lines(path: Path, rows: Sequence[Row]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def make_config(folder: Path, system: str, settings: Row, overrides: Sequence[str]) -> Config:
    """Steps have 4 groups of 8. A restart would spoil the times, so it ends the run."""
    folder.mkdir()
    fixed = {
        "output": str(folder / "run"),
        "train": {"groups_per_step": 4, "group_size": 8} | settings["train"],
        "generators": {} if system == PEER else {"engine": system},
        "checkpoint": {"every": NEVER, "keep": 1, "keep_best": False},
        "recovery": {"max_restarts": 0, "stop_timeout": 1},
    }
    (path := folder / "settings.yaml").write_text(yaml.safe_dump(settings | fixed))
    return load_config(str(path), overrides)


def drawn_rows(config: Config, steps: range) -> list[Row]:
    """The rows that rlray trains on in these steps, in its order."""
    rows, tasks = read_lines(Path(config.env.path)), DatasetTasks(config.env, config.seed)
    groups = config.train.groups_per_step
    return [rows[int(tasks.task_at((step - 1) * groups + place).id)] for step in steps for place in range(groups)]


def run_rlray(config: Config, enough: Callable[[list[Row]], object]) -> Record:
    """Runs `rlray train` until its metrics so far are `enough`."""
    output = Path(config.output)
    path, metrics = output.with_name("config.yaml"), output / "metrics.jsonl"
    path.write_text(yaml.safe_dump(config.to_dict()))
    with running([sys.executable, "-m", "rlray", "train", str(path)], output.with_name("log")) as child:
        child.watch(lambda: enough(read_lines(metrics)))
    rows = read_lines(metrics)
    # `elapsed` counts from a moment of the learner's own. The last row was written when the file last changed.
    zero = metrics.stat().st_mtime - rows[-1]["elapsed"]
    first = output / "trajectories" / f"{step_name(1)}.parquet"
    ready = min(pq.read_table(first, columns=["started"])["started"].to_pylist())
    return Record(child.began, ready, [row | {"time": zero + row["elapsed"]} for row in rows], child.peak_gb)


def run_peer(
    config: Config,
    rows: list[Row],
    micro_batch: int,
    overrides: Sequence[str],
    enough: Callable[[list[Row]], object] = lambda events: False,
    warm_up: bool = False,
) -> Record:
    """Trains on the rows in order, with the config's hyperparameters. `warm_up` puts a very short step first."""
    output, train, (reward,) = Path(config.output), config.train, config.env.reward_functions
    events, path = output.with_name("events.jsonl"), output.with_name("job.json")
    rows = [rows[0] | {"prompt": [{"role": "user", "content": "Hi"}]}] * (train.groups_per_step * warm_up) + rows
    settings = {
        "output_dir": str(output),
        "seed": config.seed,
        "shuffle_dataset": False,
        "max_steps": len(rows) // train.groups_per_step,
        "num_generations": train.group_size,
        "per_device_train_batch_size": micro_batch,
        "max_completion_length": config.sampling.max_tokens,
        "temperature": config.sampling.temperature,
        "loss_type": "dapo",  # Its name for the mean over a batch's tokens, which is rlray's `grpo`.
        "epsilon": config.loss.clip,
        "learning_rate": train.lr,
        "lr_scheduler_type": "constant",
        "max_grad_norm": train.max_grad_norm or 0,
        "bf16": config.precision.dtype == "bfloat16",
    } | {key: yaml.safe_load(value) for key, value in (override.split("=", 1) for override in overrides)}
    replies = train.groups_per_step * train.group_size
    job = {
        "model": str(model_folder(config.model)),
        "settings": settings | {"gradient_accumulation_steps": replies // settings["per_device_train_batch_size"]},
        "rows": rows,
        "held_out": read_lines(Path(config.env.eval_path))[: config.eval.tasks] if config.env.eval_path else [],
        "eval_every": config.eval.every,
        "reward": reward.label,
        "reward_options": reward.options,
        "warm_up": warm_up,
        "events": str(events),
    }
    path.write_text(json.dumps(job))
    command = ["env", "HF_HUB_DISABLE_TELEMETRY=1", sys.executable, "-m", "benchmarks.peer", str(path)]
    with running(command, output.with_name("log")) as child:
        child.watch(lambda: enough(read_lines(events)))
    ready, *rest = read_lines(events)
    return Record(child.began, ready["time"], rest, child.peak_gb)


def shown(labels: Row, measure: Callable[[], Row]) -> Row:
    """Prints a result as soon as it is known. A system that fails does not cost the others theirs."""
    try:
        row = labels | measure()
    except subprocess.SubprocessError as error:
        print(error, file=sys.stderr)
        row = labels | {"failed": True}
    print(json.dumps(row), flush=True)
    return row
