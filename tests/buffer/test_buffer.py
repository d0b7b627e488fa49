from collections import Counter

import pytest

from rlray import Config, RunError
from rlray.buffer.buffer import Buffer
from rlray.buffer.evaluation import evaluation_result, set_metrics
from rlray.buffer.messages import BufferState, Heartbeat, Result
from rlray.tasks.seeds import SeededTasks
from rlray.weights.update import PolicyVersion, WeightUpdate
from tests.groups import make_group

pytestmark = pytest.mark.usefixtures("unpaced")


def start(state=None, restart_id=1, evaluate=False, loss=(), learner=(), **train):
    train = {"steps": 100, "groups_per_step": 2, "group_size": 4, "max_staleness": 2} | train
    sections = {"train": train, "loss": dict(loss), "eval": {"tasks": 2}, "learner": dict(learner)}
    config = Config(model="m", output="o", env={"url": "http://127.0.0.1:1"}, **sections)
    tasks = SeededTasks(0)
    buffer = Buffer(config, tasks, {"": tasks.held_out(config.eval.tasks)}, restart_id)
    state = state or BufferState()
    buffer.restore(state, branch=False)
    buffer.publish(WeightUpdate(PolicyVersion(restart_id, state.step), []), evaluate)
    return buffer


def ask(buffer, name="a", version=0, held=(), capacity=999, now=0, restart_id=1):
    serving = None if version is None else PolicyVersion(restart_id, version)
    return buffer.heartbeat(Heartbeat(name, serving, None, frozenset(lease.id for lease in held), capacity), now)


def submit(buffer, lease, version=0, problem=None, flat=False):
    return buffer.submit(lease.id, Result(lease.group_id, problem, (version, version), 1.0, flat=flat), 0)


def take_batch(buffer, step):
    if not buffer.has_batch():
        return None
    buffer.deliver(0)
    return buffer.finish_step(step, 1, 0)


def leased(assignment):
    return [(lease.group_id, lease.step) for lease in assignment.leases]


@pytest.mark.parametrize(
    ("settings", "steps"), [({"max_staleness": 0}, [1, 1]), ({}, [1, 1, 2, 2, 3, 3]), ({"steps": 2}, [1, 1, 2, 2])]
)
def test_leases_go_lowest_step_first_up_to_the_bound_and_the_last_step(settings, steps):
    assert leased(ask(start(**settings))) == list(enumerate(steps))


def test_a_generator_gets_weights_before_any_task_and_no_more_than_its_capacity():
    buffer = start()
    assignment = ask(buffer, version=None)
    assert (assignment.leases, assignment.weights.version) == ([], (1, 0))
    assert len(ask(buffer, capacity=8).leases) == 2


def test_the_quickest_generator_leaves_the_others_their_share():
    buffer = start()
    for name in "abc":
        ask(buffer, name, version=None)
    assert [len(ask(buffer, name).leases) for name in "abc"] == [2, 2, 2]


@pytest.mark.parametrize(
    ("settings", "first", "second"),
    [
        ({"groups_per_step": 5}, [3, 3, 3, 4], [1, 1, 0, 0]),
        ({"groups_per_step": 6, "max_staleness": 0}, [2, 2, 2, 0], [0] * 4),
    ],
)
def test_a_remainder_waits_until_all_have_their_part_unless_the_next_step_needs_it(settings, first, second):
    buffer = start(**settings)
    for name in "abcd":
        ask(buffer, name, version=None)
    held = {name: ask(buffer, name).leases for name in "abcd"}
    assert list(map(len, held.values())) == first
    assert [len(ask(buffer, name, held=held[name]).leases) for name in "abcd"] == second


def test_a_step_waits_for_its_slowest_task_and_says_so():
    buffer = start()
    slow, *others = ask(buffer).leases
    for lease in others:
        submit(buffer, lease)
    assert take_batch(buffer, 1) is None
    assert buffer.awaited(1) == f"the batch of step 1 (task {slow.task.id} on a)"
    submit(buffer, slow)
    assert [result.group_id for result in take_batch(buffer, 1).results] == [0, 1]


def test_heartbeats_renew_a_lease_and_silence_has_it_reissued_unchanged():
    buffer = start(max_staleness=0)
    leases = ask(buffer).leases
    ask(buffer, held=leases, now=50)
    buffer.expire(100)
    assert ask(buffer, "b", now=100).leases == []
    buffer.expire(111)
    again = ask(buffer, "b", now=111).leases
    assert [(x.task, x.seeds, x.step) for x in again] == [(x.task, x.seeds, x.step) for x in leases]
    assert not submit(buffer, leases[0])
    assert submit(buffer, again[0])
    assert ask(buffer, held=leases, now=112).revoked == {lease.id for lease in leases}


def test_the_slot_of_a_rejected_task_goes_to_the_next_unleased_one():
    buffer = start()
    first, *others = ask(buffer).leases
    revision = buffer.revision
    submit(buffer, first, problem="broken")
    assert buffer.revision > revision
    assert leased(ask(buffer, held=others)) == [(6, 1)]


def test_nothing_from_an_old_version_6_is_trained_after_a_rollback_to_4():
    old = start(BufferState(6, 12))
    leases = ask(old, version=6).leases
    new = start(BufferState(4, 8), restart_id=2)
    new.publish(WeightUpdate(PolicyVersion(2, 6), []), False)
    assignment = ask(new, version=6, held=leases, restart_id=1)
    assert (assignment.leases, assignment.weights.version, len(assignment.revoked)) == ([], (2, 6), len(leases))
    assert ask(new, "b", version=6, restart_id=2).leases
    assert not any(submit(new, lease, 6) for lease in leases)


def test_the_saved_state_keeps_finished_groups_unless_they_are_newer_than_its_weights():
    buffer = start()
    leases = ask(buffer).leases
    for lease, version in zip(leases, [0, 0, 1, 2], strict=False):
        submit(buffer, lease, version)
    take_batch(buffer, 1)
    assert leased(ask(start(buffer.state()), version=1)) == [(3, 2), (4, 3), (5, 3), (6, 4), (7, 4)]


def test_an_evaluation_pins_its_generator_and_a_replacement_continues_on_the_same_version():
    buffer = start(evaluate=True)
    leases = ask(buffer, capacity=2).leases
    assert all(lease.evaluation and lease.task.seed >= 2**30 for lease in leases)
    buffer.publish(WeightUpdate(PolicyVersion(1, 1), []), False)
    submit(buffer, leases[0])
    assert ask(buffer, held=leases[1:], capacity=0).weights is None
    buffer.dismiss("a")
    assert ask(buffer, "b", version=None).weights.version.number == 0
    (rest,) = ask(buffer, "b", capacity=1).leases
    submit(buffer, rest)
    assert buffer.take_evaluations()[0].metrics().items() >= {"reward": 1, "tasks": 2}.items()
    assert ask(buffer, "b").weights.version.number == 1


def test_an_evaluation_says_why_a_task_was_left_out(caplog):
    buffer = start(evaluate=True)
    first, second, *_ = ask(buffer).leases
    submit(buffer, first)
    buffer.submit(second.id, Result(second.group_id, "task 2: too long", None), 0)
    assert buffer.take_evaluations()[0].metrics()["failed"] == 1
    assert "task 2: too long" in caplog.text


def run_steps(buffer, fails=lambda group_id: False, flat=lambda group_id: False):
    """Simulates 40 steps, and returns the group ids of each batch."""
    batches = []
    for step in range(1, 41):
        while True:
            for lease in ask(buffer, version=step - 1).leases:
                submit(buffer, lease, step - 1, "broken" if fails(lease.group_id) else None, flat(lease.group_id))
            batch = take_batch(buffer, step)
            if batch:
                break
        batches.append([result.group_id for result in batch.results])
        buffer.publish(WeightUpdate(PolicyVersion(1, step), []), False)
    return batches


def test_a_minority_of_failing_tasks_does_not_stop_the_run_even_if_they_return_first():
    buffer = start(groups_per_step=64)
    run_steps(buffer, lambda group_id: group_id % 3 == 0)
    assert buffer.state().step == 40


@pytest.mark.parametrize("fails", [lambda group_id: group_id % 3, lambda group_id: group_id > 60])
def test_a_majority_of_failing_tasks_stops_the_run_at_the_start_or_later(fails):
    with pytest.raises(RunError, match=r"Most tasks fail.*broken"):
        run_steps(start(), fails)


def test_the_open_groups_of_a_checkpoint_count_among_those_that_may_fail():
    buffer = start(BufferState(0, 300, None, dict.fromkeys(range(300))), groups_per_step=100)
    leases = ask(buffer, capacity=9999).leases
    assert len(leases) == 300
    assert all(submit(buffer, lease, problem="too long") for lease in leases[::15])


def test_replaced_flat_groups_are_no_failures():
    buffer = start(loss={"type": "dapo", "max_flat": 200})
    batches = run_steps(buffer, fails=lambda group_id: group_id % 25 == 24, flat=lambda group_id: group_id % 25)
    assert {group_id % 25 for batch in batches for group_id in batch} == {0}


@pytest.mark.parametrize(
    ("groups", "uses", "staleness", "fresh"), [(4, 2, 2, 82), (1, 3, 2, 14), (4, 9, 1, 82), (4, 2, 0, 160)]
)
def test_replay_saves_generation_as_far_as_the_staleness_bound_allows(groups, uses, staleness, fresh):
    batches = run_steps(start(groups_per_step=groups, max_uses=uses, max_staleness=staleness))
    counts = Counter(group_id for batch in batches for group_id in batch)
    assert sorted(counts) == list(range(fresh))
    assert max(counts.values()) == min(uses, staleness + 1)


def test_replay_takes_the_oldest_or_a_sample_that_is_the_same_on_a_rerun():
    oldest, sampled, again = (
        run_steps(start(groups_per_step=8, max_uses=2, replay=order)) for order in ("oldest", "sampled", "sampled")
    )
    assert oldest[1] == [0, 1, 2, 3, 8, 9, 10, 11] != sampled[1]
    assert sampled == again


def test_pass_at_k_is_unbiased_and_follows_the_correct_part_where_there_is_one():
    groups = [make_group(0, [1, 0.9, 0, 0, 0, 0]), make_group(1, [0.5, 1.5, None, None, None, None])]
    for episode, correct in zip(groups[1].trajectories, [1.0, 1.0], strict=False):
        episode.parts = {"gsm8k/correct": correct}
    row = set_metrics(list(map(evaluation_result, groups)))
    expected = {"pass@1": (1 / 6 + 1) / 2, "pass@2": (2 / 6 + 1) / 2, "pass@4": 4 / 6, "pass@6": 1}
    assert {key: value for key, value in row.items() if "@" in key} == pytest.approx(expected)
