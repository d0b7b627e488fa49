"""Reads a Parquet file as rows of JSON values."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlray.errors import UserError


def read_parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields (row number from 1, row) pairs."""
    try:
        with path.open("rb") as file:
            yield from enumerate(_rows(pq.ParquetFile(file)), 1)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not readable as Parquet: {error}") from None


def _rows(file: pq.ParquetFile) -> Iterator[dict[str, Any]]:
    schema = pa.schema([_with_text_types(field) for field in file.schema_arrow])
    binary_columns = [field.name for field in schema if re.search("binary|extension", str(field.type))]
    has_maps = any("map<" in str(field.type) for field in schema)
    maps = "lossy" if has_maps else None  # Asking for maps as dicts is slower, even where there are none.
    for batch in file.iter_batches(batch_size=1024, use_threads=False):
        for row in batch.cast(schema).to_pylist(maps_as_pydicts=maps):
            for name in binary_columns:
                row[name] = _json_value(row[name])
            yield row


def _with_text_types(field: pa.Field) -> pa.Field:
    """The field with text for dates, times and decimals, at any depth. Python's types would lose nanoseconds."""
    kind = field.type
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        kind = pa.string()
    elif pa.types.is_struct(kind):
        kind = pa.struct([_with_text_types(child) for child in kind])
    elif pa.types.is_map(kind):
        kind = pa.map_(_with_text_types(kind.key_field), _with_text_types(kind.item_field))
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.large_list(_with_text_types(kind.value_field))
    return field.with_type(kind)


def _json_value(value: Any) -> Any:
    """Converts bytes and extension types, at any depth. Bytes that are not UTF-8 become `{"base64": ...}`."""
    match value:
        case dict():
            return {str(_json_value(key)): _json_value(item) for key, item in value.items()}
        case list():
            return [_json_value(item) for item in value]
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return {"base64": base64.b64encode(value).decode()}
        case None | str() | int() | float():
            return value
    return str(value)
