"""Helpers and sample code for the tests of tools."""

import contextlib
import shutil
from pathlib import Path

import pytest

from rlray.config import ToolSettings
from rlray.data.history import ToolCall
from rlray.tools.toolbox import Tools

FUNCTIONS = str(Path(__file__).with_name("functions.py"))
SERVER = str(Path(__file__).with_name("server.py"))
needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
# Code that breaks the limits on time, output and memory.
# Each would end by itself, and harm nothing, if its limit failed.
LOOP = "import time\nend = time.time() + 60\nwhile time.time() < end: pass"
PRINT_TOO_MUCH = "for _ in range(20_000): print('x' * 1000)"
ALLOCATE_TOO_MUCH = "kept = [bytearray(10 << 20) for _ in range(40)]"


@contextlib.asynccontextmanager
async def started(*configs, **limits):
    """Yields started `Tools` for these items of `env.tools`."""
    async with contextlib.aclosing(Tools(ToolSettings(tools=configs, **limits))) as tools:
        await tools.start()
        yield tools


async def call(toolbox, tool, **arguments):
    """Calls a tool, and returns the text that the model would see."""
    result = await toolbox.call(ToolCall(tool, arguments))
    return result.content
