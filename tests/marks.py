"""Marks that skip a test where the machine lacks what it needs."""

import os
import platform
from importlib.util import find_spec
from pathlib import Path

import pytest

# On a machine with GPUs, `make test` hides them, and the vLLM that it has is the CUDA build.
GPUS_HIDDEN = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
# On Linux x86-64 `make setup` installs vLLM, so there its absence is a failure and never a skip.
_ON_LINUX_X86 = platform.system() == "Linux" and platform.machine() == "x86_64"
needs_vllm = pytest.mark.skipif(
    GPUS_HIDDEN or not (_ON_LINUX_X86 or find_spec("vllm")), reason="there is no CPU build of vLLM here"
)
needs_logical_gpus = pytest.mark.skipif(GPUS_HIDDEN, reason="Ray offers no GPUs while CUDA_VISIBLE_DEVICES is empty")
needs_linux = pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux namespaces")

DATA = Path(os.environ.get("RLRAY_TEST_DATA", ""))
needs_data = pytest.mark.skipif(
    "RLRAY_TEST_DATA" not in os.environ, reason="RLRAY_TEST_DATA should name a folder with GSM8K, IFEval and MATH files"
)
