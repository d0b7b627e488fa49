"""`rlray compare`: several runs in one table and on one page."""

import contextlib
import json
import os
import statistics
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from rlray.commands.runs import open_run
from rlray.config.resume import flatten
from rlray.errors import UserError
from rlray.monitor.report.page import comparison_page
from rlray.redaction import public_settings
from rlray.store.metrics_file import Row, best_step, evaluation_scores
from rlray.text import printable

# The table's reward is the mean of this many last steps.
LAST_STEPS = 10
CELL_CHARACTERS = 40


class _Run(NamedTuple):
    state: str
    metrics: list[Row]
    settings: dict[str, Any]
    """By dotted key."""
    changes: list[str]


def compare_runs(runs: Sequence[str], page: Path) -> None:
    by_name = dict(zip(_short_names(runs), map(_read_run, runs), strict=True))
    table = [["", *by_name], *_result_rows(list(by_name.values())), *_setting_rows(list(by_name.values()))]
    notes = [f"{name}: {change}" for name, run in by_name.items() for change in run.changes]
    for line in [*_aligned(table), *notes]:
        print(printable(line))
    try:
        page.write_bytes(comparison_page({name: run.metrics for name, run in by_name.items()}, table, notes))
    except OSError as error:
        raise UserError(f"--output: cannot write {page}: {error.strerror}") from None
    print(printable(f"Wrote {page}"))


def _read_run(run: str) -> _Run:
    with open_run(run) as folder:
        settings = flatten(public_settings(folder.saved_config()))
        del settings["output"]
        changes = [str(change) for change in folder.changes.all()]
        return _Run(folder.status.read()["state"], folder.metrics(), settings, changes)


def _short_names(runs: Sequence[str]) -> list[str]:
    """The runs without the folders that they have in common."""
    paths = [os.path.normpath(run) if "://" in run else os.path.abspath(run) for run in runs]
    if len(set(paths)) < len(paths):
        raise UserError("A run is named twice")
    with contextlib.suppress(ValueError):  # A URI and a folder have nothing in common.
        common = os.path.commonpath([os.path.dirname(path) for path in paths])
        return [path.removeprefix(common).lstrip("/") for path in paths]
    return list(runs)


def _result_rows(runs: list[_Run]) -> list[list[str]]:
    results = [_results(run) for run in runs]
    labels = dict.fromkeys(label for result in results for label in result)
    return [[label, *(result.get(label, "-") for result in results)] for label in labels]


def _results(run: _Run) -> dict[str, str]:
    steps = [row for row in run.metrics if row["kind"] == "train"]
    results = {"state": run.state, "steps": str(steps[-1]["step"] if steps else 0)}
    if steps:
        results["time"] = str(timedelta(seconds=round(steps[-1]["elapsed"])))
        name = "loss" if steps[-1].get("reward") is None else "reward"
        values = [row[name] for row in steps[-LAST_STEPS:] if row.get(name) is not None]
        if values:
            results[f"{name}, last {LAST_STEPS} steps"] = f"{statistics.fmean(values):.3f}"
    scores = evaluation_scores(run.metrics)
    if scores:
        for label, step in (("last evaluation", max(scores)), ("best evaluation", best_step(scores, scores))):
            name, value = scores[step]
            results[label if name == "reward" else f"{label}'s loss"] = f"{value:.3f} at step {step}"
    return results


def _setting_rows(runs: list[_Run]) -> list[list[str]]:
    """A row for each setting in which the runs differ."""
    rows = []
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        cells = [_cell(run.settings.get(key)) for run in runs]
        if len(set(cells)) > 1:
            rows.append([key, *cells])
    return rows


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _aligned(table: list[list[str]]) -> list[str]:
    """The table as lines. A long cell keeps its end, where paths differ. The page has it in full."""
    cells = [[_one_short_line(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]


def _one_short_line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= CELL_CHARACTERS else f"...{text[3 - CELL_CHARACTERS :]}"
