"""The results as text and as JSON."""

import dataclasses
import json
import math
import os
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.parts import Comparison, Result

PACKAGES = ("torch", "transformers", "peft", "tensordict")
# The end of a traceback, which names the cause. The JSON has all of it.
TRACEBACK_LINES = 12


def describe_machine(small: bool) -> dict[str, str]:
    """The device and the versions that the results depend on."""
    if small:
        machine = {"device": f"CPU ({platform.machine()}, {os.cpu_count()} cores)"}
    else:
        card = torch.cuda.get_device_properties(0)
        machine = {"device": f"{card.name} ({card.total_memory / 2**30:.0f} GiB)", "cuda": str(torch.version.cuda)}
    machine["python"] = platform.python_version()
    for name in PACKAGES:
        machine[name] = metadata.version(name)
    return machine


def machine_line(machine: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in machine.items())


def progress_lines(result: Result) -> str:
    """What is printed as soon as a part ends: its status and metrics, and whatever went wrong."""
    line = f"{result.part:<30} {result.status:<9} {result.seconds:5.1f} s"
    metrics = [f"{name} {_format(value)}" for name, value in result.findings.metrics.items()]
    details = [_describe(comparison) for comparison in result.findings.comparisons if not comparison.holds]
    if result.error:
        details += result.error.splitlines()[-TRACEBACK_LINES:]
    return "\n    ".join([f"{line}  {', '.join(metrics)}".rstrip(), *details])


def summary(results: Sequence[Result], machine: dict[str, str], seconds: float) -> str:
    """A table of the comparisons, a table of the measurements, and the verdict."""
    comparisons = []
    measurements = []
    for result in results:
        for comparison in result.findings.comparisons:
            bound = f"{comparison.relation} {_format(comparison.bound)}"
            row = {"part": result.part, "compared": comparison.name, "value": comparison.value, "bound": bound}
            comparisons.append(row | {"status": "ok" if comparison.holds else "FAILED"})
        if result.findings.metrics:
            measurements.append({"part": result.part} | result.findings.metrics)

    problems = [result for result in results if result.status != "ok"]
    verdict = [machine_line(machine), f"{len(results) - len(problems)} of {len(results)} parts ok in {seconds:.0f} s"]
    verdict += [f"{result.status}: {result.part}" for result in problems]
    tables = [_table(rows) for rows in (comparisons, measurements) if rows]
    return "\n\n".join([*tables, "\n".join(verdict)])


def write_json(path: Path, results: Sequence[Result], machine: dict[str, str], small: bool) -> None:
    parts = [dataclasses.asdict(result, dict_factory=_json_object) for result in results]
    path.write_text(json.dumps({"machine": machine, "small": small, "parts": parts}, indent=1) + "\n")


def _json_object(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those become text."""
    return {name: str(value) if _is_not_finite(value) else value for name, value in fields}


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _describe(comparison: Comparison) -> str:
    return (
        f"{comparison.name}: {_format(comparison.value)}, should be {comparison.relation} {_format(comparison.bound)}"
    )


def _format(value: float | str | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _table(rows: list[dict[str, Any]]) -> str:
    """A Markdown table. A row may lack some of the columns."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns]
    for row in rows:
        lines.append([_format(row.get(column, "")) for column in columns])
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)
