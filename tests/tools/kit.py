"""What the tests of tools share."""

import contextlib
import shutil
from pathlib import Path

import pytest

from rlray.config import ToolSettings
from rlray.data.history import ToolCall
from rlray.tools.toolbox import Tools

FUNCTIONS, SERVER = (str(Path(__file__).with_name(name)) for name in ("functions.py", "server.py"))
needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
# Each would end by itself, and harm nothing, if its limit failed.
LOOP = "import time\nend = time.time() + 60\nwhile time.time() < end: pass"
FLOOD = "for _ in range(20_000): print('x' * 1000)"
HOARD = "kept = [bytearray(10 << 20) for _ in range(40)]"


@contextlib.asynccontextmanager
async def started(*tools, **limits):
    async with contextlib.aclosing(Tools(ToolSettings(tools=tools, **limits))) as held:
        await held.start()
        yield held


async def call(toolbox, tool, **arguments):
    return (await toolbox.call(ToolCall(tool, arguments))).content
