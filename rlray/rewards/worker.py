"""The process that runs a reward function. It reads one JSON request a line, and answers each with one."""

import asyncio
import importlib
import importlib.util
import inspect
import json
import math
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rlray.errors import UserError

RESERVED = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"})


def load_function(spec: str) -> Callable[..., Any]:
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise UserError(f"env.reward is {spec!r}. Write it as file.py:function or module:function")
    if source.endswith(".py") and not Path(source).is_file():
        raise UserError(f"env.reward: {source} is neither beside the config nor in the working folder")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:  # noqa: BLE001 - The user's module may raise anything.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
        where = f" at line {lines[-1]}" if lines else ""
        raise UserError(f"env.reward: importing {source} failed{where}: {type(error).__name__}: {error}") from None
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"env.reward: {source} has no function {name}")
    return function  # type: ignore[no-any-return, unused-ignore]


def _import_file(path: Path) -> Any:
    sys.path.insert(0, str(path.parent))  # As for a script, the files beside it can be imported.
    name = path.stem if path.stem not in sys.modules else f"reward_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def call(function: Callable[..., Any], request: dict[str, Any], runner: asyncio.Runner) -> dict[str, Any]:
    metrics: defaultdict[str, list[float]] = defaultdict(list)
    extras: defaultdict[str, list[Any]] = defaultdict(list)
    arguments = request["arguments"] | {
        "trainer_state": SimpleNamespace(**request["state"]),
        "log_metric": lambda name, value: metrics[str(name)].append(float(value)),
        "log_extra": lambda column, values: extras[str(column)].extend(values),
    }
    count = len(arguments["completions"])
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    returned = function(**arguments)
    if inspect.iscoroutine(returned):
        returned = runner.run(returned)
    if isinstance(returned, str | dict) or not hasattr(returned, "__len__") or len(returned) != count:
        raise ValueError(f"it should return one float or None for each of {count} completions, not {returned!r:.80}")
    for column, values in extras.items():
        if len(values) != count:
            raise ValueError(f"log_extra({column!r}) got {len(values)} values for {count} completions")
    return {"rewards": [_reward(value) for value in returned], "metrics": metrics, "extras": extras}


def _reward(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, str) or math.isinf(value):
        raise ValueError(f"a reward should be a finite number or None, not {value!r:.80}")
    return None if math.isnan(value) else float(value)  # NaN is how an array says None.


def main(spec: str) -> None:
    # The user's code may print or read; the protocol moves to descriptors that it does not know.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def reply(message: dict[str, Any]) -> None:
        print(json.dumps(message, default=str), file=replies, flush=True)

    try:
        function = load_function(spec)
    except UserError as error:
        reply({"error": str(error)})
        return
    reply({})
    # One event loop for all calls, so that an async function may keep a client between them.
    runner = asyncio.Runner()
    for line in requests:
        try:
            reply(call(function, json.loads(line), runner))
        except Exception as error:  # noqa: BLE001 - Whatever the user's function raises goes back to the user.
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
            trace = ["Traceback (most recent call last):\n", *traceback.format_list(frames)] if frames else []
            reply({"error": "".join(trace + traceback.format_exception_only(error)).rstrip()})


if __name__ == "__main__":
    main(sys.argv[1])
