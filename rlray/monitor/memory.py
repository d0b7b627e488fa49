"""Measures the peak memory of an actor's process, and the size of a node's GPUs."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import psutil


class Card(NamedTuple):
    """One GPU."""

    memory: int
    has_bf16: bool


def smallest_card() -> Card | None:
    """The smallest of the GPUs that this process sees, or None if the driver tells of none."""
    rows = re.findall(r"(\d+) MiB, (\d+)\.\d+", _query_gpus("memory.total,compute_cap"))
    return min((Card(int(total) * 2**20, int(generation) >= 8) for total, generation in rows), default=None)


def peak_memory() -> dict[str, int]:
    """Peaks in bytes: `host` for this process and its children; `gpu` and `gpu_total` for its fullest GPU, if any."""
    process = psutil.Process()
    family = [process, *process.children(recursive=True)]
    peaks = {"host": sum(_peak_resident_bytes(member.pid) for member in family)}
    gpus = _gpu_bytes()
    if gpus:
        peaks["gpu"], peaks["gpu_total"] = max(gpus)
    return peaks


def _peak_resident_bytes(pid: int) -> int:
    """0 where the system does not say, or the process has ended."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return 0
    match = re.search(r"VmHWM:\s*(\d+) kB", status)
    return int(match[1]) * 2**10 if match else 0


def _gpu_bytes() -> list[tuple[int, int]]:
    """The used and the total memory of each of this process's GPUs.

    torch and vLLM keep what they have once allocated, so what is in use now is the peak.
    """
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        return []
    rows = re.findall(r"(\d+) MiB, (\d+) MiB", _query_gpus("memory.used,memory.total"))
    return [(int(used) * 2**20, int(total) * 2**20) for used, total in rows]


def _query_gpus(fields: str) -> str:
    """Returns nvidia-smi's line for each visible GPU."""
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if devices:
        query.append(f"--id={devices}")
    return subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
