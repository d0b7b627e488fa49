"""A run's `metrics.jsonl`: one row for each step and each evaluation."""

import contextlib
import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rlray.store.location import Location, OpenFile

logger = logging.getLogger(__name__)
Row = dict[str, Any]
BLOCK_BYTES = 2**18


class Score(NamedTuple):
    """What ranks an evaluation: its `reward` or, if it has none, its `loss`."""

    name: str
    value: float


class MetricsFile:
    """A last line that a crash cut short is no row. Any other damaged line is skipped, so that the run stays usable."""

    def __init__(self, run: Location) -> None:
        self.file = run / "metrics.jsonl"
        self._evaluation_index = run / ".evaluations.json"
        self._warned_of: list[int] = []

    def rows(self) -> list[Row]:
        rows, damaged = self._read()
        if damaged and list(damaged) != self._warned_of:
            self._warned_of = list(damaged)
            others = f", and so are {len(damaged) - 1} more" if len(damaged) > 1 else ""
            logger.warning("Line %d of %s is damaged%s. Such a line is skipped.", min(damaged), self.file, others)
        return rows

    def first_and_last(self, first_steps: int, last_steps: int) -> list[Row]:
        """The rows of about that many steps at each end. It takes as long for a run of any length."""
        with contextlib.suppress(FileNotFoundError), self.file.open() as file:
            size = file.size()
            length = BLOCK_BYTES
            while 2 * length < size:
                first = _rows_in(file.read_at(length, 0).split(b"\n")[:-1])
                last = _rows_in(file.read_at(length, size - length).split(b"\n")[1:-1])
                if _count_steps(first) >= first_steps and _count_steps(last) >= last_steps:
                    return first + last
                length *= 2
        return self.rows()

    def evaluation_scores(self) -> dict[int, Score]:
        """The score of each evaluation, by its step."""
        with contextlib.suppress(ValueError, TypeError):
            index = dict(json.loads(self._evaluation_index.read() or b""))
            return {int(step): Score(*score) for step, score in index.items()}
        # The first release kept no index.
        with contextlib.suppress(FileNotFoundError), self.file.open() as file:
            return evaluation_scores(_rows_in(line for line in _lines(file) if b'"eval"' in line))
        return {}

    def index_evaluations(self, scores: Mapping[int, Score]) -> None:
        """Keeps the evaluations' scores where they can be read without going through all steps."""
        self._evaluation_index.write(json.dumps(scores).encode(), durable=False)

    def roll_back(self, step: int, aside: Location) -> list[Row]:
        """Moves the rows after `step`, and damaged lines, to the file `aside`. Returns the rows that remain."""
        rows, damaged = self._read()
        kept = [row for row in rows if row["step"] <= step]
        undone = [json.dumps(row).encode() for row in rows if row["step"] > step]
        if undone or damaged:
            aside.write(b"".join(line + b"\n" for line in [*undone, *damaged.values()]))
        self.file.write("".join(json.dumps(row) + "\n" for row in kept).encode())
        self.index_evaluations(evaluation_scores(kept))
        return kept

    def remove(self) -> None:
        self.file.remove()
        self._evaluation_index.remove()

    def _read(self) -> tuple[list[Row], dict[int, bytes]]:
        """Returns the rows, and the damaged lines by their numbers."""
        rows = []
        damaged = {}
        for number, line in enumerate((self.file.read() or b"").split(b"\n")[:-1], start=1):
            row = _parse(line)
            if row is not None:
                rows.append(row)
            elif line.strip():
                damaged[number] = line
        return rows, damaged


def append_row(file: Location, row: Row) -> Row:
    """Appends a row and returns it as written. JSON has no NaN or infinity, so those become null."""
    row = {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}
    file.append(json.dumps(row).encode() + b"\n")
    return row


def evaluation_scores(rows: Iterable[Row]) -> dict[int, Score]:
    scores = {}
    for row in rows:
        name = "reward" if "reward" in row else "loss"
        if row["kind"] == "eval" and row.get(name) is not None and math.isfinite(row[name]):
            scores[row["step"]] = Score(name, row[name])
    return scores


def best_step(scores: Mapping[int, Score], among: Iterable[int]) -> int:
    """The step with the highest reward, or else the lowest loss. Of equal ones, the latest."""

    def rank(step: int) -> tuple[bool, float, int]:
        name, value = scores[step]
        return name == "reward", value if name == "reward" else -value, step

    return max(among, key=rank)


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    is_row = isinstance(row, dict) and "kind" in row and isinstance(row.get("step"), int)
    return row if is_row else None


def _rows_in(lines: Iterable[bytes]) -> list[Row]:
    return [row for row in map(_parse, lines) if row is not None]


def _count_steps(rows: list[Row]) -> int:
    return sum(row["kind"] == "train" for row in rows)


def _lines(file: OpenFile) -> Iterator[bytes]:
    """Yields the file's complete lines, with only a block of it in memory."""
    block_bytes = 16 * BLOCK_BYTES
    rest = b""
    for offset in range(0, file.size(), block_bytes):
        *lines, rest = (rest + file.read_at(block_bytes, offset)).split(b"\n")
        yield from lines
