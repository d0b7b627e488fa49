"""Trained completion tokens per second, in a window of steps that gains nothing from work done before it.

rlray generates up to `max_staleness` batches ahead of its learner. A window that starts with those ready and ends
without them would count tokens that it did not generate. So the run has no last step, and is stopped after the window.
The batches generated ahead are measured at both ends, and a window that generated fewer batches than it trained is
credited only with that many.
"""

import statistics
from collections.abc import Mapping
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.systems import NEVER, REWARDS, Record, Row, read_lines, run_rlray
from rlray import Config
from rlray.config import RewardSettings
from rlray.store.checkpoints import step_name


def steady_settings(folder: Path, env: Row, max_staleness: int, group_size: int = 8) -> Row:
    """Returns the settings of an endless run. Its learning rate is too low to change the replies, at the same cost."""
    reward = {"function": f"{REWARDS}:by_index", "options": {"size": group_size, "log": str(folder / "groups.jsonl")}}
    return {
        "env": env | {"reward": [reward]},
        "train": {"steps": NEVER, "max_staleness": max_staleness, "lr": 1e-8},
        "eval": {"tasks": 0},
    }


def finished_groups(config: Config) -> list[Row]:
    """Returns the `step`, `time` and `tokens` of each group that the reward function has logged so far."""
    assert isinstance(config.env, RewardSettings)
    (reward,) = config.env.reward_functions
    return read_lines(Path(str(reward.options["log"])))


def run_past(config: Config, last_step: int, variables: Mapping[str, str] | None = None) -> Record:
    """Runs until all groups that were in flight at the end of `last_step` have been recorded."""
    return run_rlray(config, lambda metrics: len(metrics) >= last_step + config.train.max_staleness, variables)


def batches_ahead(config: Config, step_ends: dict[int, float], step: int) -> float:
    """Returns how many later batches had been generated at the end of `step`.

    A group in flight counts by the share of its time that had passed.
    """
    now = step_ends[step]
    episodes = 0.0
    for later in range(step + 1, step + 1 + config.train.max_staleness):
        file = Path(config.output, "trajectories", f"{step_name(later)}.parquet")
        for row in pq.read_table(file, columns=["started", "finished"]).to_pylist():
            episodes += min(1, max(0, (now - row["started"]) / (row["finished"] - row["started"])))
    return episodes / (config.train.groups_per_step * config.train.group_size)


def rate(config: Config, record: Record, window: range, pipelined: bool = True) -> Row:
    """Returns the tokens per second of the steps in `window`, and the values that it is computed from."""
    ends = record.step_ends
    step_before = window[0] - 1
    last_step = window[-1]
    seconds = ends[last_step] - ends[step_before]
    step_seconds = [ends[step] - ends[step - 1] for step in window]
    tokens = sum(group["tokens"] for group in finished_groups(config) if group["step"] in window)
    replies = len(window) * config.train.groups_per_step * config.train.group_size

    ahead_at_start = 0.0
    ahead_at_end = 0.0
    if pipelined:
        ahead_at_start = batches_ahead(config, ends, step_before)
        ahead_at_end = batches_ahead(config, ends, last_step)
    generated_share = 1 + (ahead_at_end - ahead_at_start) / len(window)
    credit = max(0.0, min(1.0, generated_share))
    return {
        "tokens_per_s": round(credit * tokens / seconds, 2),
        "uncorrected": round(tokens / seconds, 2),
        "batches_ahead": [round(ahead_at_start, 2), round(ahead_at_end, 2)],
        "steps": len(window),
        "step_s": round(statistics.fmean(step_seconds), 2),
        "step_range_s": [round(min(step_seconds), 1), round(max(step_seconds), 1)],
        "reply_tokens": round(tokens / replies, 1),
        "startup_s": round(record.ready - record.began, 1),
        "peak_gib": record.peak_gib,
    }


def learner_seconds(record: Record, window: range) -> float:
    """Returns the median time for which a step keeps the learner busy."""
    busy = [row["train_seconds"] + row["publish_seconds"] for row in record.events if row["step"] in window]
    return round(statistics.median(busy), 2)


def with_speedups(rows: list[Row]) -> list[Row]:
    """Adds each row's speed relative to the first row's. A row of a failed run stays as it is."""
    baseline = rows[0].get("tokens_per_s")
    if not baseline:
        return rows
    result = []
    for row in rows:
        if "tokens_per_s" in row:
            row = row | {"speedup": round(row["tokens_per_s"] / baseline, 2)}
        result.append(row)
    return result
