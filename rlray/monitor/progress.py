"""A run's progress on the terminal: a live bar there, plain lines anywhere else."""

import contextlib
import logging
import re
import time
from collections import deque
from datetime import timedelta
from types import TracebackType
from typing import Any, Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as Bar

from rlray.text import printable


class Progress(logging.Handler):
    """Shows metrics rows, and while it is open, what the `rlray` logger says."""

    def __init__(self, steps: int, stream: TextIO) -> None:
        super().__init__(logging.INFO)
        self._steps, self._stream = steps, stream
        self._recent: deque[tuple[int, float]] = deque(maxlen=10)
        self._bar: Bar | None = None
        self.warned = False
        if stream.isatty() and steps:
            columns = ("step", MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}", markup=False))
            self._bar = Bar(*columns, console=Console(file=stream), refresh_per_second=2)
            self._task = self._bar.add_task("starting", total=steps)

    def __enter__(self) -> Self:
        logger = logging.getLogger("rlray")
        self._before = logger.level, logger.propagate
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.addHandler(self)
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        logger = logging.getLogger("rlray")
        logger.removeHandler(self)
        logger.setLevel(self._before[0])
        logger.propagate = self._before[1]
        if self._bar:
            self._bar.live.transient = not self._recent  # A run that never began leaves no bar.
            self._bar.stop()

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        self.warned |= warning
        self._print("Warning: " * warning + record.getMessage())

    def show(self, row: dict[str, Any]) -> None:
        step = row["step"]
        if row["kind"] == "eval":
            named = [key.removesuffix("tasks") for key in row if re.fullmatch(r"eval/[^/]+/tasks", key)]
            # The plain figures repeat the first named set's where the run has no held-out tasks of its own.
            repeated = named and all(row[key] == row[named[0] + key] for key in ("reward", "reward_stderr", "tasks"))
            for at in named if repeated else ["", *named]:
                failed = f", {row[at + 'failed']} failed" if row[at + "failed"] else ""
                kind = f"{at.split('/')[1]} " if at else ""
                self._print(
                    f"eval of step {step}: reward {row[at + 'reward']:.3f} on {row[at + 'tasks']} {kind}tasks{failed}"
                )
            return
        gap = "-" if row["logprob_gap"] is None else f"{row['logprob_gap']:.1e}"
        text = f"reward {row['reward']:.3f}  log-prob gap {gap}  time left {self._time_left(step)}"
        if self._bar:
            self._bar.update(self._task, completed=step, description=text)
        else:
            self._print(f"step {step}/{self._steps}  {text}")

    def _time_left(self, step: int) -> str:
        if self._recent and self._recent[-1][0] >= step:  # Rolled back.
            self._recent.clear()
        self._recent.append((step, time.monotonic()))
        (first, began), (_, now) = self._recent[0], self._recent[-1]
        if first == step:
            return "-"
        return str(timedelta(seconds=round((now - began) / (step - first) * (self._steps - step))))

    def _print(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            with contextlib.suppress(OSError):  # A closed pipe, as after Ctrl-C on `| tee`, must not end the run.
                print(printable(text), file=self._stream, flush=True)
