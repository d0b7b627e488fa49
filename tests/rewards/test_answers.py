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


def assert_scores(reward, reply, answer, right):
    (result,) = reward([reply], answer=[answer])
    assert result["reward"] == right


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        (r"\boxed{9.1 \times 10^{-31}}", r"1.6 \times 10^{-19}", 0),
        (r"\boxed{16 \times 10^{-20}}", r"1.6 \times 10^{-19}", 1),
        (r"\boxed{2^{-60}}", "2^{-61}", 0),
        (r"\boxed{\frac{1}{2^{61}}}", "2^{-61}", 1),
        (r"\boxed{1 + 2^{-60}}", "1 + 2^{-61}", 0),
        (r"\boxed{0.0000031}", "0.0000027", 0),
        (r"\boxed{0.000003}", "0.0000027", 0),
        (r"\boxed{0}", "0.0000001", 0),
        (r"\boxed{(1, 0.0000031)}", "(1, 0.0000027)", 0),
        (r"\boxed{0.1234567}", "0.1234568", 0),
        (r"\boxed{1.0000001}", "1", 0),
        (r"\boxed{0.333333}", r"\frac13", 1),
        (r"\boxed{0.3}", 0.1 + 0.2, 1),
        (r"\boxed{0.00001}", "1e-5", 1),
        (r"\boxed{10^{-5}}", "1e-5", 1),
        (r"\boxed{2400}", "2.40E+03", 1),
        (r"\boxed{602 \cdot 10^{21}}", r"6.02 \times 10^{23}", 1),
        (r"\boxed{2400}", "2\u00a0400", 1),
        (r"\boxed{1.5}", "1 1/2", 1),
        (r"\boxed{0.\overline{3}}", "1/3", 1),
    ],
)
def test_math_compares_numbers_of_any_size_and_notation(reply, answer, right):
    assert_scores(Math(), reply, answer, right)


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        (r"\boxed{BAC}", "ABC", 0),
        (r"\boxed{\text{ABC}}", "ABC", 1),
        (r"\boxed{silent}", "listen", 0),
        (r"\boxed{yx}", "xy", 1),
        (r"\boxed{5 \text{ cm}}", r"5 \text{ km}", 0),
        (r"\boxed{5 \text{ cm}}", "5", 1),
        (r"\boxed{5}", r"5 \text{ km}", 1),
        (r"\boxed{5 \text{ kilometres}}", "5 km", 1),
        (r"\boxed{5 \text{ cm}^2}", r"5 \text{ cm}^3", 0),
        (r"\boxed{5 \text{ cm}^2}", r"5 \text{ square centimeters}", 1),
        (r"\boxed{30^\circ}", r"30 \text{ degrees}", 1),
        (r"\boxed{30^\circ}", r"30 \text{ radians}", 0),
        (r"\boxed{\$5}", r"5 \text{ cents}", 0),
        (r"\boxed{5 m}", "5", 1),
        (r"\boxed{5m}", r"5 \text{ m}", 1),
        (r"\boxed{2ab}", "2", 0),
        (r"\boxed{3t}", "3s", 0),
        (r"\boxed{52_8}", "52_9", 0),
        (r"\boxed{2 \text{ million}}", "2", 0),
        (r"\boxed{2 \text{ million}}", "2,000,000", 1),
        (r"\boxed{5 \text{ cm}, 7 \text{ cm}}", r"5 \text{ cm}, 6 \text{ cm}", 0),
    ],
)
def test_math_compares_words_and_units(reply, answer, right):
    assert_scores(Math(), reply, answer, right)


BOTH_BOXES = r"It factors, so the roots are $\boxed{2}$ and $\boxed{5}$."


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        (r"Answer: 2\sqrt{3}", r"2\sqrt{3}", 1),
        (r"Answer: 2\sqrt{3}", "2", 0),
        (r"It comes to 2\sqrt{3}.", "2", 0),
        ("Final Answer: **3/4**", r"\frac{3}{4}", 1),
        ("Final Answer: **3/4**", "3", 0),
        ("The answer is 5 because 2 + 3 is not 6.", "5", 1),
        ("The answer is 12 or 15.", "15", 0),
        ("The answer is Evelyn.", r"\text{Evelyn}", 1),
        ("It is 5 cm.", r"5 \text{ km}", 0),
        (r"So \boxed{12}. Wait, that is wrong. It is \boxed{15}.", "15", 1),
        (r"So \boxed{12}. Wait, that is wrong. It is \boxed{15}.", "12", 0),
        (r"So \boxed{12}. Wait, that is wrong. The answer is 15.", "12", 0),
        (r"\boxed{12}, \boxed{15}", "15", 0),
        (r"\boxed{12} or \boxed{15}", "15", 0),
        ("\\boxed{12}\n\\boxed{15}", "15", 0),
        (r"It could be \boxed{12}. It might also be \boxed{15}.", "15", 0),
        (r"The answer is \boxed{12}. The answer is \boxed{15}.", "15", 0),
        (r"One side is \boxed{3}, so the total is \boxed{15}.", "15", 1),
        (r"\boxed{2} and \boxed{5}", BOTH_BOXES, 1),
        (r"\boxed{5, 2}", BOTH_BOXES, 1),
        (r"\boxed{5}", BOTH_BOXES, 0),
        (r"$x = \boxed{5}$, $y = \boxed{2}$", r"$x = \boxed{2}$ and $y = \boxed{5}$", 0),
        ("#### 1. Add\n40 + 44 = 84\n#### 2. Conclude\nThe answer is 84.", "84", 1),
    ],
)
def test_math_finds_the_whole_final_answer(reply, answer, right):
    assert_scores(Math(), reply, answer, right)


HEADINGS = "#### 1. Add\n40 + 44 = 84\n#### 2. Conclude\nThe answer is 84."


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        (HEADINGS, "84", 1),
        (HEADINGS, "2", 0),
        ("#### 1\n40 + 44\n#### 2\nThat makes 84.", "84", 1),
        ("#### 1. Add\n40 + 44\n#### 84", "84", 1),
        ("#### 18 dollars\nfor 9 eggs", "18", 1),
        ("The answer is 84. Check: 84 - 44 = 40.", "84", 1),
        ("Answer: 3 cats have 4 legs each. That is 12.", "12", 1),
        (r"\boxed{12} or \boxed{15}", "15", 0),
        (r"\boxed{12, 15}", "12", 0),
        ("It is 12 or 15.", "15", 0),
        (r"\boxed{2\sqrt{3}}", "2", 0),
        (r"\boxed{2^{10}}", "2", 0),
        (r"\boxed{1\frac{1}{2}}", "1.5", 1),
        ("The area is 12 m^2.", "12", 1),
        ("It is $1.5 million.", "1500000", 1),
    ],
)
def test_gsm8k_reads_no_heading_guess_or_piece_of_a_formula_as_the_answer(reply, answer, right):
    assert_scores(Gsm8k(), reply, answer, right)


@pytest.mark.parametrize(
    ("cell", "right", "wrong"),
    [
        ("2.40E+03", "2400", "3"),
        ("1e-3", "0.001", "3"),
        ("2\u00a0400", "2400", "400"),
        ("2 400", "2,400", "400"),
        ("1 1/2", "1.5", "0.5"),
        ("1½", "1.5", "1"),
        ("2,5", "2.5", "5"),
        ("0,125", "0.125", "125"),
        ("1.234,5", "1234.5", "5"),
        ("1'200", "1200", "200"),
        ("1,20,000", "120000", "20000"),
        (0.1 + 0.2, "0.3", "0.31"),
    ],
)
def test_gsm8k_reads_a_cell_as_people_and_spreadsheets_write_it(cell, right, wrong):
    results = Gsm8k()([right, wrong], answer=[cell, cell])
    assert [result["reward"] for result in results] == [1, 0]


@pytest.mark.parametrize("cell", ["3-5", "1,2,3", "3 or 4", "12:30", "2024-01-05", "2^10", "(5)", "5k", "1.234.567"])
def test_gsm8k_refuses_a_cell_that_is_not_one_number(cell):
    with pytest.raises(UserError, match="should hold one plain number"):
        Gsm8k()(["5"], answer=[cell])


@pytest.mark.parametrize("reward", [Gsm8k(), Math()])
@pytest.mark.parametrize("answer", [None, "", float("nan"), ["1"]])
def test_a_task_without_an_answer_is_an_error_rather_than_a_zero_reward(reward, answer):
    with pytest.raises(UserError, match="the column 'answer'"):
        reward(["1"], answer=[answer])
