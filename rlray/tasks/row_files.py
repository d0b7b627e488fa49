"""Writes a table that the user's program holds to a file, so that it is read and checked like any other dataset."""

import datetime
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlray.errors import UserError

_KINDS = "a datasets.Dataset, a DataFrame, an Arrow table or a list of dicts"


def write_rows(key: str, rows: Any, folder: Path) -> Path:
    """Returns the new file in `folder`. `key` names the setting in an error."""
    library = type(rows).__module__.partition(".")[0]
    if library == "datasets":
        rows = _table_of_dataset(key, rows)
    elif library == "pandas":
        try:
            rows = pa.Table.from_pandas(rows, preserve_index=any(rows.index.names))
        except (pa.ArrowException, ValueError, AttributeError) as error:
            raise UserError(f"{key}: this is no table with one type in each column: {error}") from None

    if isinstance(rows, pa.Table):
        pq.write_table(rows, folder / "rows.parquet")
        return folder / "rows.parquet"
    if not isinstance(rows, list | tuple):
        raise UserError(f"{key} should be {_KINDS}, not {type(rows).__name__}")
    with (folder / "rows.jsonl").open("w") as file:
        for number, row in enumerate(rows, start=1):
            if not isinstance(row, Mapping):
                raise UserError(f"{key}: row {number} should be a dict, not {row!r:.80}")
            try:
                file.write(json.dumps(dict(row), default=_as_json) + "\n")
            except (TypeError, ValueError) as error:
                raise UserError(f"{key}: row {number}: {error}") from None
    return folder / "rows.jsonl"


def _table_of_dataset(key: str, dataset: Any) -> pa.Table:
    if isinstance(dataset, Mapping):
        raise UserError(f"{key} is a {type(dataset).__name__}. Choose one of its splits: {', '.join(dataset)}")
    if type(dataset).__name__ != "Dataset":
        raise UserError(f"{key} should be {_KINDS}, not {type(dataset).__name__}")
    if dataset.format["type"] == "custom":
        raise UserError(f"{key} has a transform, which works only in this process. Use `map` in its place.")
    return dataset.with_format("arrow")[:]  # This applies a `shuffle`, `select` or `filter`.


def _as_json(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers.
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be stored as JSON")
