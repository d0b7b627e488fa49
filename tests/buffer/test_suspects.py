"""Tasks that kill their generator. The generators here are simulated."""

import pytest

from rlray import RunError
from tests.buffer.test_buffer import ask, leased, start, submit

pytestmark = pytest.mark.usefixtures("unpaced")


def run_with_killers(buffer, killers, death=lambda buffer, name: buffer.dismiss(name, "SIGSEGV")):
    """Runs one generator after the other until the step is complete. Returns the deaths and the refused leases."""
    refused = []
    deaths = 0
    while True:
        name = f"generator-{deaths}"
        while not buffer.has_batch():
            leases = ask(buffer, name).leases
            assert leases
            if any(lease.group_id in killers and lease.error is None for lease in leases):
                death(buffer, name)
                deaths += 1
                break
            refused += [lease for lease in leases if lease.error]
            for lease in leases:
                submit(buffer, lease, problem=lease.error)
        else:
            return deaths, refused


def test_a_task_that_kills_three_generators_is_named_and_set_aside_and_its_neighbours_are_trained(caplog):
    buffer = start(groups_per_step=4, max_staleness=0)
    deaths, (refused,) = run_with_killers(buffer, {2})
    assert (deaths, refused.group_id) == (3, 2)
    assert refused.error == "3 generators died while running it, the last with no other task: SIGSEGV"
    assert f"Task {refused.task.id} keeps killing its generator" in caplog.text
    assert [result.group_id for result in buffer.deliver(0)] == [0, 1, 3, 4]


def test_a_task_that_freezes_its_generator_is_found_although_its_lease_expired_first():
    def freeze(buffer, name):
        buffer.expire(10**6)
        buffer.dismiss(name, "it has not answered")

    deaths, refused = run_with_killers(start(groups_per_step=4, max_staleness=0), {0, 1}, freeze)
    assert (deaths, [lease.group_id for lease in refused]) == (4, [0, 1])


def test_generators_that_die_on_every_task_end_the_run():
    with pytest.raises(RunError, match=r"Generators die on one task after the other.*SIGSEGV"):
        run_with_killers(start(groups_per_step=4, max_staleness=0), range(100))


def test_one_death_and_any_number_of_departures_slow_nothing_down():
    buffer = start(groups_per_step=4, max_staleness=0)
    for name, cause in [("a", "SIGKILL"), ("b", None), ("c", None), ("d", None)]:
        assert len(leased(ask(buffer, name))) == 4
        buffer.dismiss(name, cause)


def test_a_suspect_waits_for_a_generator_that_has_nothing_else_and_then_has_it_alone():
    buffer = start(groups_per_step=3, max_staleness=0)
    for name in "ab":
        assert leased(ask(buffer, name, capacity=4)) == [(0, 1)]
        if name == "b":
            busy = ask(buffer, "busy", capacity=4).leases
        buffer.dismiss(name, "SIGKILL")
    assert leased(ask(buffer, "busy", held=busy)) == []
    submit(buffer, *busy)
    alone = ask(buffer, "busy")
    assert leased(alone) == [(0, 1)]
    assert leased(ask(buffer, "busy", held=alone.leases)) == []
