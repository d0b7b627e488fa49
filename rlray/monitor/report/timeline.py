"""The report's timeline: what each actor did, on a clock that leaves out the time between a stop and a resume."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlray.monitor.report.sample import Rollout

MAX_GROUPS = 5000
# What the learner does in a step, and the metric that says for how long. A streamed step waits and trains in turns,
# which are drawn as one block of each.
ACTIVITIES = {"waiting": "wait_seconds", "training": "train_seconds", "publishing": "publish_seconds"}


def timeline(metrics: Sequence[dict[str, Any]], rollouts: Mapping[int, Sequence[Rollout]]) -> dict[str, Any]:
    """Covers the newest steps, back to the first one that `rollouts` lacks."""
    learner: list[dict[str, Any]] = []
    groups: list[dict[str, Any]] = []
    rows = [row for row in metrics if row["kind"] == "train" and row.get("started") is not None]
    for row in reversed(rows):
        step = row["step"]
        if step not in rollouts or len(groups) > MAX_GROUPS:
            break
        seconds = {activity: row.get(key) or 0.0 for activity, key in ACTIVITIES.items()}
        # A row is written once its version has been sent, in the background.
        clock = row["elapsed"] - (row.get("send_seconds") or 0.0) - sum(seconds.values())
        # The Unix time at which the run's clock would have shown 0. Rows without `finished` were not streamed.
        finished = row.get("finished") or row["started"] + seconds["training"]
        unix_origin = finished - seconds["training"] - seconds["waiting"] - clock
        for activity, duration in seconds.items():
            learner.append({"activity": activity, "step": step, "span": _span(clock, clock + duration)})
            clock += duration
        for rollout in rollouts[step][:MAX_GROUPS]:
            start, end = _span(rollout.started - unix_origin, rollout.finished - unix_origin)
            if end > 0:  # A group that a checkpoint carried over a long stop ended before this clock began.
                groups.append({"actor": rollout.generator, "id": rollout.group_id, "step": step, "span": (start, end)})

    beginning = min((bar["span"][0] for bar in learner + groups), default=float("inf"))
    evaluations = [
        {"step": row["step"], "at": row["elapsed"]}
        for row in metrics
        if row["kind"] == "eval" and row["elapsed"] >= beginning
    ]
    return {"learner": learner, "groups": groups, "evaluations": evaluations}


def _span(start: float, end: float) -> tuple[float, float]:
    return round(max(0.0, start), 3), round(end, 3)
