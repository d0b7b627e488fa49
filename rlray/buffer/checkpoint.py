"""The buffer's files in a checkpoint: the ledger as JSON, and its finished groups as Parquet."""

import dataclasses
import json
from pathlib import Path

import pyarrow as pa

from rlray.buffer.messages import BufferState, training_result
from rlray.data.arrow import SCHEMA, from_parquet, group_rows, read_groups, to_parquet, to_tables
from rlray.store.location import Location

LEDGER_FILE = "ledger.json"
GROUPS_FILE = "groups.parquet"
CURRICULUM_FILE = "curriculum.json"


def save_state(state: BufferState, folder: Path, schema: pa.Schema = SCHEMA) -> None:
    """In the ledger, "open" pairs each open group id with its step, and "used" each replayable one with its steps."""
    ledger = {
        "step": state.step,
        "cursor": state.cursor,
        "fingerprint": state.fingerprint,
        "open": list(state.steps.items()),
        "used": [(result.group_id, result.steps) for result in state.results if result.steps],
    }
    (folder / LEDGER_FILE).write_text(json.dumps(ledger))
    if state.curriculum:
        (folder / CURRICULUM_FILE).write_text(state.curriculum)
    rows = (row for result in state.results for row in group_rows(result.packed))
    (folder / GROUPS_FILE).write_bytes(to_parquet(to_tables(rows, schema), schema))


def load_state(checkpoint: Location) -> BufferState:
    """Reads the state from a checkpoint that has been verified."""
    ledger = json.loads(_read(checkpoint / LEDGER_FILE))
    used = dict(ledger["used"])
    results = []
    for group in read_groups(from_parquet(_read(checkpoint / GROUPS_FILE))):
        steps = tuple(used.get(group.id, ()))
        results.append(dataclasses.replace(training_result(group), steps=steps))
    curriculum_bytes = (checkpoint / CURRICULUM_FILE).read()
    curriculum = curriculum_bytes.decode() if curriculum_bytes else None
    return BufferState(
        ledger["step"], ledger["cursor"], ledger["fingerprint"], dict(ledger["open"]), results, curriculum
    )


def saved_fingerprint(checkpoint: Location) -> str | None:
    """The fingerprint of the tasks that a checkpoint was trained on. None if it is damaged, which a resume handles."""
    try:
        return str(json.loads(_read(checkpoint / LEDGER_FILE))["fingerprint"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _read(file: Location) -> bytes:
    data = file.read()
    if data is None:
        raise FileNotFoundError(f"The buffer's node does not see {file}")
    return data
