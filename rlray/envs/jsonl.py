"""Reads a JSONL dataset."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlray.errors import UserError


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its line number. Blank lines are skipped."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield number, _parse(line, f"{path}, line {number}")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as JSONL in UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from None


def _parse(line: str, where: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
        if "\\ud" in line.lower():
            json.dumps(row, ensure_ascii=False).encode()  # No tokenizer takes half a surrogate pair.
    except json.JSONDecodeError as error:
        raise UserError(f"{where} is not JSON: {error.msg}. A JSONL file has one object a line.") from None
    except UnicodeEncodeError:
        raise UserError(f"{where} has a \\u escape that is half of a character") from None
    if not isinstance(row, dict):
        raise UserError(f"{where} is not a JSON object. A JSONL file has one object a line.")
    return row
