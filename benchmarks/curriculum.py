"""The episodes that a tiny model needs to reach a reward, under uniform draws and under the difficulty curriculum.

    python -m benchmarks.curriculum [--seeds 5]

Of 200 tasks, 80 count as solved and 80 as hopeless: their reward is 1 or 0 whatever the reply. The other 40 are the
`classes` of `benchmarks.losses`, at its rate, batch and target. The real buffer, generator and learner run in one
process, with the default staleness and curriculum. The reward is evaluated on the tasks that can be learned.
"""

import asyncio
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig

from benchmarks.common import make_parser, publish
from benchmarks.systems import NEVER, REWARDS, Row, measure_and_print, write_lines
from rlray import Config
from tests import runs
from tests.tiny import SIZES, make_model

TARGET = 0.6
MAX_STEPS = 400
CLASSES = 4
FIXED_REWARDS = [None, 1.0, 1.0, 0.0, 0.0]


def make_rows() -> list[Row]:
    """A task's prompt is one token, which is different for each class of each kind."""
    rows = []
    for number in range(200):
        kind, symbol = number % len(FIXED_REWARDS), number % CLASSES
        prompt = [1, 10 + CLASSES * kind + symbol]
        rows.append({"prompt": prompt, "number": number, "symbol": symbol, "fixed": FIXED_REWARDS[kind]})
    return rows


def episodes_to_target(folder: Path, curriculum: str, seed: int) -> Row:
    rows = make_rows()
    learnable = [row for row in rows if row["fixed"] is None]
    settings = {
        "model": folder / "model",
        "output": folder / f"{curriculum}-{seed}",
        "seed": seed,
        "env": {
            "path": write_lines(folder / "rows.jsonl", rows),
            "eval_path": write_lines(folder / "learnable.jsonl", learnable),
            "reward": f"{REWARDS}:classes",
            "reward_workers": 1,
        },
        "curriculum": {"type": curriculum},
        "sampling": {"max_tokens": 4},
        "train": {"steps": MAX_STEPS, "groups_per_step": 4, "group_size": 8, "lr": 5e-3},
        "eval": {"every": 4, "samples": 16},
        "checkpoint": {"every": NEVER},
    }
    config = Config.model_validate(settings)
    loops: list[Any] = []
    reached = []

    def watch(row: Row) -> None:
        if row["kind"] == "eval" and row["reward"] >= TARGET:
            reached.append(row["step"])
            loops[0].stop()

    asyncio.run(runs.train(config, watch, loops.append))
    steps = min(reached, default=MAX_STEPS)
    flat_share = statistics.fmean(row["flat_share"] for row in runs.metrics(config)[:steps])
    episodes = steps * config.train.groups_per_step * config.train.group_size
    return {"episodes": episodes, "reached": bool(reached), "flat_share": round(flat_share, 2)}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    table = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_model(folder / "model", LlamaConfig(**SIZES | {"hidden_size": 64, "head_dim": 32}))
        for curriculum in ("uniform", "difficulty"):
            results = [
                measure_and_print({"seed": seed}, partial(episodes_to_target, folder, curriculum, seed))
                for seed in range(arguments.seeds)
            ]
            episodes = [result["episodes"] for result in results]
            table.append(
                {
                    "curriculum": curriculum,
                    "mean_episodes": statistics.fmean(episodes),
                    "range": f"{min(episodes)} to {max(episodes)}",
                    "reached": sum(result["reached"] for result in results),
                    "flat_share": round(statistics.fmean(result["flat_share"] for result in results), 2),
                }
            )
    publish("curriculum", table, vars(arguments))


if __name__ == "__main__":
    main()
