"""When the buffer leases and delivers. The generator, the learner and the clock are simulated."""

import heapq
import itertools
import random
import statistics

import pytest

from rlray.buffer.messages import Result
from rlray.weights.update import PolicyVersion, WeightUpdate
from tests.buffer.test_buffer import ask, start

GROUPS = 8
STEPS = 50
TICK = 0.01


def simulate(episode_seconds, max_staleness=4, **settings):
    """A step takes the learner 1 s, and weights need 0.1 s. Returns each step's mean staleness and the learner's wait.

    `episode_seconds` gives the time of a lease.
    """
    buffer = start(groups_per_step=GROUPS, max_staleness=max_staleness, steps=10 * STEPS, **settings)
    running = []
    serving = 0
    step = 1
    arrives_at = busy_until = 0
    has_last_part = False
    staleness = []
    waits = [0.0]
    ticks = itertools.count()
    while True:
        now = next(ticks) * TICK
        while running and running[0][0] <= now:
            _, _, lease, version = heapq.heappop(running)
            buffer.submit(lease.id, Result(lease.group_id, None, (version, version)), now)
        if has_last_part and now >= busy_until:
            batch = buffer.finish_step(step, 1.0, now)
            staleness.append(statistics.fmean(step - 1 - result.versions[0] for result in batch.results))
            if step == STEPS:
                return staleness, waits
            buffer.publish(WeightUpdate(PolicyVersion(1, step), []), False)
            step += 1
            waits.append(0.0)
            arrives_at = now + 0.1
            has_last_part = False
        if now >= arrives_at:
            serving = step - 1
        for lease in ask(buffer, version=serving, held=[entry[2] for entry in running], now=now).leases:
            heapq.heappush(running, (now + episode_seconds(lease), lease.group_id, lease, serving))
        if now >= busy_until:
            part = buffer.deliver(now)
            has_last_part = buffer.has_batch()
            busy_until = now + len(part) / GROUPS
            waits[-1] += 0 if part else TICK


@pytest.mark.parametrize(("seconds", "expected"), [(0.1, 0.25), (0.6, 0.75), (2.35, 2.5)])
def test_generators_run_ahead_by_the_time_that_groups_need_and_the_learner_does_not_wait(seconds, expected):
    staleness, waits = simulate(lambda lease: seconds)
    assert staleness[:2] == [0, 0]
    assert staleness[10:] == [expected] * 40
    assert statistics.fmean(waits[10:]) < 0.02


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"updates_per_step": 2}, 1), ({"learner": {"stream": False}}, 1), ({"learner": {"workers": 16}}, 0.5)],
)
def test_a_learner_that_needs_larger_parts_is_given_enough_to_start_on(settings, expected):
    staleness, waits = simulate(lambda lease: 0.1, **settings)
    assert staleness[10:] == [expected] * 40
    assert statistics.fmean(waits[10:]) < 0.02


def test_long_tailed_episodes_under_a_slow_learner_stay_far_below_the_bound():
    staleness, waits = simulate(lambda lease: 0.1 * random.Random(lease.group_id).lognormvariate(0, 1))
    assert statistics.fmean(staleness[10:]) < 1.5
    assert statistics.fmean(waits[10:]) < 0.1


@pytest.mark.parametrize("bound", [0, 1, 4])
def test_episodes_that_no_staleness_can_hide_use_the_bound_and_no_more(bound):
    staleness, _ = simulate(lambda lease: 6, bound)
    assert set(staleness[15:]) == {bound} >= {max(staleness)}


def test_the_pace_follows_episodes_that_get_longer_and_shorter_and_ignores_one_outlier():
    def seconds(lease):
        if lease.group_id == 8 * GROUPS:
            return 20
        return 2.35 if 15 <= lease.step < 25 else 0.1

    staleness, _ = simulate(seconds)
    assert (max(staleness[:14]), staleness[24], staleness[-1]) == (0.25, 2.5, 0.25)


def test_the_same_times_give_the_same_run():
    first, second = (simulate(lambda lease: random.Random(lease.group_id).expovariate(1)) for _ in range(2))
    assert first == second


def finish(buffer, lease, now):
    assert buffer.submit(lease.id, Result(lease.group_id, None, (0, 0), 1.0), now)


def after_one_step(**settings):
    """A buffer that has measured a step of 10 s and a lead time of 5 s."""
    buffer = start(groups_per_step=4, **settings)
    for lease in ask(buffer).leases:
        finish(buffer, lease, 5)
    buffer.deliver(5)
    buffer.finish_step(1, 10, 15)
    buffer.publish(WeightUpdate(PolicyVersion(1, 1), []), False)
    return buffer


def delivered(buffer, now):
    return [result.group_id for result in buffer.deliver(now)]


def test_groups_that_finish_close_together_share_a_pass_and_the_last_one_does_not_wait():
    buffer = after_one_step()
    leases = ask(buffer, version=1, now=15).leases
    assert [lease.step for lease in leases] == [2, 2, 2, 2, 3, 3]
    finish(buffer, leases[2], 16)
    finish(buffer, leases[0], 16.1)
    assert (delivered(buffer, 16.19), delivered(buffer, 16.21), delivered(buffer, 18)) == ([], [4, 6], [])
    finish(buffer, leases[1], 19)
    finish(buffer, leases[3], 19.1)
    assert delivered(buffer, 19.1) == [5, 7]


@pytest.mark.parametrize(
    ("settings", "first_part"),
    [({}, 1), ({"learner": {"workers": 7}}, 2), ({"updates_per_step": 2}, 4), ({"learner": {"stream": False}}, 4)],
)
def test_a_part_has_an_episode_for_each_rank_and_mini_batches_wait_for_the_entire_batch(settings, first_part):
    buffer = start(groups_per_step=4, **settings)
    sizes = []
    for lease in ask(buffer).leases:
        finish(buffer, lease, 0)
        sizes.append(len(buffer.deliver(0)))
    assert sizes[:first_part] == [0] * (first_part - 1) + [first_part]


def test_a_generator_that_an_evaluation_holds_back_keeps_the_learner_busy_within_the_bound():
    buffer = start(groups_per_step=4, max_staleness=1, evaluate=True)
    leases = ask(buffer).leases
    evaluation = [lease for lease in leases if lease.evaluation]
    for lease in leases[len(evaluation) :]:
        finish(buffer, lease, 5)
    buffer.deliver(5)
    buffer.finish_step(1, 10, 15)
    buffer.publish(WeightUpdate(PolicyVersion(1, 1), []), False)
    assert [lease.step for lease in ask(buffer, held=evaluation, now=15).leases] == [2] * 4
