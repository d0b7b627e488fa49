"""The trackers, TensorBoard and Weights & Biases, and what they have in common.

feeds.py runs in the driver, and starts a worker.py for each tracker. That writes through events.py or wandb_run.py.
"""

from typing import Any

# A line of metrics.jsonl.
Row = dict[str, Any]
# What the trackers keep in the run's folder.
TENSORBOARD_FOLDER = "tensorboard"
WANDB_JOURNAL = "wandb.json"


def scalars(row: Row) -> dict[str, float]:
    """A row's numbers, each named with the prefix `train/` or `eval/`."""
    prefix = row["kind"] + "/"
    return {
        prefix + key.removeprefix(prefix): value
        for key, value in row.items()
        if isinstance(value, int | float) and key not in ("step", "started")
    }
