"""`rlray plan` leaves the teachers the GPUs that a run gives them."""

import pytest

from rlray import UserError
from rlray.commands.plan import plan_run
from rlray.planning.hardware import GIB, Hardware


@pytest.fixture
def planned_nodes(configure, tiny):
    """Returns the GPUs that the plan has on each node, when nodes have up to 8."""

    def plan(total_gpus, **teacher):
        config = configure(teacher={"model": str(tiny)} | teacher, loss={"type": "distill"})
        advice = plan_run(config, Hardware.uniform(total_gpus, 80 * GIB), prompt_tokens=16)
        return [node.gpus for node in advice.plan.hardware.nodes]

    return plan


def test_a_teacher_takes_its_gpus_from_the_last_node_that_has_them_all(planned_nodes):
    assert planned_nodes(10) == [8, 1]
    assert planned_nodes(10, count=2) == [8]
    assert planned_nodes(10, gpus=4) == [4, 2]
    assert planned_nodes(4, gpus=0.5) == [3.5]


def test_teachers_that_fit_on_no_node_are_refused(planned_nodes):
    with pytest.raises(UserError, match="on one node"):
        planned_nodes(24, gpus=16)


@pytest.mark.parametrize(("gpus", "count", "taken"), [(2, 2, "2"), (1, 1, "0.25")])
def test_teachers_that_leave_no_full_gpu_are_refused(planned_nodes, gpus, count, taken):
    with pytest.raises(UserError, match=f"The teachers take {taken} of the {gpus} GPUs"):
        planned_nodes(gpus, count=count)
