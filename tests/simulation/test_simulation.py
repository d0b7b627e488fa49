"""The short form of `benchmarks.simulation`."""

from collections import Counter

import pytest

from tests.simulation.planted import BUGS
from tests.simulation.run import FAULTS, simulate


def test_no_fault_loses_or_repeats_a_task_breaks_the_bound_or_stalls_the_run():
    runs = list(simulate(1500))
    assert sum((run.faults for run in runs), Counter()).keys() == FAULTS.keys()
    assert sum(run.storage.torn for run in runs) > 50


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug):
    with BUGS[bug](), pytest.raises(AssertionError, match="seed"):
        list(simulate(1500))
