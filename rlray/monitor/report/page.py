"""Collects a run's data, and puts it into one page with the scripts and the style in assets/.

The page uses features that browsers have had since 2024, and is tested in Chromium.
"""

import base64
import hashlib
import time
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import Any

import yaml

from rlray.monitor.diagnosis import Diagnosis
from rlray.monitor.report.curves import compared_curves, curves, learning_trend
from rlray.monitor.report.encoding import encode
from rlray.monitor.report.evaluations import evaluated_tasks
from rlray.monitor.report.sample import Sample
from rlray.monitor.report.timeline import timeline
from rlray.redaction import public_settings
from rlray.store.location import Location
from rlray.store.run_folder import RunFolder

SCRIPTS = ("dom.js", "curves.js", "timeline.js", "groups.js", "evaluations.js", "main.js")
COMPARISON_SCRIPTS = ("dom.js", "curves.js", "compare.js")
ERROR_CHARACTERS = 10_000


def write_report(folder: RunFolder) -> Location:
    """Writes `report.html` in the run's folder, and returns its location."""
    status = folder.status.read()
    settings = folder.saved_config()
    metrics = folder.metrics()
    steps = [row for row in metrics if row["kind"] == "train"]
    by_step = sorted(metrics, key=lambda row: row["step"])  # Evaluations may end out of order.
    sample = Sample(folder.root / "trajectories")
    data = {
        "run": str(folder),
        "written": time.time(),
        "state": status["state"],
        "error": status.get("error", "")[-ERROR_CHARACTERS:],
        "model": settings["model"],
        "settings": yaml.safe_dump(public_settings(settings), sort_keys=False, allow_unicode=True),
        "step": steps[-1]["step"] if steps else 0,
        "steps": settings["train"]["steps"],
        "elapsed": metrics[-1]["elapsed"] if metrics else 0,
        "learning": learning_trend(by_step),
        **Diagnosis.of(metrics, settings).to_dict(),
        "curves": curves(by_step),
        "timeline": timeline(metrics, sample.rollouts),
        "groups": sample.groups,
        "evaluations": evaluated_tasks(folder.root / "evaluations"),
        "changes": [str(change) for change in folder.changes.all()],
        "notes": sample.notes(),
    }
    target = folder.root / "report.html"
    target.write(_render_page("rlray", "page.html", SCRIPTS, data))
    return target


def comparison_page(metrics: Mapping[str, list[dict[str, Any]]], table: list[list[str]], notes: list[str]) -> bytes:
    """Returns the page that compares runs. `metrics` has each run's rows, by its name in the table's first row."""
    data = {"table": table, "notes": notes, "curves": compared_curves(list(metrics.items()))}
    return _render_page("Comparison · rlray", "compare.html", COMPARISON_SCRIPTS, data)


def _render_page(title: str, page: str, scripts: Sequence[str], data: dict[str, Any]) -> bytes:
    """`page` names the asset with the body. It gets the markup that curves.js fills, and goes into frame.html."""
    body = Template(_read_asset(page)).substitute(charts=_read_asset("charts.html"))
    style = _read_asset("page.css")
    script = "\n".join(_read_asset(name) for name in scripts)
    # The page may use its own script and style, and may make no request.
    policy = (
        f"default-src 'none'; script-src {_policy_hash(script)}; style-src {_policy_hash(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    frame = Template(_read_asset("frame.html"))
    html = frame.substitute(
        title=title, body=body, policy=policy, style=style, script=script, data=encode(data).decode()
    )
    return html.encode()


def _read_asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _policy_hash(source: str) -> str:
    """How a Content-Security-Policy names an inline script or style."""
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
