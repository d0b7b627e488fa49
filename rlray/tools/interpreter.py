"""The `python` tool: one process for each episode that uses it."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator
from typing import Any

from rlray.config import InterpreterTool, ToolSettings
from rlray.errors import TaskError, UserError
from rlray.tools.kernel import OUT_OF_MEMORY
from rlray.tools.sandbox import run_kernel
from rlray.tools.source import Caller, CallError, too_slow, tool_schema

START_TIMEOUT = 60
FLOOD_BYTES = 1 << 20
SCHEMA = tool_schema(
    "python",
    "Runs Python code, and returns what it prints and the value of its last line. Variables are kept between calls.",
    {"type": "object", "properties": {"code": {"type": "string", "description": "The code."}}, "required": ["code"]},
)


class _StoppedError(Exception):
    """The process cannot go on."""


class Interpreter:
    def __init__(self, config: InterpreterTool, settings: ToolSettings) -> None:
        self._config, self._settings = config, settings

    async def start(self) -> list[dict[str, Any]]:
        try:
            async with self.open() as call:
                await call("python", {"code": ""})
        except TaskError as error:
            advice = (
                ". It needs Linux with bubblewrap 0.7 or later and user namespaces. "
                "To run the model's code unconfined, with your rights, write {type: python, sandbox: none}."
            )
            raise UserError(f"env.tools: {error}{advice if self._config.sandbox != 'none' else ''}") from None
        return [SCHEMA]

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Caller]:
        async with contextlib.aclosing(_Session(self._config, self._settings)) as session:
            yield session.call

    async def aclose(self) -> None:
        """Each process ends with its episode."""


class _Session:
    def __init__(self, config: InterpreterTool, settings: ToolSettings) -> None:
        self._config, self._timeout = config, settings.tool_timeout
        self._flood = max(FLOOD_BYTES, 4 * settings.tool_max_chars)
        self._stack, self._turn = contextlib.AsyncExitStack(), asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        if not isinstance(code := arguments.get("code"), str):
            raise CallError("the argument `code` should be the code as text")
        output = bytearray()
        async with self._turn:
            try:
                await self._run(self._process or await self._start(), code, self._timeout, output)
            except BaseException as error:  # After a cancellation too, the next call would read this one's output.
                await self.aclose()
                if not isinstance(error, _StoppedError):
                    raise
                raise CallError(f"{error}. Variables and files are lost.\n{_text(output)}".rstrip()) from None
        return _text(output) or "(no output)"

    async def aclose(self) -> None:
        self._process = None
        await self._stack.aclose()

    async def _start(self) -> asyncio.subprocess.Process:
        """An empty first call tells a broken sandbox from code that ends the process."""
        output = bytearray()
        try:
            async with asyncio.timeout(START_TIMEOUT):
                self._process = await self._stack.enter_async_context(run_kernel(self._config))
                await self._run(self._process, "", START_TIMEOUT, output)
        except (OSError, _StoppedError) as error:
            cause = _text(output)[-300:] or str(error) or f"no answer in {START_TIMEOUT} s"
            raise TaskError(f"the interpreter cannot start: {cause}") from None
        return self._process

    async def _run(self, process: asyncio.subprocess.Process, code: str, timeout: float, output: bytearray) -> None:
        """The code can write to every pipe of its process, so nothing that comes back is parsed or trusted."""
        assert process.stdin and process.stdout
        mark = secrets.token_hex(16)
        process.stdin.write(json.dumps([code, mark]).encode() + b"\n")
        try:
            async with asyncio.timeout(timeout):
                while chunk := await process.stdout.read(1 << 16):
                    output += chunk
                    if (end := output.find(mark.encode(), -len(chunk) - len(mark))) >= 0:
                        del output[end:]
                        return
                    if len(output) > self._flood:
                        raise _StoppedError(f"the code printed more than {self._flood >> 20} MiB and was stopped")
                status = await process.wait()
        except TimeoutError:
            raise _StoppedError(too_slow(timeout)) from None
        if status == OUT_OF_MEMORY:
            raise _StoppedError(f"the code needed more than {self._config.memory_mb} MiB of memory and was stopped")
        raise _StoppedError(f"the interpreter ended with status {status}")


def _text(output: bytearray) -> str:
    return output.decode(errors="replace").rstrip()
