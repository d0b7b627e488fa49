"""Whether a run is learning."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from rlray.monitor.report.encoding import figure

FEWEST_STEPS = 10
# Steps are noisy and not independent, so a change has to be this many standard errors.
CLEAR = 2.5


def learning(metrics: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Compares the first fifth of the steps with the last, and the first evaluation with the last."""
    train, evaluations = (
        [row for row in metrics if row["kind"] == kind and figure(row.get("reward")) is not None]
        for kind in ("train", "eval")
    )
    changes, trend = [], "early"
    if len(train) > 1:
        count = min(len(train) // 2, max(FEWEST_STEPS // 2, len(train) // 5))
        changes.append(_change("Training", train[:count], train[-count:]))
        if len(train) >= FEWEST_STEPS:
            before, after = ([row["reward"] for row in rows] for rows in (train[:count], train[-count:]))
            gain = statistics.fmean(after) - statistics.fmean(before)
            noise = math.hypot(statistics.stdev(before), statistics.stdev(after)) / math.sqrt(count)
            trend = "unclear" if abs(gain) <= CLEAR * noise else "rising" if gain > 0 else "falling"
    if len(evaluations) > 1:
        changes.append(_change("Evaluation", evaluations[:1], evaluations[-1:]))
    return {"trend": trend, "changes": changes}


def _change(name: str, *ends: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {
        "name": name,
        "rewards": [figure(statistics.fmean(row["reward"] for row in rows)) for rows in ends],
        "steps": [[rows[0]["step"], rows[-1]["step"]] for rows in ends],
    }
