"""The built-in rewards `gsm8k` and `math`."""

import pytest

from rlray import UserError
from rlray.rewards.builtin.gsm8k import Gsm8k
from rlray.rewards.builtin.math import Math


@pytest.mark.parametrize(
    ("reply", "answer", "correct"),
    [
        ("#### 42\n" + "So 7 it is. " * 42, "6 * 7 = <<6*7=42>>42\n#### 42", True),
        ("-3", "3", False),
        ("It falls to \N{MINUS SIGN}3.", -3, True),
        ("A loss: -$3", "#### -3", True),
        ("16-3", 3, True),
        ("5,600", "5600", True),
        ("$5600.00.", "#### 5,600", True),
        ("1,2,3", 3, True),
        ("7", "007", True),
        ("It is .5", 0.5, True),
        ("0.00001", 1e-5, True),
        ("3/4", 0.75, True),
        ("3/0", 3, False),
        ("18.5", 18, False),
        ("9" * 5000, 9, False),
        ("", 0, False),
        (r"\boxed{1} #### 2 <answer>3 eggs</answer> 4", 3, True),
        ("7 <answer>none</answer>", 7, False),
        (r"\boxed{0} no, \boxed{\$1{,}200 \text{ per m}^2} #### 2", 1200, True),
        (r"\boxed{2 + 3 = 5}", 5, True),
        (r"\boxed{-\frac{1}{2}}", -0.5, True),
        (r"\boxed{4} and \boxed{5", 4, True),
        ("#### Step 1\nIt makes 9", 9, True),
        ("<think>#### 5</think> 6", 6, True),
        ("5</think> No idea.", 5, False),
        ("<think>It is 5", 5, False),
    ],
    ids=lambda value: str(value)[:24],
)
def test_gsm8k_compares_the_final_number(reply, answer, correct):
    (result,) = Gsm8k()([reply], answer=[answer])
    assert result["reward"] == result["correct"] == correct


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("<think>Hm.</think>\n<answer>1</answer>\n", 1.25),
        ("Hm.</think><answer>2</answer>", 0.25),
        ("<answer>1</answer>", 1),
        ("<think></think><answer>1</answer>", 1),
        ("<think>Hm.</think><answer>1</answer> Bye.", 1),
        ("<think>Hm.</think><answer>2</answer><answer>1</answer>", 1),
    ],
)
def test_gsm8k_gives_credit_for_the_format_if_asked(reply, reward):
    gsm8k = Gsm8k(column="label", format_credit=0.25)
    (result,) = gsm8k([reply], label=[1])
    assert result["reward"] == reward


@pytest.mark.parametrize(
    ("reply", "answer", "correct"),
    [
        (r"So \boxed{0.5}. The answer is not $3$.", r"\frac{1}{2}", True),
        (r"<answer>\sqrt{8}</answer>", r"$2\sqrt{2}$", True),
        (r"<answer>$x + 1$</answer>", r"First 3, so $\boxed{1+x}$.", True),
        ("It is 1200.", "3 + 4\n#### 1,200", True),
        (r"\boxed{7}", 7, True),
        (r"\boxed{(2, 1)}", "(1, 2)", False),
        (r"<think>\boxed{7}</think> I give up.", 7, False),
        (r"\boxed{\frac{", 7, False),
    ],
)
def test_math_accepts_an_equivalent_answer(reply, answer, correct):
    assert Math(column="label")([reply], label=[answer]) == [{"reward": correct, "correct": correct}]


@pytest.mark.parametrize("reward", [Gsm8k(), Math()])
@pytest.mark.parametrize("answer", [None, "", float("nan"), ["1"]])
def test_a_task_without_an_answer_is_an_error_rather_than_a_zero_reward(reward, answer):
    with pytest.raises(UserError, match="the column 'answer'"):
        reward(["1"], answer=[answer])
