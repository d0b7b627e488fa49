"""Trained tokens per second on demonstrations: TRL's SFTTrainer, and then `rlray train` with its defaults.

    python -m benchmarks.demonstrations --data GSM8K.jsonl [--work gsm8k shared] [--steps 2] [--peer-batches 1 8]

gsm8k:   each question with its worked solution
shared:  the same, after a common system prompt of 256 tokens

A step has 8 rows, and the first step is not timed. Both systems train on the same rows in the same order, with the loss
on the assistant's tokens. TRL runs at each micro-batch size, since 1 has no padding and 8 has fewer passes.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset  # type: ignore[import-untyped]
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.common import publish
from benchmarks.peer import FAST_SETTINGS
from benchmarks.systems import NEVER, Row, read_lines, run_rlray, trained_rows, write_lines
from benchmarks.workload import parser_of
from rlray import Config
from rlray.config import with_settings
from rlray.models.hub import model_folder

ROWS_PER_STEP = 8
SYSTEM_TOKENS = 256


def make_rows(work: str, problems: list[Row], model: str) -> list[Row]:
    system = []
    if work == "shared":
        tokenizer = AutoTokenizer.from_pretrained(model)
        examples = "\n\n".join(f"{problem['question']}\n{problem['answer']}" for problem in problems[-8:])
        system = [{"role": "system", "content": tokenizer.decode(tokenizer.encode(examples)[:SYSTEM_TOKENS])}]
    return [
        {
            "prompt": [*system, {"role": "user", "content": problem["question"]}],
            "completion": [{"role": "assistant", "content": problem["answer"]}],
        }
        for problem in problems[:1024]
    ]


def peer_seconds(config: Config, rows: list[Row], micro_batch: int) -> float:
    """The time of all of TRL's steps but the first. It runs in a process of its own."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    step_ends = []

    class Timer(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            step_ends.append(time.monotonic())

    of_grpo = ("beta", "num_iterations", "disable_dropout")
    settings = SFTConfig(
        f"{config.output}-trl",
        **{key: value for key, value in FAST_SETTINGS.items() if key not in of_grpo},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=ROWS_PER_STEP // micro_batch,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=config.train.lr,
        max_grad_norm=0,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
    )
    SFTTrainer(config.model, settings, train_dataset=Dataset.from_list(rows), callbacks=[Timer()]).train()
    return step_ends[-1] - step_ends[0]


def measure(config: Config, peer_batches: list[int]) -> Row:
    steps = config.train.steps
    seconds = {}
    for micro_batch in peer_batches:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = trained_rows(config, range(1, steps + 1))
            seconds[f"trl, batch {micro_batch}"] = process.submit(peer_seconds, config, rows, micro_batch).result()
    fastest_peer = min(seconds.values())
    # It goes on past the timed steps, so that no final checkpoint falls among them.
    record = run_rlray(with_settings(config, {"train.steps": NEVER}), lambda rows: len(rows) >= steps)
    seconds["rlray"] = record.step_ends[steps] - record.step_ends[1]
    tokens = sum(row["trained_tokens"] for row in record.events[1:steps])
    rates = {name: round(tokens / value, 1) for name, value in seconds.items()}
    return rates | {"speedup": round(fastest_peer / seconds["rlray"], 2)}


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", nargs="+", choices=["gsm8k", "shared"], default=["gsm8k", "shared"])
    parser.add_argument("--steps", type=int, default=2, help="how many are timed")
    parser.add_argument("--peer-batches", nargs="+", type=int, default=[1, 8])
    arguments = parser.parse_args()
    model = str(model_folder(arguments.model))
    table = []
    for work in arguments.work:
        with tempfile.TemporaryDirectory() as folder:
            path = write_lines(Path(folder, "rows.jsonl"), make_rows(work, read_lines(arguments.data), model))
            settings = {
                "model": model,
                "output": Path(folder, "run"),
                "env": {"type": "demonstrations", "path": path},
                "train": {"steps": arguments.steps + 1, "groups_per_step": ROWS_PER_STEP},
                "checkpoint": {"every": NEVER},
                "recovery": {"max_restarts": 0, "stop_timeout": 1},
            }
            table.append({"work": work} | measure(Config.model_validate(settings), arguments.peer_batches))
    publish("demonstrations", table, vars(arguments))


if __name__ == "__main__":
    main()
