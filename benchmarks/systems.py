"""Runs rlray and TRL from one rlray config, each in a process tree of its own, and reads when things happened."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import yaml

from benchmarks.common import hardware, running
from rlray import Config
from rlray.config import DatasetConfig, load_config
from rlray.models.hub import model_folder
from rlray.store.checkpoints import step_name
from rlray.tasks.dataset import DatasetTasks

Row = dict[str, Any]
PEER = "trl"
REWARDS = Path(__file__).with_name("rewards.py")
NEVER = 10**6


@dataclass(frozen=True)
class Record:
    """When things happened in one system's run. All times are by `time.time()`."""

    began: float
    ready: float
    """When the first reply was asked for."""
    events: list[Row]
    """The end of each step and evaluation, with `kind`, `step` and `time`."""
    peak_gib: float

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
    if arguments.no_peer:
        return list(arguments.engines)
    return [PEER, *arguments.engines]


def use_device(device: str) -> None:
    """Gives every system the same single GPU, or none."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first if device == "cuda" else ""


def read_lines(path: Path) -> list[Row]:
    """Reads a JSON lines file, which may not exist yet, without a last line that is still being written."""
    if not path.exists():
        return []
    complete_lines = path.read_bytes().split(b"\n")[:-1]
    return [json.loads(line) for line in complete_lines]


def write_lines(path: Path, rows: Sequence[Row]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def make_config(folder: Path, system: str, settings: Row, overrides: Sequence[str]) -> Config:
    """Returns a config with 4 groups of 8 in a step. A restart would spoil the times, so a failure ends the run."""
    folder.mkdir()
    fixed = {
        "output": str(folder / "run"),
        "train": {"groups_per_step": 4, "group_size": 8} | settings["train"],
        "generators": {} if system == PEER else {"engine": system},
        "checkpoint": {"every": NEVER, "keep": 1, "keep_best": False},
        "recovery": {"max_restarts": 0, "stop_timeout": 1},
    }
    path = folder / "settings.yaml"
    path.write_text(yaml.safe_dump(settings | fixed))
    return load_config(str(path), overrides)


def trained_rows(config: Config, steps: range) -> list[Row]:
    """Returns the dataset's rows that rlray trains on in these steps, in its order."""
    assert isinstance(config.env, DatasetConfig) and config.env.path
    rows = read_lines(Path(config.env.path))
    tasks = DatasetTasks(config.env, config.seed)
    groups = config.train.groups_per_step
    group_ids = range((steps.start - 1) * groups, (steps.stop - 1) * groups)
    return [rows[int(tasks.task_at(group_id).id)] for group_id in group_ids]


def run_rlray(
    config: Config, enough: Callable[[list[Row]], object], variables: Mapping[str, str] | None = None
) -> Record:
    """Runs `rlray train` until its metrics so far are `enough`. PYTHONPATH in `variables` may pick the release."""
    output = Path(config.output)
    path = output.with_name("config.yaml")
    metrics = output / "metrics.jsonl"
    path.write_text(yaml.safe_dump(config.model_dump(mode="json", exclude_unset=True)))  # Each has its own defaults.
    command = [sys.executable, "-m", "rlray", "train", str(path)]
    with running(command, output.with_name("log"), variables, output.parent) as child:
        child.watch(lambda: enough(read_lines(metrics)))
    rows = read_lines(metrics)
    # `elapsed` counts from a moment that the run does not record. The last row was written when the file last changed.
    zero = metrics.stat().st_mtime - rows[-1]["elapsed"]
    first = output / "trajectories" / f"{step_name(1)}.parquet"
    ready = min(pq.read_table(first, columns=["started"])["started"].to_pylist())
    # A step's row is written later than the step ends. The first release wrote it at once.
    events = [row | {"time": row.get("finished", zero + row["elapsed"])} for row in rows]
    return Record(child.began, ready, events, child.peak_gib)


def run_peer(
    config: Config,
    rows: list[Row],
    micro_batch: int,
    overrides: Sequence[str],
    enough: Callable[[list[Row]], object] = lambda events: False,
    warm_up: bool = False,
) -> Record:
    """Has TRL train on the rows in order, with the config's hyperparameters. `warm_up` puts a very short step first."""
    assert isinstance(config.env, DatasetConfig)
    if warm_up:
        short_row = rows[0] | {"prompt": [{"role": "user", "content": "Hi"}]}
        rows = [short_row] * config.train.groups_per_step + rows
    held_out = []
    if config.env.eval_path:
        held_out = read_lines(Path(config.env.eval_path))[: config.eval.tasks]

    output = Path(config.output)
    events = output.with_name("events.jsonl")
    (reward,) = config.env.reward_functions
    steps = len(rows) // config.train.groups_per_step
    job = {
        "model": str(model_folder(config.model)),
        "settings": _peer_settings(config, steps, micro_batch, overrides),
        "rows": rows,
        "held_out": held_out,
        "eval_every": config.eval.every,
        "reward": reward.label,
        "reward_options": reward.options,
        "warm_up": warm_up,
        "events": str(events),
    }
    path = output.with_name("job.json")
    path.write_text(json.dumps(job))
    command = [sys.executable, "-m", "benchmarks.peer", str(path)]
    with running(command, output.with_name("log"), {"HF_HUB_DISABLE_TELEMETRY": "1"}) as child:
        child.watch(lambda: enough(read_lines(events)))
    ready, *rest = read_lines(events)
    return Record(child.began, ready["time"], rest, child.peak_gib)


def _peer_settings(config: Config, steps: int, micro_batch: int, overrides: Sequence[str]) -> Row:
    """Returns the arguments of TRL's GRPOConfig that match an rlray config."""
    train = config.train
    settings: Row = {
        "output_dir": str(config.output),
        "seed": config.seed,
        "shuffle_dataset": False,
        "max_steps": steps,
        "num_generations": train.group_size,
        "per_device_train_batch_size": micro_batch,
        "max_completion_length": config.sampling.max_tokens,
        "temperature": config.sampling.temperature,
        "loss_type": "dapo",  # TRL's name for the mean over a batch's tokens, as in rlray.
        "epsilon": config.loss.clip,
        "learning_rate": train.lr,
        "lr_scheduler_type": "constant",
        "max_grad_norm": train.max_grad_norm or 0,
        "bf16": config.precision.dtype == "bfloat16",
    }
    for override in overrides:
        key, value = override.split("=", 1)
        settings[key] = yaml.safe_load(value)
    replies = train.groups_per_step * train.group_size
    settings["gradient_accumulation_steps"] = replies // settings["per_device_train_batch_size"]
    return settings


def measure_and_print(labels: Row, measure: Callable[[], Row]) -> Row:
    """Measures one system, and prints its row at once. If it fails, the row says so and the other systems still run."""
    try:
        row = labels | measure()
    except subprocess.SubprocessError as error:
        print(error, file=sys.stderr)
        row = labels | {"failed": True}
    print(json.dumps(row), flush=True)
    return row
