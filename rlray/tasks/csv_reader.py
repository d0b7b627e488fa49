"""Reads CSV and TSV as spreadsheets save them. Every value stays text."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rlray.errors import UserError

HEADER_WITHIN = 30
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
csv.field_size_limit(2**31 - 1)  # The default is shorter than a long prompt.


def column_name(header: str) -> str:
    """` Ground Truth` becomes `ground_truth`, which a reward function can take as an argument."""
    return "_".join(header.lower().split())


def read_csv(path: Path, file: TextIO, column: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Rows are numbered as a spreadsheet shows them. The header is the first row that names `column`, if given."""
    head = list(itertools.islice(file, HEADER_WITHIN))
    if not "".join(head).strip():
        return
    separator, above = _find_header(path, head, column and column_name(column))
    records = _records(path, itertools.chain(head, file), separator, above)
    _, header = next(records)
    names = list(map(column_name, header))
    if not any(names):
        raise UserError(f"{path}, row {above + 1} should be the header, but it names no column")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}, row {above + 1}: the column {repeated[0]!r} is repeated")
    width = max(index for index, name in enumerate(names, 1) if name)
    unnamed = [index for index, name in enumerate(names) if index and not name]  # pandas puts its index first.
    for number, cells in records:
        if not any(map(str.strip, cells)) or cells == header:  # Files that were joined repeat their header.
            continue
        if not width <= len(cells) <= len(names):
            raise UserError(
                f"{path}, row {number} should have {width} cells like the header, but has {len(cells)}: {cells!s:.80}. "
                f"A value that holds {separator!r} or a line break needs double quotes."
            )
        if unnamed and any(cell.strip() for index, cell in enumerate(cells) if index in unnamed):
            raise UserError(f"{path}, row {number} has a value in a column that has no name")
        # In text of several lines, such as code, the outer spaces may be meant.
        values = [cell if "\n" in cell else cell.strip(" ") for cell in cells]
        if "" in values[:width] and _TOTAL.fullmatch(values[0]):
            raise UserError(f"{path}, row {number} looks like a row of totals. Remove it.")
        yield number, {name: value for name, value in zip(names, values, strict=False) if name}


def _find_header(path: Path, head: list[str], column: str | None) -> tuple[str, int]:
    """The separator, and the number of rows above the header."""
    tables = {
        separator: [[column_name(cell) for cell in cells if cell.strip()] for cells in _reader(head, separator)]
        for separator in ("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|")
    }
    if column is None:
        above = next(index for index, line in enumerate(head) if line.strip())
        return max(tables, key=lambda separator: len(tables[separator][above])), above
    found = [(key, index) for key, rows in tables.items() for index, names in enumerate(rows) if column in names]
    if not found:
        widest = max((names for rows in tables.values() for names in rows[:5]), key=len)
        raise UserError(f"{path} has no column {column!r}. Its header seems to be {widest!s:.200}")
    # A row with nothing but that name may be a title.
    separator, above = min(found, key=lambda at: (len(tables[at[0]][at[1]]) == 1, at[1]))
    rows = tables[separator]
    for number, names in enumerate(rows[:above], 1):
        if len(names) >= max(2, len(rows[above])):
            raise UserError(
                f"{path}: row {number} looks like the header, but {column!r} is in row {above + 1}. "
                "Remove the rows above the header."
            )
    return separator, above


def _reader(lines: Iterator[str] | list[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _records(path: Path, lines: Iterator[str], separator: str, skip: int) -> Iterator[tuple[int, list[str]]]:
    number = skip
    for _ in itertools.islice(_reader(lines, separator), skip):
        pass  # A title's quotes need not be in order.
    try:
        for number, cells in enumerate(_reader(lines, separator, strict=True), skip + 1):
            yield number, cells
    except csv.Error as error:
        raise UserError(
            f"{path}, row {number + 1} has a stray double quote ({error}). "
            'Put the whole value in double quotes, and write each one inside it as "".'
        ) from None
