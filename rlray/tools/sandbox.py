"""Starts the interpreter's process, under bubblewrap or bare."""

import asyncio
import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from rlray.config import InterpreterTool
from rlray.host import Tether
from rlray.tools import kernel

NOBODY = 65534
_CODE = ("bin", "sbin", "lib", "lib32", "lib64")


@contextlib.asynccontextmanager
async def run_kernel(config: InterpreterTool) -> AsyncIterator[asyncio.subprocess.Process]:
    """A process that prints everything to its stdout. Raises OSError if it cannot be started."""
    memory, boxed = config.memory_mb << 20, config.sandbox == "bubblewrap"
    # The kernel's limit on processes does not bind root, so root's sandbox runs as another user.
    user = NOBODY if boxed and os.getuid() == 0 else None
    # Outside a user namespace, that limit would count all processes of the user. Inside, it counts bubblewrap's own.
    limits = {"memory": memory, "processes": config.max_processes + (not user) if boxed else None, "user": user}
    python = [sys.executable, "-u", "-c", Path(kernel.__file__).read_text(), json.dumps(limits)]
    async with contextlib.AsyncExitStack() as stack:
        if not boxed:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rlray-", ignore_cleanup_errors=True))
            yield await _spawn(stack, python, folder)
        elif user is None:
            yield await _spawn(stack, [*_bubblewrap(memory), *python], "/tmp")
        else:
            yield await _spawn_for_root(stack, _bubblewrap(memory), python)


def _bubblewrap(size: int) -> list[str]:
    """Of the host it shows only programs and libraries. Projects and their secrets may lie beside those."""
    if not (program := shutil.which("bwrap")):
        raise OSError("bwrap is not installed")
    command = [program, "--unshare-all", "--unshare-user", "--die-with-parent", "--hostname", "sandbox"]
    command += ["--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    for folder, room in (("/tmp", size), ("/dev/shm", size // 8)):
        command += ["--perms", "1777", "--size", str(room), "--tmpfs", folder]
    prefixes = ["/", "/usr", sys.base_prefix, os.path.realpath(sys.base_prefix), sys.prefix]
    shown = [Path(prefix, name) for prefix in prefixes for name in _CODE]
    shown += map(Path, ("/usr/share", "/etc/alternatives", "/etc/ld.so.cache", f"{sys.prefix}/pyvenv.cfg"))
    for path in filter(Path.exists, dict.fromkeys(shown)):
        # Left to itself, bubblewrap may close the folders on the way to other users.
        command += ["--perms", "0755", "--dir", str(path.parent), "--ro-bind", str(path), str(path)]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


async def _spawn_for_root(
    stack: contextlib.AsyncExitStack, bubblewrap: list[str], python: list[str]
) -> asyncio.subprocess.Process:
    """Bubblewrap maps only one user into its namespace. It waits here while a second is added."""
    (wait, go), (hear, tell) = os.pipe(), os.pipe()
    with open(go, "wb", 0) as release, open(hear, "rb", 0) as news:
        options = ["--userns-block-fd", str(wait), "--info-fd", str(tell)]
        options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        try:
            process = await _spawn(stack, [*bubblewrap, *options, *python], "/tmp", (wait, tell))
        finally:
            os.close(wait)
            os.close(tell)
        reader = asyncio.StreamReader()
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), news)
        # Without news bubblewrap has failed, and its output says why.
        with contextlib.closing(pipe), contextlib.suppress(asyncio.IncompleteReadError):
            child = Path("/proc", str(json.loads(await reader.readuntil(b"}"))["child-pid"]))
            for name, own in (("uid_map", 0), ("gid_map", os.getgid())):
                (child / name).write_text(f"{own} {own} 1\n{NOBODY} {NOBODY} 1\n")
            release.write(b"1")
    return process


async def _spawn(
    stack: contextlib.AsyncExitStack, command: list[str], home: str, descriptors: Sequence[int] = ()
) -> asyncio.subprocess.Process:
    variables = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HOME": home, "TMPDIR": home}
    # Numerical libraries would start a thread for each core, each with its own address space.
    variables |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        cwd=home,
        env=variables | {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"},
        pass_fds=descriptors,
        start_new_session=True,
    )
    stack.push_async_callback(_drain, process)
    stack.callback(Tether(process.pid).kill)
    return process


async def _drain(process: asyncio.subprocess.Process) -> None:
    """Asyncio holds on to a process until its output is read. Without a sandbox, a stray child may keep it open."""
    assert process.stdin and process.stdout
    process.stdin.close()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(5):
            while await process.stdout.read(1 << 16):
                pass
            await process.wait()
