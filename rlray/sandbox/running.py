"""Runs a script, or a solution against its tests. Nothing that comes out of a sandbox is trusted."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlray.config import InterpreterTool
from rlray.errors import TaskError
from rlray.sandbox import harness
from rlray.sandbox.process import start_confined

START_TIMEOUT = 60
MAX_OUTPUT_BYTES = 2**24


@dataclass(frozen=True)
class ScriptResult:
    stdout: str
    stderr: str
    status: int | None
    """Its exit status, or None if it was stopped for taking too long or for printing over 16 MiB."""


async def run_script(code: str, stdin: str, timeout: float, sandbox: InterpreterTool) -> ScriptResult:
    stdout = bytearray()
    stderr = bytearray()
    status = None
    async with _started(sandbox, role="script", code=code, stdin=stdin) as process:
        assert process.stdout and process.stderr
        try:
            async with asyncio.timeout(timeout), asyncio.TaskGroup() as tasks:
                tasks.create_task(_read_into(stdout, process.stdout))
                tasks.create_task(_read_into(stderr, process.stderr))
                ending = tasks.create_task(process.wait())
            status = ending.result()
        except* (TimeoutError, OverflowError):
            pass
    return ScriptResult(stdout.decode(errors="replace"), stderr.decode(errors="replace"), status)


async def count_passed(
    code: str, setup: str, tests: Sequence[str], entry_point: str | None, timeout: float, sandbox: InterpreterTool
) -> int:
    """Runs tests in order, each for up to `timeout`. Once the solution hangs or dies, the remaining ones fail."""
    passed = 0
    async with contextlib.AsyncExitStack() as stack:
        solution = await stack.enter_async_context(_started(sandbox, role="solution", code=code))
        try:
            async with asyncio.timeout(timeout):
                functions = [str(name) for name in json.loads(await _line_from(solution))]
            request = {"setup": setup, "tests": tests, "functions": functions, "entry_point": entry_point}
            checker = await stack.enter_async_context(_started(sandbox, role="tests", **request))
            for _ in tests:
                async with asyncio.timeout(timeout):
                    passed += await _verdict(checker, solution)
        except (TimeoutError, ValueError, TypeError, RecursionError):  # The last three come of a solution's garbage.
            pass
    return passed


async def _verdict(checker: asyncio.subprocess.Process, solution: asyncio.subprocess.Process) -> bool:
    """Passes one test's calls to the solution, and its answers back."""
    while True:
        message = json.loads(await _line_from(checker))
        if "passed" in message:
            return bool(message["passed"])
        _send(solution, json.dumps(message["call"]).encode() + b"\n")
        _send(checker, await _line_from(solution))


@contextlib.asynccontextmanager
async def _started(sandbox: InterpreterTool, **request: Any) -> AsyncIterator[asyncio.subprocess.Process]:
    """Raises a TaskError if the sandbox does not work. That is known before any of the model's code runs."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(START_TIMEOUT):
                process = await stack.enter_async_context(start_confined(sandbox, harness))
                assert process.stdout and process.stderr
                if (await process.stdout.readline()).strip() != harness.READY.encode():
                    raise OSError((await process.stderr.read()).decode(errors="replace").strip()[-300:])
        except OSError as error:
            raise TaskError(f"the sandbox cannot start: {str(error) or 'it does not answer'}") from None
        _send(process, json.dumps(request).encode() + b"\n")
        yield process


def _send(process: asyncio.subprocess.Process, line: bytes) -> None:
    assert process.stdin
    process.stdin.write(line)


async def _line_from(process: asyncio.subprocess.Process) -> bytes:
    assert process.stdout
    line = await process.stdout.readline()
    if not line.endswith(b"\n"):
        raise ValueError("the process has ended")
    return line


async def _read_into(output: bytearray, stream: asyncio.StreamReader) -> None:
    while chunk := await stream.read(2**16):
        output += chunk
        if len(output) > MAX_OUTPUT_BYTES:
            raise OverflowError
