"""The reward `code`: runs the Python code of a reply against its row's tests, in the sandbox."""

import ast
import asyncio
import re
import textwrap
from collections.abc import Mapping
from typing import Any, Literal

from rlray.config import Count, InterpreterTool, Section
from rlray.config.section import Seconds
from rlray.data.thinking import after_thinking
from rlray.errors import TaskError, UserError
from rlray.rewards.builtin.code_tests import Tests, read_tests
from rlray.rewards.builtin.reading import Completion, reply_text
from rlray.sandbox.running import count_passed, run_script

_FENCED = re.compile(r"^([ \t]*)```[ \t]*([\w+]*)[^\n]*\n(.*?)(?:^\1```|\Z)", re.DOTALL | re.MULTILINE)


class Code(Section):
    column: str | None = None
    """The column with the tests. By default the first of `code_tests.COLUMNS` that the row has."""
    credit: Literal["all", "share"] = "all"
    """Whether all tests must pass, or the reward is the share that does."""
    timeout: Seconds = 6
    """For each test."""
    concurrency: Count = 4
    """How many replies of a group run at once."""
    memory_mb: Count = 1024
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"

    def __call__(self, completions: list[Completion], prompts: list[Any], **columns: Any) -> list[dict[str, float]]:
        row = {name: values[0] for name, values in columns.items() if isinstance(values, list)}
        tests = read_tests(row, self.column)
        stub = _stub_in(row.get("prompt") or prompts[0], tests.entry_point)
        replies = [after_thinking(reply_text(completion)) for completion in completions]
        return asyncio.run(self._score_all([_program(reply, stub) for reply in replies], tests, stub))

    def check_row(self, row: Mapping[str, Any]) -> None:
        read_tests(row, self.column)

    def check_setup(self) -> None:
        try:
            asyncio.run(run_script("", "", self.timeout, self._sandbox))
        except TaskError as error:
            raise UserError(
                f"env.reward: code: {error}. It needs Linux with bubblewrap 0.7 or later and user namespaces. "
                "To run the model's code unconfined, with your rights, set its option `sandbox: none`."
            ) from None

    @property
    def _sandbox(self) -> InterpreterTool:
        return InterpreterTool(sandbox=self.sandbox, memory_mb=self.memory_mb)

    async def _score_all(self, programs: list[str], tests: Tests, stub: str) -> list[dict[str, float]]:
        slots = asyncio.Semaphore(self.concurrency)

        async def score(program: str) -> dict[str, float]:
            async with slots:
                share = await self._share_passed(program, tests, stub)
            return {"reward": share if self.credit == "share" else float(share == 1), "correct": float(share == 1)}

        return await asyncio.gather(*map(score, programs))

    async def _share_passed(self, program: str, tests: Tests, stub: str) -> float:
        if tests.statements:
            setup = f"{stub}\n{tests.setup}"  # Tests may use the stub's helpers, and not the reply's copies of them.
            passed = await count_passed(
                program, setup, tests.statements, tests.entry_point, self.timeout, self._sandbox
            )
            return passed / len(tests.statements)
        passed = 0
        for given, expected in tests.pairs:
            result = await run_script(program, given, self.timeout, self._sandbox)
            is_right = result.status == 0 and _lines(result.stdout) == _lines(expected)
            passed += is_right
            if result.status is None or (not is_right and self.credit == "all"):
                break
        return passed / len(tests.pairs)


def _stub_in(prompt: Any, entry_point: str | None) -> str:
    """The prompt, if it is code with the tested function's signature, as HumanEval's is."""
    if isinstance(prompt, str) and entry_point and f"def {entry_point}(" in prompt and _is_python(prompt):
        return prompt
    return ""


def _program(reply: str, stub: str) -> str:
    """The last Python block that defines something, or else the last, or else all of the reply. It follows the stub."""
    blocks = [
        textwrap.dedent(code) if indentation else code
        for indentation, language, code in _FENCED.findall(reply)
        if language.lower() in ("", "python", "python3", "py")
    ]
    defining = [block for block in blocks if re.search(r"^(def|class) |\binput\(|\bstdin\b", block, re.MULTILINE)]
    return f"{stub}\n{(defining or blocks or [reply])[-1]}"


def _is_python(text: str) -> bool:
    try:
        ast.parse(text)
    except (SyntaxError, ValueError):
        return False
    return True


def _lines(output: str) -> list[list[str]]:
    return [line.split() for line in output.strip().splitlines()]
