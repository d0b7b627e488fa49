"""The program inside the sandbox for a script, a solution or its tests. It is passed as text, and imports no rlray.

It says that it is ready, and then reads one line of JSON that gives it its role. A solution and its tests run in
separate sandboxes, between which only plain values pass. So the solution sees no expected value, cannot end the tests,
and cannot return an object that equals everything.
"""

import ast
import builtins
import contextlib
import json
import os
import sys
import types
from collections.abc import Callable
from typing import Any

READY = "ready"
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any) -> Any:
    """Returns JSON that keeps a value's plain type. Raises TypeError for any other object."""
    if isinstance(value, int) and value.bit_length() > 64:  # Python refuses to read a very long decimal number.
        return ["int", hex(value)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        return ["dict", [[encode(key), encode(item)] for key, item in value.items()]]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encode(item) for item in value]]
    if type(value).__module__ == "numpy":
        return encode(value.tolist())
    raise TypeError(f"a {type(value).__name__} is no plain value")


def decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind == "dict":
        return {decode(key): decode(item) for key, item in content}
    if kind == "int":
        return int(content, 16)
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "complex":
        return complex(*content)
    return _COLLECTIONS[kind](map(decode, content))


class Channel:
    """Lines of JSON over the first input and output. The code that then runs has neither."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0))
        self._output = os.fdopen(os.dup(1), "w")
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nothing, descriptor)

    def send(self, message: Any) -> None:
        print(json.dumps(message), file=self._output, flush=True)

    def receive(self) -> Any:
        return json.loads(self._input.readline())


def run_script(code: str, stdin: str) -> None:
    descriptor = os.memfd_create("stdin")
    with open(descriptor, "w", closefd=False) as file:
        file.write(stdin)
    os.lseek(descriptor, 0, os.SEEK_SET)
    os.dup2(descriptor, 0)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115 - It lasts as long as the process.
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115 - Unlike the first, this one has a buffer.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(compile(code, "<script>", "exec"), vars(main))


def serve_solution(code: str) -> None:
    """Runs the code, names its functions, and then answers calls of them."""
    channel = Channel()
    module = sys.modules["solution"] = types.ModuleType("solution")
    exec(compile(code, "<solution>", "exec"), vars(module))
    functions = {name: value for name, value in vars(module).items() if callable(value)}
    if isinstance(functions.get("Solution"), type):  # LeetCode's form.
        instance = functions["Solution"]()
        functions = {name: getattr(instance, name) for name in dir(instance) if name[0] != "_"} | functions
    channel.send(list(functions))
    while True:
        name, arguments, keywords = decode(channel.receive())
        try:
            answer = {"value": encode(functions[name](*arguments, **keywords))}
        except Exception as error:  # noqa: BLE001 - A test may expect it.
            answer = {"error": next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")}
        channel.send(answer)


def run_tests(setup: str, tests: list[str], functions: list[str], entry_point: str | None) -> None:
    """Reports each test's verdict, and in between has the solution's `functions` called."""
    channel = Channel()

    def proxy(name: str) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            channel.send({"call": encode([name, arguments, keywords])})
            answer = channel.receive()
            if "value" in answer:
                return decode(answer["value"])
            error = vars(builtins).get(answer["error"])
            # StopIteration would end a test's `map` or `zip` as if all had passed.
            is_plain = isinstance(error, type) and issubclass(error, Exception) and error is not StopIteration
            raise error() if is_plain else RuntimeError()  # type: ignore[misc]

        return call

    variables: dict[str, Any] = {"__name__": "tests"}
    variables |= {name: proxy(name) for name in _tested_names([setup, *tests], functions, entry_point)}
    proxies = dict(variables)
    with contextlib.suppress(Exception):  # The tests that need what is missing then fail.
        exec(setup, variables)
    variables |= proxies  # The setup may have the tested function's signature, without a body.
    for test in tests:
        try:
            exec(test, variables)
        except Exception:  # noqa: BLE001 - Any failure is the verdict.
            channel.send({"passed": False})
        else:
            channel.send({"passed": True})


def _tested_names(sources: list[str], functions: list[str], entry_point: str | None) -> set[str]:
    """The solution's functions that tests call. It cannot replace their `abs`, modules or helpers."""
    if entry_point:
        return {entry_point}
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    called = {node.id for node in nodes if isinstance(node, ast.Name)} - own
    # A task may ask for a function with a built-in's name, and its tests then call no other.
    return (called - vars(builtins).keys() or called) & set(functions)


if __name__ == "__main__":
    sys.set_int_max_str_digits(0)
    print(READY, flush=True)
    request = json.loads(sys.stdin.readline())
    roles: dict[str, Callable[..., None]] = {"script": run_script, "solution": serve_solution, "tests": run_tests}
    roles[request.pop("role")](**request)
