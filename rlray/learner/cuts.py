"""The buffer's part of a checkpoint, as JSON and Parquet."""

import contextlib
import dataclasses
import json
from pathlib import Path

import pyarrow.parquet as pq

from rlray.buffer.messages import BufferState
from rlray.buffer.results import group_of, training_result
from rlray.data.arrow import from_table, group_rows, to_table
from rlray.store.location import Location


def save_cut(cut: BufferState, folder: Path) -> None:
    ledger = {"step": cut.step, "cursor": cut.cursor, "fingerprint": cut.fingerprint, "open": list(cut.steps.items())}
    used = [(result.group_id, result.steps) for result in cut.results if result.steps]
    (folder / "ledger.json").write_text(json.dumps(ledger | {"used": used}))
    rows = (row for result in cut.results for row in group_rows(group_of(result)))
    pq.write_table(to_table(rows), folder / "groups.parquet")


def saved_fingerprint(checkpoint: Location) -> str | None:
    """None where the file is damaged, which a resume deals with."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads((checkpoint / "ledger.json").read() or b"")["fingerprint"])
    return None


def load_cut(folder: Path) -> BufferState:
    ledger = json.loads((folder / "ledger.json").read_text())
    used, groups = dict(ledger["used"]), from_table(pq.ParquetFile(folder / "groups.parquet").read())
    results = [dataclasses.replace(training_result(group), steps=tuple(used.get(group.id, ()))) for group in groups]
    return BufferState(ledger["step"], ledger["cursor"], ledger["fingerprint"], dict(ledger["open"]), results)
