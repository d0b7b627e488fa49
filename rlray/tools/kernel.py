"""The interpreter inside the sandbox. Each line of its input has code to run, and a marker to print after it.

The program is passed to Python as text, and imports nothing of rlray.
"""

import ast
import json
import linecache
import os
import sys
import traceback
import types
from typing import Any

OUT_OF_MEMORY = 86  # The exit status after a MemoryError.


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
