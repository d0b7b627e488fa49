"""The report's charts of every number in the metrics, and its verdict on whether the run is learning."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlray.data.trajectory import WAITS
from rlray.monitor.report.encoding import plottable

MAX_POINTS_PER_SERIES = 400
MAX_POINTS = 80_000
# Patterns for the names of the charts that matter most, in order. All others are folded away.
LEADING = (
    "reward",
    r"pass[@_].*",
    r"curriculum.*: .*",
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
# Training metrics that share a chart, each with the chart's name and its label there.
_SHARED_CHARTS = {
    "wait_seconds": ("seconds per step", "waiting"),
    "train_seconds": ("seconds per step", "training"),
    "publish_seconds": ("seconds per step", "publishing"),
    "save_seconds": ("seconds per step", "saving"),
    "logprob_gap": ("logprob_gap", "with drift"),
    "fresh_logprob_gap": ("logprob_gap", "same weights"),
    **{f"wait_seconds/{name}": ("seconds of waiting", name) for name in WAITS},
    "completion_tokens": ("completion_tokens", "mean"),
    "completion_tokens_max": ("completion_tokens", "max"),
    "staleness_mean": ("staleness", "mean"),
    "staleness_max": ("staleness", "max"),
}
_UNPLOTTED = {"step", "started", "finished", "elapsed"}

# A trend needs this many steps.
MIN_TREND_STEPS = 10
# Steps are noisy and not independent, so a change has to be this many standard errors.
CLEAR_CHANGE = 2.5


class Point(NamedTuple):
    step: int
    value: float
    low: float
    high: float
    """`low` and `high` are one standard error away from the value, where the metric has one."""


# The points of each series, by the row's kind and the metric's name.
Series = dict[tuple[str, str], list[Point]]


def curves(metrics: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sorts every numeric metric into charts. The rows must be in the order of their steps."""
    series = _collect_series(metrics)
    even_share = MAX_POINTS // max(1, len(series))
    max_points = max(1, min(MAX_POINTS_PER_SERIES, even_share))
    eval_sets = {key.split("/")[1] for _, key in series if key.startswith("eval/")}
    charts = defaultdict(list)
    training_first = sorted(series, key=lambda kind_and_key: kind_and_key[0] != "train")
    for kind, key in training_first:
        points = series[kind, key]
        chart, label = _chart_and_label(kind, key)
        # The metrics of the first named evaluation set may be repeated under the keys without a prefix.
        if label == "eval" and any(series.get((kind, f"eval/{name}/{key}")) == points for name in eval_sets):
            continue
        size = math.ceil(len(points) / max_points)
        merged = [_merge(points[start : start + size]) for start in range(0, len(points), size)]
        charts[chart].append({"label": label, "marks": kind == "eval", "merged": size, "points": merged})
    names = sorted(charts, key=lambda name: (_position(name), name))
    leading = [name for name in names if _position(name) < len(LEADING)]
    if "loss" in charts and _headline(metrics) == "loss":
        leading.insert(0, "loss")
    return [
        {"name": name, "leading": name in leading, "series": charts[name]} for name in dict.fromkeys(leading + names)
    ]


def _headline(metrics: Sequence[dict[str, Any]]) -> str:
    """The metric that shows whether the run is learning. A run without rewards has null for them."""
    steps = [row for row in metrics if row["kind"] == "train"]
    return "loss" if steps and all(row.get("reward", 0) is None for row in steps) else "reward"


def compared_curves(runs: Sequence[tuple[str, Sequence[dict[str, Any]]]]) -> list[dict[str, Any]]:
    """Charts with one line for each named run. Series that share a chart in one run's report get one each."""
    charts: dict[str, dict[str, Any]] = {}
    for number, (run, metrics) in enumerate(runs):
        for chart in curves(sorted(metrics, key=lambda row: row["step"])):
            for series in chart["series"]:
                name = chart["name"] if series["label"] == "train" else f"{chart['name']}: {series['label']}"
                empty = {"name": name, "leading": chart["leading"], "series": []}
                charts.setdefault(name, empty)["series"].append(series | {"label": run, "run": number})
    return sorted(charts.values(), key=lambda chart: _position(chart["name"].partition(": ")[0]))


def _collect_series(metrics: Sequence[dict[str, Any]]) -> Series:
    series: Series = defaultdict(list)
    for row in metrics:
        for key in row:
            value = plottable(row[key])
            is_error_bar = key.endswith("_stderr") and key.removesuffix("_stderr") in row
            if value is None or is_error_bar or key in _UNPLOTTED:
                continue
            error = plottable(row.get(f"{key}_stderr")) or 0
            series[row["kind"], key].append(Point(row["step"], value, value - error, value + error))
    return series


def _chart_and_label(kind: str, key: str) -> tuple[str, str]:
    of_named_set = re.fullmatch(r"eval/([^/]+)/(.+)", key)
    if of_named_set:
        eval_set, metric = of_named_set.groups()
        return metric, f"eval {eval_set}"
    of_curriculum = re.fullmatch(r"(curriculum(?:/[^/]+)?)/(became_)?(learning|solved|hard)", key)
    if of_curriculum:
        name, is_move, label = of_curriculum.groups()
        return f"{name}: {'moves so far' if is_move else 'tasks'}", label
    if kind == "train" and key in _SHARED_CHARTS:
        return _SHARED_CHARTS[key]
    return key, kind


def _position(chart: str) -> int:
    """The index of the chart's pattern in LEADING. Other charts come after all of those."""
    for index, pattern in enumerate(LEADING):
        if re.fullmatch(pattern, chart):
            return index
    return len(LEADING)


def _merge(points: list[Point]) -> list[float | None]:
    """Makes one point of several: their last step, their mean, and their range, so that a spike still shows."""
    steps, values, lows, highs = zip(*points, strict=True)
    mean = sum(values) / len(values)
    return [steps[-1], plottable(mean), plottable(min(lows)), plottable(max(highs))]


def learning_trend(metrics: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Compares the reward in the first fifth of the steps with the last, and the first evaluation with the last.

    A run without rewards has its loss compared.
    """
    metric = _headline(metrics)
    steps = [row for row in metrics if row["kind"] == "train" and plottable(row.get(metric)) is not None]
    trend = "early"
    changes = []
    if len(steps) > 1:
        count = min(len(steps) // 2, max(MIN_TREND_STEPS // 2, len(steps) // 5))
        changes.append(_change("Training", metric, steps[:count], steps[-count:]))
        if len(steps) >= MIN_TREND_STEPS:
            trend = _direction([row[metric] for row in steps[:count]], [row[metric] for row in steps[-count:]])
    for name in ("reward", "loss"):
        evaluations = [row for row in metrics if row["kind"] == "eval" and plottable(row.get(name)) is not None]
        if len(evaluations) > 1:
            changes.append(_change("Evaluation", name, evaluations[:1], evaluations[-1:]))
    if metric == "loss" and trend != "early":
        trend = f"loss {trend}"
    return {"trend": trend, "changes": changes}


def _direction(before: list[float], after: list[float]) -> str:
    """Compares the means of two equally long lists of values."""
    gain = statistics.fmean(after) - statistics.fmean(before)
    standard_error = math.hypot(statistics.stdev(before), statistics.stdev(after)) / math.sqrt(len(before))
    if abs(gain) <= CLEAR_CHANGE * standard_error:
        return "unclear"
    return "rising" if gain > 0 else "falling"


def _change(
    name: str, metric: str, before: Sequence[dict[str, Any]], after: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """The metric's mean and the range of steps, for each of two stretches of rows."""
    return {
        "name": name if metric == "reward" else f"{name} {metric}",
        "rewards": [plottable(statistics.fmean(row[metric] for row in rows)) for rows in (before, after)],
        "steps": [[rows[0]["step"], rows[-1]["step"]] for rows in (before, after)],
    }
