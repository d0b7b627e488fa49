"""Starts a Python program that will run the model's code, under bubblewrap or bare.

Bare, the code has the user's rights, files and network, and no limit on processes. It still gets a temporary folder,
none of the user's environment variables, and the limit on memory.

The limits have gaps, also under bubblewrap:

- Memory is limited for each process and each file. Code that forks can take several times `memory_mb`.
- A process that is left in the background runs until its sandbox ends.
- Before Linux 5.14, `max_processes` counts all processes of the user, and not those of one sandbox.
"""

import asyncio
import contextlib
import inspect
import json
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from types import ModuleType

from rlray.config import InterpreterTool
from rlray.host import Tether
from rlray.sandbox import confine

NOBODY = 65534
DRAIN_TIMEOUT = 5
MAX_LINE_BYTES = 2**25
_PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64")


@contextlib.asynccontextmanager
async def start_confined(
    config: InterpreterTool, program: ModuleType, merge_errors: bool = False
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Yields a process that runs the source of `program`, with pipes. Raises OSError if it cannot be started.

    With `merge_errors`, its stderr goes to its stdout.
    """
    errors = asyncio.subprocess.STDOUT if merge_errors else asyncio.subprocess.PIPE
    memory = config.memory_mb << 20
    async with contextlib.AsyncExitStack() as stack:
        if config.sandbox != "bubblewrap":
            # Outside a user namespace, a limit on processes would count all processes of the user.
            python = _python_command(program, memory, processes=None, user=None)
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rlray-", ignore_cleanup_errors=True))
            yield await _spawn(stack, python, folder, errors)
        elif os.getuid() == 0:
            # Linux's limit on processes does not bind root, so root's sandbox runs as another user.
            python = _python_command(program, memory, processes=config.max_processes, user=NOBODY)
            yield await _spawn_for_root(stack, _bubblewrap_command(memory), python, errors)
        else:
            # Bubblewrap's own process runs as the same user, so the limit counts it too.
            python = _python_command(program, memory, processes=config.max_processes + 1, user=None)
            yield await _spawn(stack, [*_bubblewrap_command(memory), *python], "/tmp", errors)


def _python_command(program: ModuleType, memory: int, processes: int | None, user: int | None) -> list[str]:
    """The other parameters are those of `confine.confine`."""
    source = inspect.getsource(confine) + inspect.getsource(program)
    limits = {"memory": memory, "processes": processes, "user": user}
    return [sys.executable, "-u", "-c", source, json.dumps(limits)]


def _bubblewrap_command(tmp_bytes: int) -> list[str]:
    """Returns bubblewrap with its options, for a sandbox with no network and with a private /tmp of that size."""
    program = shutil.which("bwrap")
    if not program:
        raise OSError("bwrap is not installed")
    command = [program, "--unshare-all", "--unshare-user", "--die-with-parent", "--hostname", "sandbox"]
    command += ["--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    command += ["--perms", "1777", "--size", str(tmp_bytes), "--tmpfs", "/tmp"]
    command += ["--perms", "1777", "--size", str(tmp_bytes // 8), "--tmpfs", "/dev/shm"]
    for path in _visible_paths():
        # Left to itself, bubblewrap may create the parent folders so that other users cannot enter them.
        command += ["--perms", "0755", "--dir", str(path.parent), "--ro-bind", str(path), str(path)]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
    return command


def _visible_paths() -> list[Path]:
    """Returns the host's paths that the sandbox can read.

    These are only programs and libraries, and never a prefix itself, where projects and their secrets may lie.
    """
    paths: list[Path] = []
    for prefix in ("/", "/usr", sys.base_prefix, os.path.realpath(sys.base_prefix), sys.prefix):
        paths.extend(Path(prefix, name) for name in _PROGRAM_FOLDERS)
    for name in ("/usr/share", "/etc/alternatives", "/etc/ld.so.cache", f"{sys.prefix}/pyvenv.cfg"):
        paths.append(Path(name))
    distinct = dict.fromkeys(paths)
    return [path for path in distinct if path.exists()]


async def _spawn_for_root(
    stack: contextlib.AsyncExitStack, bubblewrap: list[str], python: list[str], errors: int
) -> asyncio.subprocess.Process:
    """Starts the sandbox with both root and NOBODY in its user namespace.

    Bubblewrap itself maps only one user. So it reports its child's id on one pipe, and blocks on another while this
    function writes the child's maps.
    """
    block_read, block_write = os.pipe()
    info_read, info_write = os.pipe()
    with open(block_write, "wb", 0) as unblock, open(info_read, "rb", 0) as info_pipe:
        options = ["--userns-block-fd", str(block_read), "--info-fd", str(info_write)]
        options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        try:
            process = await _spawn(stack, [*bubblewrap, *options, *python], "/tmp", errors, (block_read, info_write))
        finally:
            os.close(block_read)
            os.close(info_write)

        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), info_pipe)
        # If the pipe closes with no report, bubblewrap has failed, and its output says why.
        with contextlib.closing(transport), contextlib.suppress(asyncio.IncompleteReadError):
            info = json.loads(await reader.readuntil(b"}"))
            child = Path("/proc", str(info["child-pid"]))
            for name, own_id in (("uid_map", 0), ("gid_map", os.getgid())):
                (child / name).write_text(f"{own_id} {own_id} 1\n{NOBODY} {NOBODY} 1\n")
            unblock.write(b"1")
    return process


async def _spawn(
    stack: contextlib.AsyncExitStack, command: list[str], home: str, errors: int, descriptors: Sequence[int] = ()
) -> asyncio.subprocess.Process:
    """Starts a process that inherits no environment variables. Closing `stack` kills its process group."""
    variables = {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "HOME": home,
        "TMPDIR": home,
        # Numerical libraries would start a thread for each core, each with its own address space.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
    }
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=errors,
        limit=MAX_LINE_BYTES,
        cwd=home,
        env=variables,
        pass_fds=descriptors,
        start_new_session=True,
    )
    stack.push_async_callback(_drain, process)
    stack.callback(Tether(process.pid).kill)
    return process


async def _drain(process: asyncio.subprocess.Process) -> None:
    """Reads the rest of a killed process's output, because asyncio holds on to the process until then.

    The wait is bounded, since without a sandbox a stray child may keep the pipe open.
    """
    assert process.stdin and process.stdout
    process.stdin.close()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_TIMEOUT):
            for stream in filter(None, [process.stdout, process.stderr]):
                while await stream.read(1 << 16):
                    pass
            await process.wait()
