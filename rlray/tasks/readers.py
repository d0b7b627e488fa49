"""Reads the rows of any source."""

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from rlray.errors import UserError
from rlray.tasks.csv_reader import read_csv
from rlray.tasks.sources import FORMATS, SUFFIXES, source_files


def read_json(path: Path, file: TextIO) -> Iterator[tuple[int, dict[str, Any]]]:
    """A JSONL row's number is that of its line."""
    by_line = _has_a_row_a_line(path, file)
    file.seek(0)
    for number, row in _lines(path, file) if by_line else _document(path, file):
        if not isinstance(row, dict):
            raise UserError(f"{path}, row {number} is not a JSON object, but {row!r:.80}")
        yield number, row


def _has_a_row_a_line(path: Path, file: TextIO) -> bool:
    """Each layout is often saved under the other's suffix."""
    first = next(filter(None, map(str.strip, file)), "{}")
    if path.suffix.lower() == ".json":
        return first.startswith("{") and first.endswith("}")
    return not first.startswith("[")


def _lines(path: Path, file: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file, 1):
        if line.isspace():
            continue
        try:
            yield number, from_json(line.rstrip(), cache_strings="keys")
        except ValueError as error:
            cause = f"{str(error).replace('line 1 ', '')} of {line.strip()!r:.60}"
            raise UserError(f"{path}, row {number} is not JSON: {cause}. A JSONL file has one object a line.") from None


def _document(path: Path, file: TextIO) -> Iterator[tuple[int, Any]]:
    text = file.read()
    try:
        document = from_json(text, cache_strings="keys")
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    return enumerate(document if isinstance(document, list) else [document], 1)


def read_parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        with path.open("rb") as file:
            yield from enumerate(_rows(pq.ParquetFile(file)), 1)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not readable as Parquet: {error}") from None


def _rows(file: pq.ParquetFile) -> Iterator[dict[str, Any]]:
    schema = pa.schema(map(_with_text, file.schema_arrow))
    opaque = [field.name for field in schema if re.search("binary|extension", str(field.type))]
    maps = "lossy" if any("map<" in str(field.type) for field in schema) else None  # Asking for them is slower.
    for batch in file.iter_batches(batch_size=1024, use_threads=False):
        for row in batch.cast(schema).to_pylist(maps_as_pydicts=maps):
            for name in opaque:
                row[name] = _plain(row[name])
            yield row


def _with_text(field: pa.Field) -> pa.Field:
    """Dates, times and decimals as text, at any depth. Python's own types would not hold nanoseconds."""
    kind = field.type
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        kind = pa.string()
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_with_text, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_with_text(kind.key_field), _with_text(kind.item_field))
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.large_list(_with_text(kind.value_field))
    return field.with_type(kind)


def _plain(value: Any) -> Any:
    match value:
        case dict():
            return {str(_plain(key)): _plain(item) for key, item in value.items()}
        case list():
            return list(map(_plain, value))
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return {"base64": base64.b64encode(value).decode()}
        case None | str() | int() | float():
            return value
    return str(value)


class Row(NamedTuple):
    file: Path
    number: int
    """From 1: the line of a JSONL file, the spreadsheet's row of a CSV file, otherwise the row's place."""
    values: dict[str, Any]

    @property
    def where(self) -> str:
        return f"{self.file}, row {self.number}"


def read_rows(source: str, column: str | None) -> Iterator[Row]:
    """Every row, in file order. A CSV file's header is found by `column`, if the caller needs one."""
    empty = True
    for path in source_files(source):
        for number, values in _read(path, column):
            verl = values.get("reward_model")
            if isinstance(verl, dict) and "ground_truth" in verl and values.get("answer") is None:
                values["answer"] = verl["ground_truth"]
            empty = False
            yield Row(path, number, values)
    if empty:
        raise UserError(f"{source} has no rows")


def _read(path: Path, column: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path} should be a {FORMATS} file, with a name that ends in one of {', '.join(SUFFIXES)}")
    try:
        if suffix == ".parquet":
            from rlray.tasks.readers import read_parquet  # pyarrow is slow to import.

            yield from read_parquet(path)
        else:
            with path.open("rb") as start:  # UTF-16 is known by its BOM. Windows-1252 would be a guess.
                encoding = json.detect_encoding(start.read(4))
            with path.open(encoding=encoding) as file:
                yield from read_csv(path, file, column) if suffix in (".csv", ".tsv") else read_json(path, file)
    except UnicodeDecodeError:
        raise UserError(
            f'{path} is not UTF-8 text; it may be Windows-1252. Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}") from None
