"""Scoring rows of ready-made completions in real workers, and the built-in rewards on public data."""

import itertools
import json

import pytest

from rlray import UserError
from rlray.commands import score as scoring
from tests.marks import DATA, needs_data
from tests.patience import SHORT_TIMEOUT
from tests.runs import REWARDS


def score_rows(reward, rows):
    return scoring.score_rows(reward, ((f"row {number}", row) for number, row in enumerate(rows, 1)))


def read(name):
    with (DATA / name).open() as file:
        return [json.loads(line) for line in file]


def test_parts_are_prefixed_with_their_function_only_if_there_are_several_functions():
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
def test_a_bad_row_raises_with_its_location_after_the_earlier_rows_are_scored(row, message):
    good = {"completion": 1, "answer": 1}
    results = score_rows("gsm8k", [good, row, good])
    assert next(results)["correct"] == 1
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        next(results)


def test_a_checker_that_times_itself_with_signals_works_and_its_timeout_leaves_the_row_unscored():
    """The timeout also has to cover the new worker's first parse, which is slow."""
    rows = [{"completion": reply, "answer": "1/3"} for reply in ("1/3", r"\boxed{9^{9^{9^9}}}")]
    results = score_rows({"function": "math", "options": {"timeout": 2 * SHORT_TIMEOUT}}, rows)
    assert list(results) == [{"reward": 1, "correct": 1}, {"reward": None}]


@needs_data
def test_math_accepts_the_reference_solutions_and_rejects_them_for_other_answers():
    rows = read("math500/first_250.jsonl")
    pairs = [(row, row) for row in rows] + list(itertools.pairwise(rows))
    scored_rows = []
    expected = []
    for asked, solved in pairs:
        scored_rows.append({"answer": asked["answer"], "completion": solved["solution"]})
        # "x=5" is the answer 5.
        expected.append(asked["answer"].removeprefix("x=") == solved["answer"].removeprefix("x="))
    assert [result["correct"] for result in score_rows("math", scored_rows)] == expected


@needs_data
def test_ifeval_scores_every_prompt_alike_in_the_original_and_the_columnar_layout():
    rows = [row | {"completion": row["prompt"]} for row in read("ifeval/input_data.jsonl")]
    nulls = {}
    for row in rows:
        for kwargs in row["kwargs"]:
            nulls.update(dict.fromkeys(kwargs))
    columnar_rows = []
    for row in rows:
        padded = [nulls | kwargs for kwargs in row["kwargs"]]
        columnar_rows.append(row | {"kwargs": padded})

    results = list(score_rows("ifeval", rows + columnar_rows))
    assert len(rows) == 541
    assert results[:541] == results[541:]
    for result in results:
        assert result["prompt_strict"] <= result["instruction_strict"] <= result["instruction_loose"]
    assert {result["reward"] for result in results} == {0, 1}
