"""Shows a run's progress: a live bar on a terminal or in a notebook, and plain lines anywhere else."""

import contextlib
import logging
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as Bar

from rlray.monitor.logs import append_log
from rlray.text import printable

BAR_WIDTH = 20


class Progress(logging.Handler):
    """Prints metrics rows. Inside its `with` block, it also prints what the `rlray` logger says."""

    def __init__(self, steps: int, stream: TextIO) -> None:
        super().__init__(logging.INFO)
        self._steps = steps
        self._stream = stream
        self._recent_steps: deque[tuple[int, float]] = deque(maxlen=10)
        """The latest steps, each with the monotonic time of its end."""
        self._bar: Bar | None = None
        self._log_file: Path | None = None
        self.warned = False
        """Whether a warning has been printed."""
        self._notebook_bar = _notebook_display() if steps else None
        if stream.isatty() and steps and not self._notebook_bar:
            columns = ("step", MofNCompleteColumn(), BarColumn(8), TextColumn("{task.description}", markup=False))
            self._bar = Bar(*columns, console=Console(file=stream), refresh_per_second=2)
            self._bar_task = self._bar.add_task("starting", total=steps)

    @contextlib.contextmanager
    def logging_to(self, file: Path) -> Iterator[None]:
        """Copies all lines to a file, and at the end the error that the block raises."""
        self._log_file = file
        try:
            yield
        except Exception as error:
            self._write_log(f"rlray: {error}")
            raise
        finally:
            self._log_file = None

    def __enter__(self) -> Self:
        logger = logging.getLogger("rlray")
        self._earlier_level = logger.level
        self._earlier_propagate = logger.propagate
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.addHandler(self)
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        logger = logging.getLogger("rlray")
        logger.removeHandler(self)
        logger.setLevel(self._earlier_level)
        logger.propagate = self._earlier_propagate
        if self._bar:
            self._bar.live.transient = not self._recent_steps  # A run that never began leaves no bar.
            self._bar.stop()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self.warned = True
            self._print(f"Warning: {record.getMessage()}")
        else:
            self._print(record.getMessage())

    def show(self, row: dict[str, Any]) -> None:
        """Shows a new row of `metrics.jsonl`."""
        if row["kind"] == "eval":
            self._show_evaluation(row)
        else:
            self._show_step(row)

    def _show_step(self, row: dict[str, Any]) -> None:
        step = row["step"]
        entropy = "-" if row["entropy"] is None else f"{row['entropy']:.2f}"
        text = (
            f"{_results(row, _headline_metrics(row))}  length {row['completion_tokens']:.0f}  entropy {entropy}  "
            f"staleness {row['staleness_mean']:.1f}  time left {self._time_left(step)}"
        )
        if self._notebook_bar:
            filled = BAR_WIDTH * step // self._steps
            bar = "\N{FULL BLOCK}" * filled + "\N{LIGHT SHADE}" * (BAR_WIDTH - filled)
            self._notebook_bar.update({"text/plain": f"step {step}/{self._steps} {bar} {text}"}, raw=True)
            self._write_log(f"step {step}/{self._steps}  {text}")
        elif self._bar:
            self._bar.update(self._bar_task, completed=step, description=text)
            self._write_log(f"step {step}/{self._steps}  {text}")
        else:
            self._print(f"step {step}/{self._steps}  {text}")

    def _show_evaluation(self, row: dict[str, Any]) -> None:
        for prefix in _eval_set_prefixes(row):
            tasks = f"{prefix.split('/')[1]} tasks" if prefix else "tasks"
            results = _results(row, [name for name in ("reward", "loss") if prefix + name in row], prefix)
            text = f"eval of step {row['step']}: {results} on {row[prefix + 'tasks']} {tasks}"
            if row[prefix + "failed"]:
                text += f", {row[prefix + 'failed']} failed"
            self._print(text)

    def _time_left(self, step: int) -> str:
        """Notes that `step` has ended, and estimates the rest of the run from the latest steps."""
        if self._recent_steps and self._recent_steps[-1][0] >= step:  # The run was rolled back.
            self._recent_steps.clear()
        now = time.monotonic()
        self._recent_steps.append((step, now))
        first_step, first_time = self._recent_steps[0]
        if first_step == step:
            return "-"
        seconds_per_step = (now - first_time) / (step - first_step)
        return str(timedelta(seconds=round(seconds_per_step * (self._steps - step))))

    def _write_log(self, text: str) -> None:
        if self._log_file:
            append_log(self._log_file, f"{time.strftime('%m-%d %H:%M:%S')} {printable(text)}\n")

    def _print(self, text: str) -> None:
        self._write_log(text)
        if self._bar:
            self._bar.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            with contextlib.suppress(OSError):  # A closed pipe, as after Ctrl-C on `| tee`, must not end the run.
                print(printable(text), file=self._stream, flush=True)


def _headline_metrics(row: dict[str, Any]) -> list[str]:
    return [name for name in ("reward", "teacher_kl") if row.get(name) is not None] or ["loss"]


def _results(row: dict[str, Any], names: list[str], prefix: str = "") -> str:
    values = {name: row.get(prefix + name) for name in names}
    return "  ".join(f"{name} -" if value is None else f"{name} {value:.3f}" for name, value in values.items())


def _notebook_display() -> Any:
    """In a Jupyter kernel, a line of the cell's output that can be replaced. It needs no widgets. Elsewhere None."""
    if "ipykernel" not in sys.modules:
        return None
    from IPython import get_ipython
    from IPython.display import display

    if not hasattr(get_ipython(), "kernel"):
        return None
    return display({"text/plain": "starting"}, raw=True, display_id=True)


def _eval_set_prefixes(row: dict[str, Any]) -> list[str]:
    """The prefix of each evaluation set's metrics: `eval/NAME/`, or the empty one for the run's held-out tasks."""
    named = [key.removesuffix("tasks") for key in row if re.fullmatch(r"eval/[^/]+/tasks", key)]
    # In a run without held-out tasks of its own, the metrics without a prefix repeat those of the first named set.
    if named and all(row.get(key) == row.get(named[0] + key) for key in ("reward", "reward_stderr", "loss", "tasks")):
        return named
    return ["", *named]
