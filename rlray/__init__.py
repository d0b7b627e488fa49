"""Asynchronous GRPO for language models on Ray."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlray.config import Config, InterpreterTool, load_config
from rlray.data.history import History, Message, assistant, system, tool_result, user
from rlray.data.task import Task
from rlray.envs.base import Env, Outcome
from rlray.errors import LimitError, RunError, TaskError, UserError
from rlray.generator.llm import LLM
from rlray.recorded import Run

if TYPE_CHECKING:
    from rlray.sandbox.running import ScriptResult

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Config",
    "Env",
    "History",
    "LimitError",
    "Message",
    "Outcome",
    "Run",
    "RunError",
    "Task",
    "TaskError",
    "UserError",
    "assistant",
    "evaluate",
    "load_config",
    "run_in_sandbox",
    "system",
    "tool_result",
    "train",
    "user",
]


# The driver is imported on use: it brings in Ray, which reward workers and `rlray --help` should not wait for.
def train(config: Config, on_metrics: Callable[[dict[str, Any]], object] | None = None) -> Path | str:
    """Trains, or resumes the run in `config.output`. Returns the final model's folder, or its URI.

    `on_metrics` gets each new line of `metrics.jsonl`. If it returns True, the run stops with a checkpoint, whose model
    is then returned.
    """
    from rlray import run

    return run.train(config, on_metrics)


def run_in_sandbox(code: str, stdin: str = "", timeout: float = 10, memory_mb: int = 1024) -> "ScriptResult":
    """Runs a Python script without a network or your files, and returns its `stdout`, `stderr` and `status`.

    The status is None if the script was stopped. Raises TaskError if the sandbox itself does not work.
    """
    from rlray.sandbox.running import run_script

    running = run_script(code, stdin, timeout, InterpreterTool(memory_mb=memory_mb))
    with ThreadPoolExecutor(1) as thread:  # The caller may be inside an event loop.
        return thread.submit(asyncio.run, running).result()


def evaluate(config: Config) -> dict[str, Any]:
    """Evaluates `config.model` on the held-out tasks. Returns the metrics, and adds them to `evals.jsonl`."""
    from rlray import run

    return run.evaluate(config)
