"""Ready-made completions through real workers, and the built-in rewards against public data."""

import itertools
import json

import pytest

from rlray import UserError
from rlray.commands import score as scoring
from tests.marks import DATA, needs_data
from tests.runs import REWARDS


def score_rows(reward, rows):
    return scoring.score_rows(reward, ((f"row {number}", row) for number, row in enumerate(rows, 1)))


def read(name):
    with (DATA / name).open() as file:
        return list(map(json.loads, file))


def test_a_lone_functions_parts_have_plain_names_and_several_are_told_apart():
    rows = [{"completion": "#### 3", "answer": 3}, {"completion": [{"role": "assistant", "content": "4"}], "answer": 3}]
    assert list(score_rows("gsm8k", rows)) == [{"reward": n, "correct": n, "format": 0} for n in (1, 0)]
    first, _ = score_rows(["gsm8k", {"function": f"{REWARDS}:witness", "weight": 2}], rows)
    assert first == {"reward": 3, "gsm8k": 1, "gsm8k/correct": 1, "gsm8k/format": 0, "witness": 1}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": 1}, "no column 'completion'"),
        ({"completion": None, "answer": 1}, "text or a list of messages"),
        ({"completion": "1"}, "needs the column 'answer'"),
        ({"completion": "1", "answer": "many"}, "holds no number"),
    ],
)
def test_a_bad_row_is_named_after_the_rows_before_it(row, message):
    good = {"completion": 1, "answer": 1}
    results = score_rows("gsm8k", [good, row, good])
    assert next(results)["correct"] == 1
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        next(results)


def test_a_checker_that_times_itself_with_signals_works_and_its_timeout_is_no_zero():
    rows = [{"completion": reply, "answer": "1/3"} for reply in ("1/3", r"\boxed{9^{9^{9^9}}}")]
    results = score_rows({"function": "math", "options": {"timeout": 3}}, rows)
    assert list(results) == [{"reward": 1, "correct": 1}, {"reward": None}]


@needs_data
def test_math_accepts_the_reference_solutions_and_rejects_them_for_other_answers():
    rows = read("math500/first_250.jsonl")
    pairs = [(row, row) for row in rows] + list(itertools.pairwise(rows))
    results = score_rows("math", [{"answer": a["answer"], "completion": b["solution"]} for a, b in pairs])
    # "x=5" is the answer 5.
    same = [a["answer"].removeprefix("x=") == b["answer"].removeprefix("x=") for a, b in pairs]
    assert [result["correct"] for result in results] == same


@needs_data
def test_ifeval_scores_every_prompt_alike_in_the_original_and_the_columnar_layout():
    rows = [row | {"completion": row["prompt"]} for row in read("ifeval/input_data.jsonl")]
    nulls = dict.fromkeys(name for row in rows for kwargs in row["kwargs"] for name in kwargs)
    padded = [row | {"kwargs": [nulls | kwargs for kwargs in row["kwargs"]]} for row in rows]
    results = list(score_rows("ifeval", rows + padded))
    assert len(rows) == 541 and results[:541] == results[541:]
    assert all(r["prompt_strict"] <= r["instruction_strict"] <= r["instruction_loose"] for r in results)
    assert {result["reward"] for result in results} == {0, 1}
