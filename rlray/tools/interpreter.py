"""The `python` tool: one process for each episode that uses it."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator
from typing import Any

from rlray.config import InterpreterTool, ToolSettings
from rlray.errors import TaskError, UserError
from rlray.sandbox.process import start_confined
from rlray.tools import kernel
from rlray.tools.source import Caller, CallError, timeout_message, tool_schema

START_TIMEOUT = 60
# A call may print at least this many bytes before it is stopped.
MIN_OUTPUT_LIMIT = 1 << 20
SCHEMA = tool_schema(
    "python",
    "Runs Python code, and returns what it prints and the value of its last line. Variables are kept between calls.",
    {"type": "object", "properties": {"code": {"type": "string", "description": "The code."}}, "required": ["code"]},
)


class _StoppedError(Exception):
    """The kernel's process has ended, or has to be killed."""


class Interpreter:
    """The tool source for the `python` tool."""

    def __init__(self, config: InterpreterTool, settings: ToolSettings) -> None:
        self._config = config
        self._settings = settings

    async def start(self) -> list[dict[str, Any]]:
        try:
            async with self.open() as call:
                await call("python", {"code": ""})
        except TaskError as error:
            message = f"env.tools: {error}"
            if self._config.sandbox != "none":
                message += (
                    ". It needs Linux with bubblewrap 0.7 or later and user namespaces. "
                    "To run the model's code unconfined, with your rights, write {type: python, sandbox: none}."
                )
            raise UserError(message) from None
        return [SCHEMA]

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Caller]:
        async with contextlib.aclosing(_Session(self._config, self._settings)) as session:
            yield session.call

    async def aclose(self) -> None:
        """Does nothing, since each process ends with its episode."""


class _Session:
    """One episode's kernel process. It starts at the first call, and again after a call that stopped it."""

    def __init__(self, config: InterpreterTool, settings: ToolSettings) -> None:
        self._config = config
        self._timeout = settings.tool_timeout
        self._max_output_bytes = max(MIN_OUTPUT_LIMIT, 4 * settings.tool_max_chars)
        self._cleanup = contextlib.AsyncExitStack()
        self._call_lock = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        code = arguments.get("code")
        if not isinstance(code, str):
            raise CallError("the argument `code` should be the code as text")
        output = bytearray()
        async with self._call_lock:
            try:
                process = self._process or await self._start()
                await self._run(process, code, self._timeout, output)
            except _StoppedError as error:
                await self.aclose()
                raise CallError(f"{error}. Variables and files are lost.\n{_decode(output)}".rstrip()) from None
            except BaseException:  # After a cancellation too, the next call would read this one's output.
                await self.aclose()
                raise
        return _decode(output) or "(no output)"

    async def aclose(self) -> None:
        self._process = None
        await self._cleanup.aclose()

    async def _start(self) -> asyncio.subprocess.Process:
        """Starts the kernel and runs empty code, so that a broken sandbox is not blamed on the model's code."""
        output = bytearray()
        try:
            async with asyncio.timeout(START_TIMEOUT):
                self._process = await self._cleanup.enter_async_context(
                    start_confined(self._config, kernel, merge_errors=True)
                )
                await self._run(self._process, "", START_TIMEOUT, output)
        except (OSError, _StoppedError) as error:
            last_output = _decode(output)[-300:]
            cause = last_output or str(error) or f"no answer in {START_TIMEOUT} s"
            raise TaskError(f"the interpreter cannot start: {cause}") from None
        return self._process

    async def _run(self, process: asyncio.subprocess.Process, code: str, timeout: float, output: bytearray) -> None:
        """Runs the code, and appends what it prints to `output`. The kernel ends the output with a random marker.

        The code can write to every pipe of its process, so nothing that comes back is parsed or trusted.
        """
        assert process.stdin and process.stdout
        marker = secrets.token_hex(16)
        process.stdin.write(json.dumps([code, marker]).encode() + b"\n")
        try:
            async with asyncio.timeout(timeout):
                while chunk := await process.stdout.read(1 << 16):
                    output += chunk
                    search_start = -(len(chunk) + len(marker))  # The marker may straddle two chunks.
                    end = output.find(marker.encode(), search_start)
                    if end >= 0:
                        del output[end:]
                        return
                    if len(output) > self._max_output_bytes:
                        limit_mib = self._max_output_bytes >> 20
                        raise _StoppedError(f"the code printed more than {limit_mib} MiB and was stopped")
                status = await process.wait()
        except TimeoutError:
            raise _StoppedError(timeout_message(timeout)) from None
        if status == kernel.OUT_OF_MEMORY:
            raise _StoppedError(f"the code needed more than {self._config.memory_mb} MiB of memory and was stopped")
        raise _StoppedError(f"the interpreter ended with status {status}")


def _decode(output: bytearray) -> str:
    return output.decode(errors="replace").rstrip()
