"""Borrowing idle cores, on a simulated machine that has 8 cores and its own clock."""

import platform
import subprocess
import sys
import types

import pytest
import torch

from rlray.models import device


class Machine:
    def __init__(self):
        self.now = 0.0
        self.others_cpu_seconds = 0.0
        self.threads = 2

    def advance(self, seconds, busy_cores):
        self.now += seconds
        self.others_cpu_seconds += seconds * busy_cores

    def set_threads(self, count):
        self.threads = count


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(device, "time", types.SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(device, "os", types.SimpleNamespace(sched_getaffinity=lambda pid: range(8)))
    monkeypatch.setattr(device.IdleCores, "_read_others_cpu_seconds", lambda self: machine.others_cpu_seconds)
    monkeypatch.setattr(torch, "get_num_threads", lambda: machine.threads)
    monkeypatch.setattr(torch, "set_num_threads", machine.set_threads)
    device._initial_threads.cache_clear()
    yield machine
    device._initial_threads.cache_clear()


def test_an_actor_borrows_idle_cores_and_never_falls_below_its_initial_threads(machine):
    cores = device.IdleCores()
    timeline = [
        # Seconds, cores that others keep busy, expected threads.
        (1, 0.1, 8),
        (0.01, 8, 8),  # Too short to measure.
        (1, 3, 5),
        (1, 8, 2),
        (1, 0, 8),
        (60, 0, 2),  # Too long to say anything about the present.
    ]
    for seconds, busy_cores, threads in timeline:
        machine.advance(seconds, busy_cores)
        cores.borrow()
        assert machine.threads == threads


def test_a_second_model_does_not_keep_the_cores_that_the_first_borrowed(machine):
    for busy_cores, threads in [(0, 8), (8, 2)]:
        cores = device.IdleCores()
        machine.advance(1, busy_cores)
        cores.borrow()
        assert machine.threads == threads


def test_the_thread_count_is_adjusted_in_the_forward_and_the_backward_pass(machine):
    layer = torch.nn.Linear(2, 2)
    device.IdleCores().follow([layer])

    machine.advance(1, busy_cores=0)
    loss = layer(torch.ones(2)).sum()
    assert machine.threads == 8

    machine.advance(1, busy_cores=4)
    loss.backward()
    assert machine.threads == 4


def test_no_cores_are_borrowed_on_a_gpu_or_with_a_set_number_of_cpus():
    assert device.idle_cores("cuda", None) is None
    assert device.idle_cores("cpu", 2) is None


SECOND_PASS_FAULTS = """
import resource, threading
from rlray.models import device

def two_passes():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        blocks = [b"x" * 2**20 for _ in range(200)]
        del blocks
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

device.own_device = lambda: "cpu"
device.keep_freed_memory()
two_passes()
threading.Thread(target=two_passes).start()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's.")
def test_freed_memory_is_reused_without_page_faults_on_any_thread():
    """The settings cannot be undone, so they are made in another process. A pass touches 51,200 pages."""
    output = subprocess.check_output([sys.executable, "-c", SECOND_PASS_FAULTS], text=True, timeout=120)
    main_thread, other_thread = map(int, output.split())
    assert main_thread < 1000
    assert other_thread < 1000
