"""Keeps the benchmarks working. Nothing here asserts on time."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.tokens.__main__ import measure_current
from benchmarks.tokens.workload import Workload

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
MODULES = sorted(path.stem for path in BENCHMARKS.glob("*.py") if path.stem != "__init__")


@pytest.mark.parametrize("name", MODULES)
def test_each_benchmark_module_imports_and_says_what_it_is_for(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_each_rank_fetches_only_its_share_of_the_tokens_at_13_bytes_each():
    rows = measure_current(Workload(groups=4, group_size=4, episode_tokens=2048), rank_counts=[1, 2, 4])
    assert [row["ranks"] for row in rows] == [1, 2, 4]
    for row in rows:
        share = 13 / row["ranks"]
        # A group's prompt is sent once, and rank 0 also gets the batch's summary.
        assert 0.85 * share <= row["rank_fetched_bytes"] < share + 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["buffer --steps 2 --groups-per-step 4 --generators 2", "scaling --steps 2 --counts 1 2"]
)
def test_a_benchmark_of_the_control_plane_runs_to_its_end(command):
    name, *arguments = command.split()
    output = subprocess.check_output([sys.executable, "-m", f"benchmarks.{name}", *arguments], cwd=BENCHMARKS.parent)
    first, second = json.loads(output.splitlines()[-1])["rows"]
    assert first["trajectories_per_second"] > 0
    assert second["trajectories_per_second"] > 0
