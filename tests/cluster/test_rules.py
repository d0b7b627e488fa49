import os

import pytest

from rlray import RunError, UserError
from rlray.cluster.budget import RestartBudget
from rlray.cluster.placement import place


def test_a_fault_that_repeats_ends_the_run_with_its_first_cause():
    budget = RestartBudget(2)
    for part, cause in [("a", "forgiven"), ("b", "another part")]:
        budget.spend(part, cause)
    budget.forgive("a")
    budget.spend("a", "first")
    budget.spend("a", "second")
    with pytest.raises(RunError, match="The first cause: first"):
        budget.spend("a", "third")


@pytest.mark.parametrize(("generators", "gpus", "each"), [(3, 0, 0), (1, 1, 0.5), (1, 2, 1), (7, 8, 1)])
def test_gpus_are_shared_only_where_there_is_a_single_one(configure, generators, gpus, each):
    assert place(configure(), generators, 1, gpus).gpus == each


def test_what_cannot_fit_is_refused_with_wanted_and_available(configure):
    with pytest.raises(UserError, match="want 8 GPUs, but the cluster has 1"):
        place(configure(), 7, 1, 1)


def test_actors_that_take_turns_each_get_all_the_cores(configure, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert [place(configure(train={"max_staleness": k}), 1, 1, 0).threads() for k in (0, 2)] == [8, 4]
