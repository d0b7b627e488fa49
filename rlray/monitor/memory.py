"""Measures the peak memory of an actor's process."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil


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
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not devices or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", f"--id={devices}", "--query-gpu=memory.used,memory.total", "--format=csv,noheader"]
    output = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
    return [(int(used) * 2**20, int(total) * 2**20) for used, total in re.findall(r"(\d+) MiB, (\d+) MiB", output)]
