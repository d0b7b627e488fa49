"""Parts that end in each way that the GPU check's runner has to survive."""

import logging
import os
import signal
import time

import torch

from benchmarks.gpu.parts import Findings


def report_process(setup):
    return Findings(metrics={"pid": os.getpid()})


def measure_nan(setup):
    findings = Findings()
    findings.at_most("gap", float("nan"), 1)
    return findings


def raise_error(setup):
    raise ValueError("a planted error")


def fall_back(setup):
    logging.getLogger("rlray.models.forward").warning("a planted fallback")
    return Findings()


def crash(setup):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(setup):
    time.sleep(3600)


def break_the_gpu(setup):
    """Acts as a failed kernel does: the call that starts it returns, and every later wait for the GPU raises."""

    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch.cuda.is_initialized = lambda: True
    torch.cuda.synchronize = synchronize
    return Findings()
