"""The device that this process computes on."""

import logging

import torch

logger = logging.getLogger(__name__)


def own_device() -> str:
    """An actor sees only the GPUs that it was given."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def compute_dtype(setting: str) -> torch.dtype:
    """Of `precision.dtype`. vLLM refuses bf16 on a GPU that only emulates it, such as a T4."""
    if setting == "auto" and torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.bfloat16 if setting == "bfloat16" else torch.float32


def keep_to_share(gpus: float) -> None:
    """Or torch's cache would grow into the part of a shared GPU that is another actor's."""
    if gpus and not torch.cuda.is_available():
        logger.warning("Ray has GPUs, but torch %s cannot use them: this runs on the CPU.", torch.__version__)
    elif 0 < gpus < 1:
        torch.cuda.set_per_process_memory_fraction(float(gpus))
