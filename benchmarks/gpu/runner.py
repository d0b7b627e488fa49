"""Runs parts under deadlines, so that one that fails, hangs or crashes does not hide the others.

Parts run one after another in a single worker process, because importing torch and Transformers takes longer than most
of them. The worker is replaced when it dies, overruns a deadline or is left with a broken GPU: after a failed kernel,
every later CUDA call in the same process fails too.
"""

import contextlib
import faulthandler
import gc
import logging
import logging.handlers
import multiprocessing
import pkgutil
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from benchmarks.gpu.parts import Part, Result, Setup

# For a worker to start and import a part, from a cold disk and with no compiled Python files.
IMPORT_SECONDS = 180
# A part is not started with less than this left of the overall deadline.
MIN_SECONDS = 3
# More than this still allocated between parts is a leak, which would distort the next part's peak memory.
# cuBLAS keeps some tens of MiB for each thread that has used it.
MAX_LEFTOVER_BYTES = 2**29


def run_parts(parts: Sequence[Part], setup: Setup, deadline: float) -> Iterator[Result]:
    """Yields each part's result as it ends. `deadline` is the `time.monotonic()` by which all must have ended."""
    worker = None
    try:
        for part in parts:
            if deadline - time.monotonic() < MIN_SECONDS:
                yield Result(part.name, "not run", error="The overall deadline had passed.")
                continue
            if worker is None or not worker.usable:
                worker = _Worker(setup)
            yield worker.run(part, deadline)
    finally:
        if worker is not None:
            worker.kill()


class _Worker:
    """The parent's handle on a worker process."""

    def __init__(self, setup: Setup) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not work in a fork of a process that has used it.
        self._connection, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, setup))
        self._process.start()
        other_end.close()
        self.usable = True

    def run(self, part: Part, deadline: float) -> Result:
        began = time.monotonic()
        try:
            self._connection.send(part)
            self._receive("the part's imports", IMPORT_SECONDS, deadline)
            result, healthy = self._receive("the part", part.seconds, deadline)
        except TimeoutError as error:
            self.kill()
            return Result(part.name, "timed out", time.monotonic() - began, error=str(error))
        except (EOFError, ConnectionError):
            self._process.join(timeout=2)  # Its end of the pipe closes just before it has an exit code.
            self.kill()
            message = f"The worker process died with exit code {self._process.exitcode}."
            return Result(part.name, "crashed", time.monotonic() - began, error=message)
        if not healthy:
            self.kill()
        return result

    def _receive(self, awaited: str, seconds: float, deadline: float) -> Any:
        seconds = max(0, min(seconds, deadline - time.monotonic()))
        if not self._connection.poll(seconds):
            raise TimeoutError(f"Gave up waiting for {awaited} after {seconds:.0f} s.")
        return self._connection.recv()

    def kill(self) -> None:
        """Ends the worker and the processes that it started, and waits for its GPU memory to come free."""
        self.usable = False
        if not self._process.is_alive():
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        self._process.kill()
        self._process.join(timeout=10)


def _serve(connection: Connection, setup: Setup) -> None:
    """The worker's main function. It ends when the parent kills it or is gone."""
    faulthandler.enable()  # A segmentation fault then prints the Python stacks.
    with contextlib.suppress(EOFError):
        while True:
            part = connection.recv()
            with contextlib.suppress(Exception):  # `run_part` meets the same error, and reports it.
                pkgutil.resolve_name(part.function)
            connection.send("imported")
            faulthandler.dump_traceback_later(0.95 * part.seconds)  # Shows where a part hangs, before it is killed.
            result = run_part(part, setup)
            healthy = _release_device()
            faulthandler.cancel_dump_traceback_later()
            connection.send((result, healthy))


def run_part(part: Part, setup: Setup) -> Result:
    """Runs one part in this process."""
    # rlray changes both settings for the whole process. Each part starts from torch's defaults.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.enable_cudnn_sdp(True)
    began = time.monotonic()
    try:
        with _refusing_fallbacks():
            findings = pkgutil.resolve_name(part.function)(setup, **part.arguments)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # A kernel's failure shows only at the next wait, and belongs to this part.
    except Exception:  # noqa: BLE001 - Whatever a part raises is its result.
        return Result(part.name, "error", time.monotonic() - began, error=traceback.format_exc())
    passed = all(comparison.holds for comparison in findings.comparisons)
    return Result(part.name, "ok" if passed else "failed", time.monotonic() - began, findings)


@contextlib.contextmanager
def _refusing_fallbacks() -> Iterator[None]:
    """Turns a warning of `rlray.models`, or of the learner's attention, into an error.

    Where its own attention fails, rlray warns and falls back on a slower one. Every number would still be right, and
    the path that is being checked would not have run.
    """
    handler = logging.handlers.BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    loggers = [logging.getLogger(name) for name in ("rlray.models", "rlray.learner.attention")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
    if handler.buffer:
        raise RuntimeError(f"rlray warned: {handler.buffer[0].getMessage()}")


def _release_device() -> bool:
    """Frees what the last part left on the GPU. Returns whether this process is fit for another part."""
    if not torch.cuda.is_initialized():
        return True
    try:
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return torch.cuda.memory_allocated() <= MAX_LEFTOVER_BYTES
