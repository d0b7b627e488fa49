"""The interpreter and its sandbox. All code here is bounded, in case a limit fails."""

import asyncio
import socket
import uuid

import psutil
import pytest

from rlray.errors import UserError
from tests.patience import SHORT_TIMEOUT
from tests.runs import running, wait_for
from tests.tools.kit import ALLOCATE_TOO_MUCH, LOOP, PRINT_TOO_MUCH, call, needs_sandbox, started

SMALL = {"type": "python", "memory_mb": 128, "max_processes": 4}


@pytest.fixture
async def run():
    """A function that runs code in one episode's sandbox."""
    async with started(SMALL) as tools, tools.open() as toolbox:
        yield lambda code: call(toolbox, "python", code=code)


@needs_sandbox
async def test_state_lasts_for_an_episode_and_no_longer():
    async with started("python") as tools, tools.open() as first, tools.open() as second:
        assert await call(first, "python", code="x = 6; open('mine.py', 'w').write('y = 7'); None") == "(no output)"
        assert await call(first, "python", code="import mine, numpy\nprint('é')\nx * mine.y") == "é\n42"
        seen_by_second = await call(second, "python", code="import os\n'x' in dir(), os.path.exists('mine.py')")
        assert seen_by_second == "(False, False)"


@needs_sandbox
async def test_errors_of_the_code_are_shown_and_keep_the_state(run):
    failure = await run("x = 1\n1 / 0")
    assert "line 2" in failure
    assert failure.endswith("ZeroDivisionError: division by zero")
    assert "<string>" not in failure
    for code, error in (("def", "SyntaxError"), ("input()", "EOFError"), ("raise SystemExit(2)", "SystemExit")):
        assert error in await run(code)
    assert (await run(None)).startswith("Error: the argument `code`")
    assert await run("x") == "1"


@needs_sandbox
@pytest.mark.parametrize(
    ("code", "error"),
    [
        (PRINT_TOO_MUCH, "printed more than 1 MiB"),
        (ALLOCATE_TOO_MUCH, "more than 128 MiB"),
        ("import os; os._exit(4)", "status 4"),
    ],
)
async def test_code_beyond_a_limit_is_stopped_and_the_next_call_starts_afresh(run, code, error):
    result = await run(f"x = 1\n{code}")
    assert result.startswith("Error")
    assert error in result
    assert len(result) < 4100
    assert await run("'x' in dir()") == "False"


@needs_sandbox
async def test_an_endless_loop_is_stopped_with_what_it_printed():
    async with started(SMALL, tool_timeout=SHORT_TIMEOUT) as tools, tools.open() as toolbox:
        result = await call(toolbox, "python", code=f"print('so far')\n{LOOP}")
    stopped = f"Error: the call took more than {SHORT_TIMEOUT} s and was stopped"
    assert result == f"{stopped}. Variables and files are lost.\nso far"


@needs_sandbox
async def test_the_hosts_files_variables_and_network_are_out_of_reach(tmp_path, monkeypatch):
    secret = tmp_path / "secret"
    secret.write_text("hidden")
    monkeypatch.setenv("A_SECRET", "hidden")
    async with started("python") as tools, tools.open() as toolbox:
        assert "FileNotFoundError" in await call(toolbox, "python", code=f"open({str(secret)!r}).read()")
        assert await call(toolbox, "python", code="import os; 'A_SECRET' in os.environ") == "False"
        assert await call(toolbox, "python", code="os.getuid() > 0") == "True"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            code = f"import socket; socket.create_connection({listener.getsockname()}, 5)"
            assert "ConnectionRefusedError" in await call(toolbox, "python", code=code)


@needs_sandbox
async def test_the_code_can_write_only_to_its_own_folder_and_only_up_to_a_size(run):
    assert await run("import os, sys\n[p for p in ('/', '/dev', sys.prefix + '/lib') if os.access(p, os.W_OK)]") == "[]"
    assert "No space left" in await run("for i in range(150): _ = open(str(i), 'wb').write(bytes(1 << 20))")


@needs_sandbox
async def test_processes_are_limited_for_each_episode_and_end_with_it():
    name = str(uuid.uuid4().int % 10**9)
    code = (
        "import subprocess\nkept = []\nfor _ in range(10):\n"
        f"    kept.append(subprocess.Popen(['sleep', '60.{name}'], start_new_session=True))"
    )
    async with started(SMALL) as tools, tools.open() as first, tools.open() as second:
        for toolbox in (first, second):
            assert "BlockingIOError" in await call(toolbox, "python", code=code)
            assert await call(toolbox, "python", code="len(kept)") == "3"
        children = psutil.Process().children(recursive=True)
        sleepers = [child for child in children if running(child) and child.cmdline() == ["sleep", f"60.{name}"]]
    assert len(sleepers) == 6
    wait_for(lambda: not any(running(sleeper) for sleeper in sleepers), 30)


@needs_sandbox
async def test_a_cancelled_call_never_answers_a_later_one(run):
    await run("")
    slow = asyncio.create_task(run("import time; time.sleep(1); 'late'"))
    await asyncio.sleep(0)
    slow.cancel()
    assert await run("'now'") == "'now'"


@pytest.mark.parametrize("program", [None, "#!/bin/sh\necho No permissions to create a namespace; exit 1"])
async def test_without_bubblewrap_the_interpreter_starts_only_with_sandbox_none(tmp_path, monkeypatch, program):
    """The script is an injected fault: bubblewrap as it fails in most containers."""
    (tmp_path / "sh").symlink_to("/bin/sh")
    if program:
        (tmp_path / "bwrap").write_text(program)
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    cause = "No permissions" if program else "not installed"
    with pytest.raises(UserError, match=f"{cause}.*sandbox: none"):
        async with started("python"):
            pass
    async with started(SMALL | {"sandbox": "none"}) as tools, tools.open() as toolbox:
        assert await call(toolbox, "python", code=f"import os; os.path.exists({str(tmp_path)!r})") == "True"
