"""Reads the rows of a source: finds its files, and picks a reader for each. The JSON reader is here too."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from pydantic_core import from_json

from rlray.config import is_hub
from rlray.errors import UserError
from rlray.tasks.csv_reader import BOM, read_csv
from rlray.tasks.files import FORMATS, SUFFIXES, local_files


class Row(NamedTuple):
    """A row's values, and where it was read."""

    file: Path
    number: int
    """From 1: the line of a JSONL file, the spreadsheet's row of a CSV file, and otherwise the row's position."""
    values: dict[str, Any]
    warning: str | None = None
    """Why the row may have been misread."""

    @property
    def where(self) -> str:
        """The row's location, for messages."""
        return f"{self.file}, row {self.number}"


def source_files(source: str) -> list[Path]:
    """The local files of a source, in the order of their rows. A hub dataset is downloaded unless it is cached."""
    if is_hub(source):
        from rlray.tasks.hub import hub_files  # The hub's client is slow to import.

        return hub_files(source)
    return local_files(source)


def read_rows(source: str, column: str | None, rules: int = 2) -> Iterator[Row]:
    """Yields every row, in file order. A CSV file's header is found by `column`, if the caller needs one.

    `rules` is `env.row_rules`. Under 1 the rows are those that the first release read, which its checkpoints identify.
    """
    empty = True
    for path in source_files(source):
        for row in _read_file(path, column, first_release=rules == 1):
            _add_verl_answer(row.values)
            empty = False
            yield row
    if empty:
        raise UserError(f"{source} has no rows")


def _add_verl_answer(values: dict[str, Any]) -> None:
    """Copies verl's `reward_model.ground_truth` to `answer`, which the built-in rewards read."""
    reward_model = values.get("reward_model")
    if isinstance(reward_model, dict) and "ground_truth" in reward_model and values.get("answer") is None:
        values["answer"] = reward_model["ground_truth"]


def _read_file(path: Path, column: str | None, first_release: bool) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix not in (*SUFFIXES, ".arrow"):
        raise UserError(f"{path} should be a {FORMATS} file, with a name that ends in one of {', '.join(SUFFIXES)}")
    try:
        if suffix in (".parquet", ".arrow"):
            from rlray.tasks.arrow_reader import read_arrow, read_parquet  # pyarrow is slow to import.

            rows = read_arrow(path) if suffix == ".arrow" else read_parquet(path, as_stored=first_release)
            for number, values in rows:
                yield Row(path, number, values)
        elif suffix in (".csv", ".tsv"):
            with _open_text(path) as file:
                for number, values, warning in read_csv(path, file, column, exact_headers=first_release):
                    yield Row(path, number, values, warning)
        else:
            with _open_text(path) as file:
                for number, values in _read_json(path, file, column):
                    yield Row(path, number, values)
    except UnicodeDecodeError:
        raise UserError(
            f'{path} is not UTF-8 text; it may be Windows-1252. Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}") from None


def _open_text(path: Path) -> TextIO:
    """Opens UTF-8, or UTF-16 with a BOM. Windows-1252 has no mark, so reading it would be a guess."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding)


def _read_json(path: Path, file: TextIO, column: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields (row number, row) pairs of a JSONL or JSON file. A JSONL row's number is that of its line."""
    read = _read_json_lines if _is_json_lines(path, file) else _read_json_document
    file.seek(0)
    rows = read(path, file)
    first_rows = list(itertools.islice(rows, 2))
    if len(first_rows) == 1 and isinstance(first_rows[0][1], dict):
        file.seek(0)
        layout = _table_layout(first_rows[0][1], column)
        if layout and not file.read(1024).lstrip().startswith("["):
            raise UserError(
                f"{path} is one object that holds an entire table, {layout}. Save one object for each row, as pandas "
                "does with to_json(orient='records', lines=True). If it is one row, put it into a list."
            )
    for number, row in itertools.chain(first_rows, rows):
        if not isinstance(row, dict):
            raise UserError(f"{path}, row {number} is not a JSON object, but {row!r:.80}")
        yield number, row


def _table_layout(document: dict[str, Any], column: str | None) -> str | None:
    """Describes how a file's only object holds a table. Returns None if it looks like a single row."""
    if document.keys() in ({"columns", "index", "data"}, {"columns", "data"}, {"schema", "data"}):
        return "in pandas' layout `split` or `table`"
    values = list(document.values())
    if not values:
        return None
    if all(isinstance(value, dict) and value and value.keys() == values[0].keys() for value in values):
        is_numbered = all(key.isdigit() for key in document) or all(key.isdigit() for key in values[0])
        if is_numbered or len(values) > 1 or column in document:
            return "by column or by index, as pandas' to_json() writes by default"
    if all(isinstance(value, list) and len(value) == len(values[0]) > 1 for value in values):
        holds_prompts = column in document and isinstance(document[column][0], str | list)
        if holds_prompts or (column is None and len(values) > 1):
            return "with a list for each column"
    if column not in document:
        for key in ("data", "rows", "train", "examples", "tasks"):
            rows = document.get(key)
            if isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows):
                return f"under the key {key!r}"
    return None


def _is_json_lines(path: Path, file: TextIO) -> bool:
    """Tells JSONL from JSON by the first line with text, since each is often saved under the other's suffix."""
    first = next((line.strip() for line in file if line.strip()), "{}")
    if path.suffix.lower() == ".json":
        return first.startswith("{") and first.endswith("}")
    return not first.startswith("[")


def _read_json_lines(path: Path, file: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file, 1):
        line = line.removeprefix(BOM)  # Each of the files that were joined may have begun with one.
        if not line or line.isspace():
            continue
        try:
            yield number, from_json(line.rstrip(), cache_strings="keys")
        except ValueError as error:
            cause = f"{str(error).replace('line 1 ', '')} of {line.strip()!r:.60}"
            raise UserError(f"{path}, row {number} is not JSON: {cause}. A JSONL file has one object a line.") from None


def _read_json_document(path: Path, file: TextIO) -> Iterator[tuple[int, Any]]:
    text = file.read()
    try:
        document = from_json(text, cache_strings="keys")
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    rows = document if isinstance(document, list) else [document]
    return enumerate(rows, 1)
