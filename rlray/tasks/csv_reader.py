"""Reads CSV and TSV as spreadsheets save them. Every value stays text."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rlray.errors import UserError

HEADER_WITHIN = 30
"""The header is looked for in this many lines."""
BOM = "\ufeff"
_LONGEST_NAME = 100
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
csv.field_size_limit(2**31 - 1)  # The default is shorter than a long prompt.


def column_name(header: str) -> str:
    """` Ground Truth` becomes `ground_truth`, which a reward function can take as an argument."""
    return "_".join(header.lower().split())


def read_csv(
    path: Path, file: TextIO, column: str | None, exact_headers: bool = False
) -> Iterator[tuple[int, dict[str, Any], str | None]]:
    """Yields each row's number as a spreadsheet shows it, its values, and a warning if it may have been misread.

    The header is the first row that names `column`. Without a column it is the first row with text. Files that were
    joined repeat it, and with `exact_headers` only an identical row counts as such a repeat.
    """
    head = list(itertools.islice(file, HEADER_WITHIN))
    if not "".join(head).strip():
        return
    separator, header_index = _find_header(path, head, column)
    lines: Iterator[str] = itertools.chain(head, file)
    if not exact_headers:
        lines = _without_inner_marks(path, lines, header_line=head[header_index])
    records = _records(path, lines, separator, header_index)
    header_number, header = next(records)
    names = _column_names(path, header_number, header)
    # Cells after the last named column may be left out.
    width = max(index for index, name in enumerate(names, 1) if name)
    # The first column may have values and no name, which is how pandas saves its index.
    unnamed = [index for index, name in enumerate(names) if index > 0 and not name]
    for number, cells in records:
        is_blank = not "".join(cells).strip()
        if is_blank or cells == header:
            continue
        if not exact_headers and _repeats_header(path, number, cells, names):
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
        row = {name: value for name, value in zip(names, values, strict=False) if name}
        yield number, row, _swallowed_rows(row) if separator == "\t" else None


def _without_inner_marks(path: Path, lines: Iterator[str], header_line: str) -> Iterator[str]:
    """Removes the byte order mark, and Excel's `sep=` line, with which each of several joined files may begin."""
    glued_header = BOM + header_line.strip()
    for number, line in enumerate(lines, 1):
        if BOM in line:
            line = line.removeprefix(BOM)
            if line.rstrip().endswith(glued_header):
                raise UserError(f"{path}, line {number} runs into the header of a joined file. Add a line break.")
        yield "\n" if line.startswith("sep=") and len(line.rstrip("\r\n")) == len("sep=;") else line


def _repeats_header(path: Path, number: int, cells: list[str], names: list[str]) -> bool:
    """Whether a row is the header of a joined file, in any spelling. Refuses one with the columns in another order."""
    for cell in cells:
        if cell and (len(cell) > _LONGEST_NAME or column_name(cell) not in names):
            return False
    found = [column_name(cell) for cell in cells if cell]
    expected = [name for name in names if name]
    if found != expected and sorted(found) == sorted(expected):
        raise UserError(f"{path}, row {number} is a second header, with the columns in another order: {found!s:.80}")
    return found == expected


def _swallowed_rows(row: dict[str, str]) -> str | None:
    """In a TSV file that was written without quoting, a cell that starts with a quote runs on to the next one."""
    for name, value in row.items():
        if "\t" in value and "\n" in value:
            return (
                f"the cell of {name!r} holds both tabs and line breaks: {value!r:.80}. If the file has no quoting, its "
                'opening " has swallowed the rows up to the next one. Save the file with quoting, or as JSONL.'
            )
    return None


def _column_names(path: Path, number: int, header: list[str]) -> list[str]:
    names = [column_name(cell) for cell in header]
    if not any(names):
        raise UserError(f"{path}, row {number} should be the header, but it names no column")
    for name in names:
        if name and names.count(name) > 1:
            raise UserError(f"{path}, row {number}: the column {name!r} is repeated")
    return names


def _find_header(path: Path, head: list[str], column: str | None) -> tuple[str, int]:
    """Returns the separator and the header's row index, from the first lines of a file."""
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"  # The earlier one wins a tie.
    tables = {separator: _rows_as_names(head, separator) for separator in separators}
    if column is not None:
        return _find_header_with(column_name(column), path, tables)
    header_index = next(index for index, line in enumerate(head) if line.strip())
    separator = max(tables, key=lambda separator: len(tables[separator][header_index]))
    return separator, header_index


def _rows_as_names(head: list[str], separator: str) -> list[list[str]]:
    """For each row, the column names that it would give as a header."""
    rows = []
    for cells in _reader(head, separator):
        rows.append([column_name(cell) for cell in cells if cell.strip()])
    return rows


def _find_header_with(column: str, path: Path, tables: dict[str, list[list[str]]]) -> tuple[str, int]:
    """Returns the separator and the index of the row that names `column`. `tables` has the rows by separator."""
    candidates = []
    for separator, rows in tables.items():
        candidates += [(separator, index) for index, names in enumerate(rows) if column in names]
    if not candidates:
        first_rows = itertools.chain.from_iterable(rows[:5] for rows in tables.values())
        widest = max(first_rows, key=len)
        raise UserError(f"{path} has no column {column!r}. Its header seems to be {widest!s:.200}")

    def preference(candidate: tuple[str, int]) -> tuple[bool, int]:
        separator, index = candidate
        may_be_title = len(tables[separator][index]) == 1
        return may_be_title, index

    separator, header_index = min(candidates, key=preference)
    rows = tables[separator]
    for number, names in enumerate(rows[:header_index], 1):
        if len(names) >= max(2, len(rows[header_index])):
            raise UserError(
                f"{path}: row {number} looks like the header, but {column!r} is in row {header_index + 1}. "
                "Remove the rows above the header."
            )
    return separator, header_index


def _reader(lines: Iterator[str] | list[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _records(path: Path, lines: Iterator[str], separator: str, skip: int) -> Iterator[tuple[int, list[str]]]:
    """Yields (row number, cells) pairs, after the first `skip` rows."""
    number = skip
    for _ in itertools.islice(_reader(lines, separator), skip):
        pass  # These are not read strictly, since a title may have stray quotes.
    try:
        for number, cells in enumerate(_reader(lines, separator, strict=True), skip + 1):
            yield number, cells
    except csv.Error as error:
        raise UserError(
            f"{path}, row {number + 1} has a stray double quote ({error}). "
            'Put the whole value in double quotes, and write each one inside it as "".'
        ) from None
