"""Replies and references that differ a little from ones that a built-in reward could misread."""

import pytest

from rlray import UserError
from rlray.rewards.builtin.gsm8k import Gsm8k
from rlray.rewards.builtin.math import Math


@pytest.mark.parametrize(
    ("reply", "reference", "reward"),
    [
        (r"\boxed{3 \times 10^{-12}}", r"4 \times 10^{-12}", 0),
        (r"\boxed{3\cdot 10^{-12}}", "3e-12", 1),
        (r"\boxed{\frac{1}{2^{40}}}", r"\frac{1}{2^{41}}", 0),
        (r"\boxed{\text{ACB}}", r"\text{ABC}", 0),
        (r"\boxed{5\,\mathrm{kg}}", r"5\,\mathrm{g}", 0),
        (r"\boxed{5\text{ kg}}", "5", 1),
        (r"Answer: 3\pi", "3", 0),
        (r"The answer is $3\pi$.", r"3\pi", 1),
        ("**Final answer:** -1/2", r"-\frac12", 1),
        (r"\boxed{4}. Actually no, I made a mistake: \boxed{6}", "4", 0),
        (r"It is \boxed{1} or \boxed{2} or \boxed{3}", "3", 0),
        (r"\boxed{(2,1)}", "(1,2)", 0),
        (r"\boxed{1000001}", "1000000", 0),
        (r"\boxed{[0,1)}", "[0,1]", 0),
        (r"<think>\boxed{7}</think>I do not know", "7", 0),
    ],
)
def test_math(reply, reference, reward):
    assert Math()([reply], answer=[reference])[0]["reward"] == reward


@pytest.mark.parametrize(
    ("reply", "reference", "reward"),
    [
        ("#### 1200", "1.2E+03", 1),
        ("The answer is 3.", "1.2E+03", 0),
        ("The answer is 2.75", "2 3/4", 1),
        ("The answer is 1234567", "1\u202f234\u202f567", 1),
        ("## 3. Result\nThe answer is 18.", "3", 0),
        ("The answer is \u22125", "-5", 1),
        ("The answer is 5", "-5", 0),
        ("The answer is $1,250.50.", "1250.5", 1),
        ("The answer is .5", "0.5", 1),
        ("The answer is 50", "12,50", 0),
    ],
)
def test_gsm8k(reply, reference, reward):
    assert Gsm8k()([reply], answer=[reference])[0]["reward"] == reward


@pytest.mark.parametrize("reward", [Math(), Gsm8k()])
@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#NAME?", "#WERT!", "Err:502"])
def test_a_spreadsheets_error_is_no_answer(reward, cell):
    with pytest.raises(UserError, match="a spreadsheet's error"):
        reward.check_row({"answer": cell})
