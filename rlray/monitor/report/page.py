"""Puts the page together."""

import base64
import hashlib
import time
from importlib.resources import files
from string import Template

from rlray.monitor.diagnosis import Diagnosis
from rlray.monitor.report.curves import curves
from rlray.monitor.report.encoding import encode
from rlray.monitor.report.sample import Sample
from rlray.monitor.report.timeline import timeline
from rlray.monitor.report.trend import learning
from rlray.store.location import Location
from rlray.store.run_folder import RunFolder

SCRIPTS = ("dom.js", "curves.js", "timeline.js", "groups.js", "main.js")
ERROR_CHARACTERS = 10_000


def write_report(folder: RunFolder) -> Location:
    status, settings, metrics = folder.status.read(), folder.saved_config(), folder.metrics()
    steps = [row for row in metrics if row["kind"] == "train"]
    by_step = sorted(metrics, key=lambda row: row["step"])  # Evaluations may end out of order.
    sample = Sample(folder.root / "trajectories")
    data = {
        "run": str(folder),
        "written": time.time(),
        "state": status["state"],
        "error": status.get("error", "")[-ERROR_CHARACTERS:],
        "model": settings["model"],
        "settings": ((folder.root / "config.yaml").read() or b"").decode(),
        "step": steps[-1]["step"] if steps else 0,
        "steps": settings["train"]["steps"],
        "elapsed": metrics[-1]["elapsed"] if metrics else 0,
        "learning": learning(by_step),
        **Diagnosis.of(metrics, settings).to_dict(),
        "curves": curves(by_step),
        "timeline": timeline(metrics, sample.plays),
        "groups": sample.groups,
        "notes": sample.notes(),
    }
    (target := folder.root / "report.html").write(_page(encode(data)))
    return target


def _page(data: bytes) -> bytes:
    style, script = _source("page.css"), "\n".join(map(_source, SCRIPTS))
    policy = (
        f"default-src 'none'; script-src {_allowed(script)}; style-src {_allowed(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    return (
        Template(_source("page.html"))
        .substitute(policy=policy, style=style, script=script, data=data.decode())
        .encode()
    )


def _source(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
