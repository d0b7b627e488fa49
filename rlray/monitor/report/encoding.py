"""Encodes the run's data for the report's page."""

import json
import math
from typing import Any


def encode(data: Any) -> bytes:
    """Returns JSON without a `<`, so that no text can end the script element that holds it."""
    text = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode(errors="backslashreplace")  # A lone surrogate becomes a JSON escape.


def plottable(value: object) -> float | None:
    """Rounds a number to six digits. Returns None for anything that cannot be plotted."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        return None
    return value if isinstance(value, int) else float(f"{value:.6g}")
