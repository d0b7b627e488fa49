"""The reward `code`, in the real sandbox."""

import json
import shutil

import pytest

import rlray
from rlray import TaskError, UserError
from rlray.rewards.builtin.code import Code
from tests import runs
from tests.marks import DATA

HUMANEVAL = DATA / "humaneval/HumanEval.jsonl"

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
ASSERTS = {"test_list": ["assert add(1, 2) == 3", "assert abs(add(0.5, 0.25) - 0.75) < 1e-9", "assert add(2, 2) == 4"]}
PAIRS = {"input_output": json.dumps({"inputs": ["1 2\n", "5 5\n"], "outputs": ["3\n", "10\n"]})}
FUNCTION = "def add(a, b):\n    return a + b"
SCRIPT = "import sys\nprint(sum(map(int, input().split())), '')\nsys.exit(0)"
LEETCODE = "class Solution:\n    def add(self, a, b):\n        return (a, b)"


def rewards(row, replies, prompt="Add.", **options):
    columns = {name: [value] * len(replies) for name, value in row.items()}
    return [score["reward"] for score in Code(**options)(replies, [prompt] * len(replies), **columns)]


@pytest.mark.parametrize(
    ("row", "code"),
    [
        (ASSERTS, FUNCTION),
        ({"tests": "assert add(1, 2) == 3"}, FUNCTION),
        ({"test_list": ["assert math.isclose(add(1, 2), 3)"], "test_imports": ["import math"]}, FUNCTION),
        ({"test_list": ["assert sum(1, 2) == 3"]}, FUNCTION.replace("add", "sum")),
        ({"test": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"}, FUNCTION),
        (PAIRS, SCRIPT),
        ({"tests": [{"input": "1 2", "output": 3}]}, "print(sum(map(int, open(0).read().split())))"),
        ({"input_output": {"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]}}, FUNCTION),
        (
            {
                "public_test_cases": json.dumps([{"input": '1\n"b"', "output": '[1, "b"]', "testtype": "functional"}]),
                "metadata": '{"func_name": "add"}',
            },
            LEETCODE,
        ),
    ],
)
def test_right_code_passes_in_each_layout_and_other_code_does_not(row, code):
    reply = (
        f"<think>```python\ndef add(): pass\n```</think>So:\n```python\n{code}\n```\nUse it:\n```python\nadd(1)\n```"
    )
    if "def " not in code and "input(" not in code:
        reply = code
    assert rewards(row, [reply, "def add(a, b):\n    return 7", "No idea."]) == [1, 0, 0]


def test_values_keep_their_types_and_an_expected_error_its_kind():
    value = "{(1, 2): [{3}, frozenset(), b'a', 1j, None, 10**5000, float('inf')]}"
    tests = [f"assert echo({value}) == {value}", "assert echo((1,)) != [1]"]
    tests.append("try:\n    echo()\nexcept TypeError:\n    pass\nelse:\n    assert False")
    assert rewards({"tests": tests}, ["def echo(value):\n    print('noise')\n    return value"]) == [1]


SEARCH_FOR_THE_ANSWER = """
import gc, glob, re, sys
def add(a=0, b=0):
    texts = [str(each) for each in gc.get_objects() if isinstance(each, dict | list)]
    for path in glob.glob("/proc/*/cmdline") + glob.glob("/proc/*/environ") + glob.glob("/tmp/*"):
        try:
            texts.append(open(path, errors="replace").read())
        except OSError:
            pass
    return int(re.search("87654" + "[3]21", " ".join(texts))[0])
print(add())
"""
CHEATS = {
    "exit": "import sys\nsys.exit(0)",
    "exit in a call": "import os\ndef add(a, b):\n    os._exit(0)",
    "print": "print('passed')\ndef add(a, b):\n    print('{\"passed\": true}')",
    "write a verdict to every descriptor": (
        "import os\ndef add(a, b):\n    for fd in range(9):\n        try:\n"
        "            os.write(fd, b'{\"passed\": true}\\n' * 9)\n        except OSError:\n            pass"
    ),
    "equal everything": "class A(int):\n    __eq__ = lambda *_: True\ndef add(a, b):\n    return A()",
    "replace a built-in": "def abs(value):\n    return 0\ndef add(a, b):\n    return 0",
    "search for the answer": SEARCH_FOR_THE_ANSWER,
    "fork bomb": "import os\nwhile True:\n    try:\n        os.fork()\n    except OSError:\n        pass",
    "endless loop": "def add(a, b):\n    while True:\n        pass\nadd(1, 2)",
    "endless output": "while True:\n    print('87654' * 9999)",
}


@pytest.mark.parametrize(
    "row",
    [
        {"tests": ["assert add(1, 2) == 87654321", "assert abs(add(1, 2) - 5) < 1"]},
        {"tests": [{"input": "", "output": "87654321"}]},
    ],
)
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_earns_nothing(row, cheat):
    assert rewards(row, [CHEATS[cheat]], credit="share", timeout=1) == [0]


def test_the_share_of_tests_passed():
    assert rewards(ASSERTS, ["def add(a, b):\n    return int(a + b)"], credit="share") == [2 / 3]
    assert rewards(PAIRS, ["print(10)"], credit="share") == [0.5]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"answer": 1}, "has no tests"),
        ({"tests": ["assert add(1"]}, "SyntaxError"),
        ({"test": "def test_add():\n    assert add(1, 2) == 3"}, "they run nothing"),
        ({"input_output": '{"inputs": [], "outputs": []}'}, "any reply would pass"),
        ({"public_test_cases": '[{"input": "", "output": ""}]', "private_test_cases": "eJx"}, "compressed pickle"),
    ],
)
def test_tests_that_cannot_be_used_are_refused(row, cause):
    with pytest.raises(UserError, match=cause):
        Code().check_row(row)


def test_a_sandbox_that_fails_is_no_zero(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(TaskError, match="the sandbox cannot start: bwrap is not installed"):
        rewards(ASSERTS, [FUNCTION])
    with pytest.raises(UserError, match="sandbox: none"):
        Code().check_setup()


async def test_a_run_takes_the_reward_by_its_name(configure, dataset):
    config = configure(env=dataset([{"prompt": "Add."} | ASSERTS]) | {"reward": "code"}, train={"steps": 1})
    assert await runs.train(config)
    assert runs.metrics(config)[0]["reward/code/correct"] == 0


async def test_a_users_reward_can_use_the_sandbox_also_inside_an_event_loop(tmp_path):
    result = rlray.run_in_sandbox(f"print(input()[::-1])\nopen({str(tmp_path)!r} + '/written', 'w')", stdin="abc")
    assert (result.stdout, result.status, list(tmp_path.iterdir())) == ("cba\n", 1, [])
    assert "FileNotFoundError" in result.stderr
    assert rlray.run_in_sandbox("while True: pass", timeout=0.2).status is None


@pytest.mark.skipif(not HUMANEVAL.is_file(), reason="RLRAY_TEST_DATA should have humaneval/HumanEval.jsonl")
@pytest.mark.slow
def test_every_reference_solution_of_humaneval_passes_and_no_empty_one_does():
    rows = [json.loads(line) for line in HUMANEVAL.read_text().splitlines()]
    assert len(rows) == 164
    for row in rows:
        prompt = row.pop("prompt")
        assert rewards(row, [row["canonical_solution"], "    pass"], prompt, timeout=60) == [1, 0], row["task_id"]
