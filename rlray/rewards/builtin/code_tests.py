"""Reads a row's tests, in the layouts of MBPP, HumanEval, APPS and LiveCodeBench."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlray.errors import UserError

COLUMNS = ("tests", "test_list", "test", "input_output", "public_test_cases")
# A function's result is compared as JSON, which has no tuples. APPS wraps most expected values in a list.
_COMPARE = """
import json
def as_json(value):
    return json.loads(json.dumps(value))
"""


@dataclass(frozen=True)
class Tests:
    """Either statements that call the reply's functions, or pairs of its input and its expected output."""

    statements: list[str] = field(default_factory=list)
    setup: str = ""
    entry_point: str | None = None
    pairs: list[tuple[str, str]] = field(default_factory=list)


def read_tests(row: Mapping[str, Any], column: str | None) -> Tests:
    """Raises a UserError if the row has no tests, or if they cannot be read."""
    present = [name for name in ([column] if column else COLUMNS) if row.get(name)]
    if not present:
        raise UserError(f"the row has no tests in {' or '.join(map(repr, [column] if column else COLUMNS))}")
    try:
        tests = _read(row, row[present[0]])
        for source in [tests.setup, *tests.statements]:
            ast.parse(source)
    except (ValueError, TypeError, LookupError, SyntaxError) as error:
        raise UserError(f"the tests in {present[0]!r} cannot be read: {type(error).__name__}: {error}") from None
    if not tests.statements and not tests.pairs:
        raise UserError(f"the column {present[0]!r} has no test, so any reply would pass")
    return tests


def _read(row: Mapping[str, Any], value: Any) -> Tests:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = json.loads(value)
    if isinstance(value, dict):
        return _from_pairs(list(zip(value["inputs"], value["outputs"], strict=True)), value.get("fn_name"), wraps=True)
    if isinstance(value, list) and all(isinstance(case, dict) for case in value):
        return _from_cases(row, value)

    entry_point = row.get("entry_point")
    statements = [value] if isinstance(value, str) else list(value)
    statements = [_with_check_called(statement, entry_point) for statement in statements]
    setup = "\n".join([*(row.get("test_imports") or ()), row.get("test_setup_code") or ""])
    return Tests(statements, setup, entry_point)


def _with_check_called(source: str, entry_point: str | None) -> str:
    """HumanEval only defines `check`. Tests that only define things would pass every reply."""
    body = ast.parse(source).body
    if any(
        not isinstance(node, ast.FunctionDef | ast.Import | ast.ImportFrom | ast.Assign | ast.ClassDef) for node in body
    ):
        return source
    if entry_point and any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in body):
        return f"{source}\ncheck({entry_point})"
    raise ValueError("they run nothing. Write asserts, or `def check(candidate)` with a column `entry_point`")


def _from_cases(row: Mapping[str, Any], cases: list[dict[str, Any]]) -> Tests:
    private = row.get("private_test_cases")
    if private:
        if isinstance(private, str) and not private.startswith("["):
            raise ValueError("private_test_cases is a compressed pickle. Save it as JSON, or remove the column")
        cases = cases + (json.loads(private) if isinstance(private, str) else private)
    pairs = [(case["input"], case["output"]) for case in cases]
    if not any(case.get("testtype") == "functional" for case in cases):
        return _from_pairs(pairs, None, wraps=False)
    metadata = json.loads(row["metadata"]) if isinstance(row["metadata"], str) else row["metadata"]
    calls = [([json.loads(line) for line in given.splitlines()], json.loads(expected)) for given, expected in pairs]
    return _from_pairs(calls, metadata["func_name"], wraps=False)


def _from_pairs(pairs: list[tuple[Any, Any]], function: str | None, wraps: bool) -> Tests:
    if not function:
        return Tests(pairs=[(_as_text(given), _as_text(expected)) for given, expected in pairs])
    if not function.isidentifier():
        raise ValueError(f"{function!r:.40} is no function's name")
    statements = []
    for arguments, expected in pairs:
        is_wrapped = wraps and isinstance(expected, list) and len(expected) == 1
        accepted = json.dumps([expected, *expected] if is_wrapped else [expected])
        statements.append(
            f"assert as_json({function}(*json.loads({json.dumps(arguments)!r}))) in json.loads({accepted!r})"
        )
    return Tests(statements, _COMPARE, function)


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)
