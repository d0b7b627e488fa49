"""The hardware that this process computes on: its device, its share of a GPU, its memory and its CPU threads."""

import ctypes
import functools
import logging
import os
import platform
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn

logger = logging.getLogger(__name__)

# Seconds between measurements of the CPU load. The kernel counts in hundredths, so much less would measure noise.
INTERVAL = 0.1
# The load averaged over more seconds than this says nothing about the present.
LONGEST_USEFUL_INTERVAL = 50 * INTERVAL
# A core counts as idle below this load. More is enough to hold one of our threads up, and all wait for the slowest.
IDLE_LOAD = 0.35
# The numbers of mallopt's parameters, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3


def own_device() -> str:
    """Returns "cuda" or "cpu". No index is needed, because an actor sees only the GPUs that it was given."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def compute_dtype(setting: str) -> torch.dtype:
    """Returns the dtype that the `precision.dtype` setting means on this machine."""
    if setting == "bfloat16":
        return torch.bfloat16
    # vLLM refuses bf16 on a GPU that only emulates it, such as a T4.
    if setting == "auto" and torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32


def on_device(indices: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copies an array from host memory, without waiting for the work that the device has queued."""
    return torch.as_tensor(indices).to(device, non_blocking=True)


def keep_to_share(gpus: float) -> None:
    """Limits torch to this actor's fraction of a shared GPU, so that its cache leaves the other actors' parts free."""
    if gpus and not torch.cuda.is_available():
        logger.warning("Ray has GPUs, but torch %s cannot use them: this runs on the CPU.", torch.__version__)
    elif 0 < gpus < 1:
        torch.cuda.set_per_process_memory_fraction(float(gpus))


def keep_freed_memory() -> None:
    """Makes glibc keep freed blocks of up to 32 MiB for reuse, if this process computes on the CPU.

    By default it returns a pass's activations to the kernel, and the next pass takes a page fault for each page.
    The price is that the process's resident memory stays near its peak.
    """
    if own_device() != "cpu" or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # The most that glibc documents.
    mallopt(M_TRIM_THRESHOLD, -1)  # Never.
    # Threads other than the main one allocate from heaps of 64 MiB. An empty heap is kept only as this padding.
    mallopt(M_TOP_PAD, 64 * 2**20)


@functools.cache
def _initial_threads() -> int:
    """Returns torch's original thread count. It is cached because a process may build a model while it borrows."""
    return torch.get_num_threads()


class IdleCores:
    """Lets an actor on a CPU compute on the cores that other processes leave idle.

    A fixed division wastes cores: the learner has about three times a generator's work, and has it at other times.
    """

    def __init__(self) -> None:
        self._min_threads = _initial_threads()
        self._cores = sorted(os.sched_getaffinity(0))
        self._measured_at = time.monotonic()
        self._others_cpu_seconds = self._read_others_cpu_seconds()

    def borrow(self) -> None:
        """Sets the calling thread's torch thread count to the number of idle cores, but never below the initial one."""
        core_count = len(self._cores)
        now = time.monotonic()
        elapsed = now - self._measured_at
        if self._min_threads >= core_count or elapsed < INTERVAL:
            return

        others_cpu_seconds = self._read_others_cpu_seconds()
        if elapsed < LONGEST_USEFUL_INTERVAL:
            busy_cores = (others_cpu_seconds - self._others_cpu_seconds) / elapsed
        else:
            busy_cores = core_count
        self._measured_at = now
        self._others_cpu_seconds = others_cpu_seconds

        available_cores = min(core_count, int(core_count - busy_cores + IDLE_LOAD))
        threads = max(self._min_threads, available_cores)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def follow(self, layers: Iterable[nn.Module]) -> None:
        """Calls `borrow` after each of these layers, in the forward pass and in the backward pass."""

        def hook(layer: nn.Module, inputs: Any, output: Any) -> None:
            self.borrow()
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda gradient: self.borrow())

        for layer in layers:
            layer.register_forward_hook(hook)

    def _read_others_cpu_seconds(self) -> float:
        """Returns the CPU seconds that other processes have used on our cores, counted from an arbitrary origin."""
        core_times = psutil.cpu_times(percpu=True)
        # If the counts agree, all are ours: a container may number its cores differently from the host.
        if len(core_times) != len(self._cores):
            core_times = [core_times[core] for core in self._cores if core < len(core_times)]
        idle_seconds = sum(times.idle + times.iowait for times in core_times)
        return len(self._cores) * time.monotonic() - idle_seconds - time.process_time()


def idle_cores(device: str, reserved: float | None) -> IdleCores | None:
    """Returns an IdleCores, or None on a GPU, off Linux, or if the user has `reserved` a number of `cpus`."""
    if device == "cpu" and reserved is None and psutil.LINUX:
        return IdleCores()
    return None
