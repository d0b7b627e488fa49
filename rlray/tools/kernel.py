"""The program inside the sandbox. It runs one request a line, then prints the request's mark after the output.

It is passed as text and imports nothing of rlray. Its first argument holds the limits, which it cannot raise again.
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

OUT_OF_MEMORY = 86


def confine(memory: int, processes: int | None, user: int | None) -> None:
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # If the machine runs out of memory, this goes before the trainer.
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    limits = {resource.RLIMIT_AS: memory, resource.RLIMIT_FSIZE: memory, resource.RLIMIT_CORE: 0}
    for kind, limit in (limits | {resource.RLIMIT_NOFILE: 256, resource.RLIMIT_NPROC: processes}).items():
        if limit is not None:
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)


def execute(code: str, name: str, variables: dict[str, Any]) -> None:
    """As in a notebook, the value of a last expression is shown."""
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    try:
        tree = ast.parse(code, name)
        last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
        exec(compile(tree, name, "exec"), variables)
        exec(compile(ast.Interactive(last), name, "single"), variables)
    except MemoryError:
        os._exit(OUT_OF_MEMORY)  # What the code holds would leave no room for the next call.
    except BaseException as error:  # noqa: BLE001 - Whatever the code raises is its result.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != name:
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)


def serve() -> None:
    confine(**json.loads(sys.argv.pop()))
    requests, marks, pid = os.fdopen(os.dup(0)), os.dup(1), os.getpid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.modules["__main__"] = main = types.ModuleType("__main__")  # Where pickle looks for the code's functions.
    for number, line in enumerate(requests):
        code, mark = json.loads(line)
        execute(code, f"<call {number}>", vars(main))
        if os.getpid() != pid:  # The code has forked.
            os._exit(0)
        os.write(marks, mark.encode())


if __name__ == "__main__":
    serve()
