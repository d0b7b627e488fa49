"""Every number in the metrics as a series, sorted into charts."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rlray.data.trajectory import WAITS
from rlray.monitor.report.encoding import figure

POINTS_PER_SERIES, POINTS = 400, 80_000
# The charts that matter most, in order. All others are folded away.
LEADING = (
    "reward",
    r"pass[@_].*",
    "seconds per step",
    "entropy",
    "completion_tokens",
    "logprob_gap",
    "flat_share",
    "truncated_share",
    r"reward/[^/]+",
    r"(.*_)?kl(_.*)?",
    "sampled_tokens",
    "grad_norm",
    "turns",
    "staleness",
)
# Keys that share a chart, each with its chart and its label there.
_SHARING = {
    "wait_seconds": ("seconds per step", "waiting"),
    "train_seconds": ("seconds per step", "training"),
    "publish_seconds": ("seconds per step", "publishing"),
    **{f"wait_seconds/{name}": ("seconds of waiting", name) for name in WAITS},
    "completion_tokens": ("completion_tokens", "mean"),
    "completion_tokens_max": ("completion_tokens", "max"),
    "staleness_mean": ("staleness", "mean"),
    "staleness_max": ("staleness", "max"),
}
_CLOCKS = {"step", "started", "elapsed"}
# The step, the value, and the value's lower and upper bound.
Point = tuple[int, float, float, float]


def curves(metrics: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows come in the order of their steps."""
    columns: dict[tuple[str, str], list[Point]] = defaultdict(list)
    for row in metrics:
        for key, number in row.items():
            is_error_bar = key.endswith("_stderr") and key.removesuffix("_stderr") in row
            if key not in _CLOCKS and not is_error_bar and (value := figure(number)) is not None:
                error = figure(row.get(f"{key}_stderr")) or 0
                columns[row["kind"], key].append((row["step"], value, value - error, value + error))
    most = max(1, min(POINTS_PER_SERIES, POINTS // max(1, len(columns))))
    sets = {key.split("/")[1] for _, key in columns if key.startswith("eval/")}
    charts = defaultdict(list)
    for (kind, key), points in sorted(columns.items(), key=lambda column: column[0][0] != "train"):
        chart, label = _place(kind, key)
        # The first named set's figures stand under the plain keys too.
        if label == "eval" and any(columns.get((kind, f"eval/{name}/{key}")) == points for name in sets):
            continue
        size = math.ceil(len(points) / most)
        merged = [_merge(points[start : start + size]) for start in range(0, len(points), size)]
        charts[chart].append({"label": label, "marks": kind == "eval", "merged": size, "points": merged})
    return [
        {"name": name, "leading": _rank(name) < len(LEADING), "series": charts[name]}
        for name in sorted(charts, key=lambda name: (_rank(name), name))
    ]


def _place(kind: str, key: str) -> tuple[str, str]:
    if named := re.fullmatch(r"eval/([^/]+)/(.+)", key):
        return named[2], f"eval {named[1]}"
    return _SHARING[key] if kind == "train" and key in _SHARING else (key, kind)


def _rank(chart: str) -> int:
    return next((rank for rank, pattern in enumerate(LEADING) if re.fullmatch(pattern, chart)), len(LEADING))


def _merge(points: list[Point]) -> list[float | None]:
    """The mean and the range, so that a spike still shows."""
    steps, values, lows, highs = zip(*points, strict=True)
    return [steps[-1], *map(figure, (sum(values) / len(values), min(lows), max(highs)))]
