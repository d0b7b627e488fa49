"""The program inside the sandbox. Each line of its input is a request: code to run, and a marker to print after it.

The program is passed to Python as text, and imports nothing of rlray. Its first argument is JSON with its resource
limits, which it cannot raise again.
"""

import ast
import contextlib
import json
import linecache
import os
import resource
import sys
import traceback
import types
from typing import Any

OUT_OF_MEMORY = 86  # The exit status after a MemoryError.
MAX_OPEN_FILES = 256


def confine(memory: int, processes: int | None, user: int | None) -> None:
    """Switches this process to `user`, if one is given, and lowers its resource limits."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # If the machine runs out of memory, this is killed before the trainer.
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)

    limits = {
        resource.RLIMIT_AS: memory,
        resource.RLIMIT_FSIZE: memory,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_NOFILE: MAX_OPEN_FILES,
    }
    if processes is not None:
        limits[resource.RLIMIT_NPROC] = processes
    for kind, limit in limits.items():
        _, hard_limit = resource.getrlimit(kind)
        if hard_limit != resource.RLIM_INFINITY:
            limit = min(limit, hard_limit)
        resource.setrlimit(kind, (limit, limit))


def execute(code: str, filename: str, variables: dict[str, Any]) -> None:
    """Runs the code as a notebook does: it prints the value of a last expression, or the traceback of an error."""
    # Tracebacks take their source lines from this cache.
    linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    try:
        tree = ast.parse(code, filename)
        last_expression = []
        if tree.body and isinstance(tree.body[-1], ast.Expr):
            last_expression.append(tree.body.pop())
        exec(compile(tree, filename, "exec"), variables)
        exec(compile(ast.Interactive(last_expression), filename, "single"), variables)
    except MemoryError:
        os._exit(OUT_OF_MEMORY)  # The code's variables would leave no memory for the next call.
    except BaseException as error:  # noqa: BLE001 - Whatever the code raises is its result.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != filename:  # Skips this program's own frames.
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)


def serve() -> None:
    limits = json.loads(sys.argv.pop())
    confine(**limits)
    kernel_pid = os.getpid()

    # The code may read its input or redirect its output, so requests and markers use copies of the descriptors.
    requests = os.fdopen(os.dup(0))
    marker_descriptor = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    main = types.ModuleType("__main__")
    sys.modules["__main__"] = main  # pickle looks for the code's functions there.
    for number, line in enumerate(requests):
        code, marker = json.loads(line)
        execute(code, f"<call {number}>", vars(main))
        if os.getpid() != kernel_pid:  # The code has forked, and this is the child.
            os._exit(0)
        os.write(marker_descriptor, marker.encode())


if __name__ == "__main__":
    serve()
