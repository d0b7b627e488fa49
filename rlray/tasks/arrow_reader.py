"""Reads Parquet files, and the Arrow files of `save_to_disk`, as rows of JSON values."""

import base64
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from rlray.errors import UserError

# Arrow gives a struct the keys of all rows, as nulls. Below these names the model would be shown them.
_FOR_THE_MODEL = {"tools", "tool_calls", "function_call", "chat_template_kwargs"}
_JSON_TYPE = "extension<arrow.json>"


def read_parquet(path: Path, as_stored: bool = False) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields (row number from 1, row) pairs. `as_stored` leaves JSON as text, and keeps every null."""
    try:
        with path.open("rb") as file:
            parquet = pq.ParquetFile(file, arrow_extensions_enabled=True)
            batches = parquet.iter_batches(batch_size=1024, use_threads=False)
            yield from _rows(path, parquet.schema_arrow, batches, as_stored)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not readable as Parquet: {error}") from None


def read_arrow(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields (row number from 1, row) pairs of a file in Arrow's streaming format."""
    try:
        with path.open("rb") as file, pa.ipc.open_stream(file) as stream:
            yield from _rows(path, stream.schema, stream, as_stored=False)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not readable as an Arrow stream, which `save_to_disk` writes: {error}") from None


def _rows(
    path: Path, stored_schema: pa.Schema, batches: Iterable[pa.RecordBatch], as_stored: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    for name in stored_schema.names:
        if stored_schema.names.count(name) > 1 and not as_stored:
            raise UserError(f"{path}: the column {name!r} is repeated")
    schema = pa.schema([_with_text_types(field) for field in stored_schema])
    binary_columns = [field.name for field in schema if re.search("binary|extension", str(field.type))]
    packed_columns = [field for field in schema if _needs_restoring(field) and not as_stored]
    has_maps = any("map<" in str(field.type) for field in schema)
    maps = "lossy" if has_maps else None  # Asking for maps as dicts is slower, even where there are none.
    number = 0
    for batch in batches:
        for row in batch.cast(schema).to_pylist(maps_as_pydicts=maps):
            number += 1
            for name in binary_columns:
                row[name] = _json_value(row[name])
            for field in packed_columns:
                try:
                    row[field.name] = _restored(row[field.name], field.type, field.name in _FOR_THE_MODEL)
                except ValueError as error:
                    raise UserError(f"{path}, row {number}: the JSON in {field.name!r} is invalid: {error}") from None
            yield number, row


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _with_text_types(field: pa.Field) -> pa.Field:
    """The field with text for dates, times and decimals, at any depth. Python's types would lose nanoseconds.

    A duration becomes its count in the column's unit.
    """
    kind = field.type
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        kind = pa.string()
    elif pa.types.is_struct(kind):
        kind = pa.struct([_with_text_types(child) for child in kind])
    elif pa.types.is_map(kind):
        kind = pa.map_(_with_text_types(kind.key_field), _with_text_types(kind.item_field))
    elif _is_list(kind):
        kind = pa.large_list(_with_text_types(kind.value_field))
    return field.with_type(kind)


def _needs_restoring(field: pa.Field) -> bool:
    description = f"{field.name}: {field.type}"
    return _JSON_TYPE in description or any(f"{name}: " in description for name in _FOR_THE_MODEL)


def _restored(value: Any, kind: pa.DataType, drop_nulls: bool) -> Any:
    """The value as it was before Arrow stored it: JSON is decoded, and with `drop_nulls` structs lose their nulls."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return from_json(value)
    if _is_list(kind):
        return [_restored(item, kind.value_type, drop_nulls) for item in value]
    if pa.types.is_map(kind):
        return {key: _restored(item, kind.item_type, drop_nulls) for key, item in value.items()}
    if not pa.types.is_struct(kind):
        return value
    restored = {}
    for field in kind:
        if value[field.name] is not None or not drop_nulls:
            restored[field.name] = _restored(value[field.name], field.type, drop_nulls or field.name in _FOR_THE_MODEL)
    return restored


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
