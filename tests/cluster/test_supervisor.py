"""The supervisor's behaviour, one example at a time, on a fake cluster with a simulated clock."""

import logging
import re
from dataclasses import replace

import pytest

from rlray import RunError, UserError
from rlray.cluster.member import KEPT_WARNINGS
from rlray.cluster.messages import DismissGenerator, Exit, ReserveForLearner, RestartServer, StartEngine, StopActor
from tests.cluster.fake_cluster import (
    HEARTBEAT_TIMEOUT,
    PROGRESS_TIMEOUT,
    SERVER,
    START_TIMEOUT,
    STEPS,
    STOP_TIMEOUT,
    FakeCluster,
)

TWO_RANKS = {"workers": 2}


def running(**settings):
    cluster = FakeCluster(**settings).run()
    assert cluster.supervisor.status()["state"] == "running"
    return cluster


def crash(actor, cause):
    actor.returned = Exit("crash", RunError(cause))


def kill_and_recover(cluster, part):
    if part == "server":
        cluster.failed_servers[SERVER] = "it ended"
    else:
        cluster.with_role(part)[0].dead = True
    cluster.run()


# Starting


def test_a_start_attaches_every_rank_and_generator_to_the_buffer():
    cluster = running(learner=TWO_RANKS, generators={"count": 2})
    buffer, *others = cluster.actors.values()
    assert list(cluster.actors) == ["buffer", "learner", "learner-1", "generator-0", "generator-1"]
    assert all(actor.buffer is buffer for actor in others)
    assert cluster.actors["learner"].receivers == ["generator-0", "generator-1"]
    assert cluster.log == []


def test_the_status_lists_the_actors_that_have_answered():
    cluster = FakeCluster()
    starting = {"state": "starting", "step": None, "steps": STEPS, "restarts": 0, "actors": []}
    unanswered = [{"role": name, "name": name} for name in ("buffer", "learner")]
    assert cluster.supervisor.status() == starting | {"starting": unanswered}

    status = cluster.run().supervisor.status()
    assert (status["state"], status["step"]) == ("running", 0)
    common = {"pid": 1, "node": "a", "gpus": "", "leaving": False}
    assert status["actors"][1:] == [
        common | {"role": "learner", "name": "learner", "activity": "waiting for a batch"},
        common | {"role": "generator", "name": "generator-0", "activity": "running episodes", "version": 0},
    ]


def test_no_rank_gets_the_buffer_until_a_generator_has_checked_the_users_code():
    cluster = FakeCluster(learner=TWO_RANKS, stuck=["generator-0"]).run(START_TIMEOUT + 5)
    assert [rank.buffer for rank in cluster.with_role("learner")] == [cluster.actors["buffer"]] * 2
    # The ranks waited for longer than their own start timeout, and only the generator was blamed.
    assert cluster.log == ["Replacing generator-0: generator-0 is still starting after 100 s (recovery.start_timeout)"]

    cluster = FakeCluster(learner=TWO_RANKS, stuck=["generator-0"]).run(START_TIMEOUT - 5)
    assert [rank.buffer for rank in cluster.with_role("learner")] == [None, None]


def test_a_replacement_does_not_check_the_users_code_again():
    cluster = running()
    assert cluster.actors["generator-0"].spec.checks
    kill_and_recover(cluster, "generator")
    assert not cluster.actors["generator-1"].spec.checks


def test_a_line_that_starting_actors_share_is_logged_once_and_later_lines_every_time():
    cluster = FakeCluster(generators={"count": 2}, stuck=["generator-0", "generator-1"]).run()
    for generator in cluster.with_role("generator"):
        generator.events.append((logging.INFO, "early"))
    cluster.run().stuck.clear()
    cluster.run()
    for generator in cluster.with_role("generator"):
        generator.events += [(logging.INFO, "late"), (logging.WARNING, "a notice")]
    assert cluster.run().log == ["early", "late", "a notice", "late"]


def test_a_warning_is_shown_again_once_the_generator_that_gave_it_is_gone():
    cluster = running(generators={"count": 2})
    cluster.actors["generator-0"].events.append((logging.WARNING, "the server is full"))
    cluster.run()
    kill_and_recover(cluster, "generator")
    for name in ("generator-2", "generator-1"):
        cluster.actors[name].events.append((logging.WARNING, "the server is full"))
        cluster.run()
        assert cluster.log.count("the server is full") == 2


def test_only_the_latest_warnings_of_generators_are_remembered():
    cluster = running(generators={"count": 2})
    first, second = cluster.with_role("generator")
    warnings = [f"task {number} failed" for number in range(KEPT_WARNINGS + 1)]
    first.events += [(logging.WARNING, text) for text in warnings]
    cluster.run()
    second.events += [(logging.WARNING, warnings[-1]), (logging.WARNING, warnings[0])]
    assert cluster.run().log == [*warnings, warnings[0]]


def test_engines_on_a_shared_gpu_start_after_the_learner_and_one_at_a_time():
    cluster = FakeCluster(gpus=[1], learner={"gpus": 0.4}, generators={"count": 2, "gpus": 0.3}, stuck=["learner"])
    cluster.run(START_TIMEOUT - 10)
    assert cluster.decided(StartEngine) == []

    cluster.stuck = {"generator-0"}
    cluster.run(START_TIMEOUT - 10)
    assert cluster.decided(StartEngine) == [StartEngine("generator-0")]

    cluster.stuck.clear()
    cluster.run()
    assert cluster.decided(StartEngine) == [StartEngine("generator-0"), StartEngine("generator-1")]
    assert cluster.supervisor.restarts == 0  # Waiting for a turn does not count against the start timeout.


def test_engines_on_different_nodes_start_together():
    cluster = FakeCluster(gpus=[2, 1], generators={"count": 2, "gpus": 0.6}, stuck=["generator-0", "generator-1"])
    assert len(cluster.run().decided(StartEngine)) == 2


# Restarts


def test_a_dead_generator_is_replaced_alone_and_its_leases_are_freed():
    cluster = running(generators={"count": 2})
    learner = cluster.actors["learner"]
    kill_and_recover(cluster, "generator")
    assert cluster.actors["learner"] is learner
    assert sorted(learner.receivers) == cluster.names("generator") == ["generator-1", "generator-2"]
    assert cluster.decided(DismissGenerator) == [DismissGenerator("generator-0", "generator-0 died: 'killed'")]
    assert cluster.log == ["Replacing generator-0: generator-0 died: 'killed'"]


@pytest.mark.parametrize("victim", ["buffer", "learner", "learner-1"])
def test_the_buffer_and_all_ranks_restart_together_and_the_generators_stay(victim):
    cluster = running(learner=TWO_RANKS)
    generator = cluster.actors["generator-0"]
    cluster.actors[victim].dead = True
    cluster.run()
    assert [cluster.actors[name].spec.restart_id for name in ("buffer", "learner", "learner-1")] == [2, 2, 2]
    assert cluster.actors["generator-0"] is generator
    assert generator.buffer is cluster.actors["buffer"]
    assert cluster.actors["learner"].receivers == ["generator-0"]
    assert cluster.log == [f"Going back to the last checkpoint: {victim} died: 'killed'"]
    assert len(cluster.decided(ReserveForLearner)) == 1


def test_a_failed_server_is_restarted():
    cluster = running()
    kill_and_recover(cluster, "server")
    assert cluster.decided(RestartServer) == [RestartServer(SERVER)]
    assert cluster.log == ["Restarting the environment's server: it ended"]
    assert cluster.supervisor.status()["restarts"] == 1


def test_a_fault_that_repeats_ends_the_run_with_its_first_cause():
    cluster = running(recovery={"max_restarts": 2})
    for cause in ("Traceback\nfirst", "second", "third"):
        crash(cluster.with_role("generator")[0], cause)
        cluster.run()
    assert cluster.log == ["Replacing generator-0: first", "Replacing generator-1: second"]
    assert isinstance(cluster.error, RunError)
    assert str(cluster.error) == (
        "The generator in slot 0 failed with no restart left (recovery.max_restarts is 2). "
        "The first cause: Traceback\nfirst"
    )


def test_each_part_has_a_restart_budget_of_its_own():
    cluster = running(generators={"count": 2}, recovery={"max_restarts": 1})
    for part in ("learner", "server", "generator", "generator"):  # The oldest generator is in another slot each time.
        kill_and_recover(cluster, part)
    assert (cluster.error, cluster.supervisor.restarts) == (None, 4)


@pytest.mark.parametrize("part", ["learner", "generator", "server"])
def test_a_new_step_gives_the_restarts_back(part):
    cluster = running(recovery={"max_restarts": 1})
    for step in (1, 2, 3):
        kill_and_recover(cluster, part)
        cluster.train_step()
        cluster.checkpoint_step = step
        cluster.run()
    assert (cluster.error, cluster.supervisor.restarts) == (None, 3)


def test_a_step_that_is_repeated_after_a_rollback_gives_no_restart_back():
    cluster = running(recovery={"max_restarts": 1})
    for _ in range(2):
        cluster.train_step()
        cluster.run()
        kill_and_recover(cluster, "learner")
    assert [row["step"] for row in cluster.rows] == [1, 1]
    assert "The learner or the buffer failed with no restart left" in str(cluster.error)


def test_a_generator_that_never_serves_gets_no_restart_back_from_the_steps_of_others():
    cluster = running(generators={"count": 2}, recovery={"max_restarts": 1})
    cluster.stuck.add("generator-2")
    kill_and_recover(cluster, "generator")
    cluster.train_step()
    cluster.run().actors["generator-2"].dead = True
    assert "The generator in slot 0 failed with no restart left" in str(cluster.run().error)


@pytest.mark.parametrize("name", ["buffer", "learner", "learner-1", "generator-0"])
def test_an_actors_error_ends_the_run_without_a_restart_and_after_its_last_line(name):
    cluster = running(learner=TWO_RANKS)
    error = UserError("a bad row")
    cluster.actors[name].events.append((logging.WARNING, "last line"))
    cluster.actors[name].returned = Exit("error", error)
    cluster.run()
    assert (cluster.error, cluster.supervisor.restarts, cluster.log) == (error, 0, ["last line"])


def failing_while_the_buffer_writes():
    cluster = running()
    cluster.stuck.add("buffer")
    buffer = cluster.actors["buffer"]
    buffer.state = replace(buffer.state, writing=True)
    cluster.actors["learner"].returned = Exit("error", RunError("Most tasks fail"))
    assert not cluster.run(STOP_TIMEOUT - 5).ended
    return cluster


def test_an_error_ends_the_run_only_once_the_last_step_is_recorded():
    cluster = failing_while_the_buffer_writes()
    buffer = cluster.actors["buffer"]
    buffer.events.append({"kind": "train", "step": 1})
    buffer.state = replace(buffer.state, writing=False)
    cluster.run(3)
    assert str(cluster.error) == "Most tasks fail"
    assert cluster.rows == [{"kind": "train", "step": 1}]


def test_a_stuck_writer_holds_back_an_error_only_for_the_stop_timeout():
    cluster = failing_while_the_buffer_writes()
    assert str(cluster.run(10).error) == "Most tasks fail"


# Deadlines


def test_a_frozen_actor_is_replaced_after_the_heartbeat_timeout():
    cluster = running()
    cluster.actors["generator-0"].frozen = True
    assert cluster.run(HEARTBEAT_TIMEOUT).log == []
    assert cluster.run(1).log == [
        "Replacing generator-0: generator-0 has not answered for 10 s (recovery.heartbeat_timeout)"
    ]


def test_a_starting_actor_may_be_silent_three_times_as_long():
    cluster = FakeCluster(stuck=["learner"]).run()
    cluster.actors["learner"].frozen = True
    assert cluster.run(3 * HEARTBEAT_TIMEOUT).log == []
    assert "learner has not answered for 30 s" in cluster.run(1).log[0]


def test_an_actor_that_does_not_start_in_time_is_named_with_its_activity():
    cluster = FakeCluster(stuck=["buffer"], recovery={"max_restarts": 0})
    assert cluster.run(START_TIMEOUT).error is None
    assert str(cluster.run(1).error).endswith("buffer is still starting after 100 s (recovery.start_timeout)")


@pytest.mark.parametrize("kind", ["train", "eval"])
def test_the_core_restarts_when_no_step_or_evaluation_ends_within_the_progress_timeout(kind):
    cluster = running().run(PROGRESS_TIMEOUT - 20)
    cluster.actors["buffer"].events.append({"kind": kind, "step": 1})
    assert cluster.run(PROGRESS_TIMEOUT).log == []
    assert cluster.run().log == [
        "Going back to the last checkpoint: "
        "the learner is still waiting for a batch after 500 s (recovery.progress_timeout)"
    ]


def test_a_restore_may_take_any_time_while_one_rank_makes_progress():
    cluster = FakeCluster(learner=TWO_RANKS, stuck=["learner", "learner-1"]).run()
    cluster.actors["learner-1"].transferring = True
    assert cluster.run(10 * START_TIMEOUT).log == []
    cluster.actors["learner-1"].transferring = False
    assert "recovery.start_timeout" in cluster.run(START_TIMEOUT + 5).log[0]


def test_a_stopped_run_gets_time_for_its_checkpoint_while_that_makes_progress():
    cluster = running()
    cluster.stuck.add("learner")
    cluster.actors["learner"].transferring = True
    cluster.stop()
    assert not cluster.run(10 * STOP_TIMEOUT).ended
    cluster.actors["learner"].transferring = False
    assert cluster.run(STOP_TIMEOUT + 5).ended


def test_the_progress_timeout_does_not_run_while_no_generator_is_ready():
    cluster = running(recovery={"progress_timeout": 30})
    cluster.stuck.add("generator-1")
    kill_and_recover(cluster, "generator")
    assert cluster.run(60).actors["learner"].spec.restart_id == 1


# Ending


def test_a_run_is_done_after_its_last_row_and_the_end_of_other_ranks_is_no_fault():
    cluster = running(learner=TWO_RANKS)
    cluster.actors["learner-1"].returned = Exit("done")
    cluster.run().actors["learner-1"].dead = True
    assert not cluster.run().ended
    for _ in range(STEPS):
        cluster.train_step()
    cluster.run()
    assert (cluster.supervisor.outcome, cluster.supervisor.restarts, len(cluster.rows)) == ("done", 0, STEPS)


@pytest.mark.parametrize("ending", [Exit("done"), Exit("stopped"), Exit("error", RunError("The disk is full"))])
def test_a_run_ends_only_after_a_slow_buffer_has_answered_a_later_health_check(ending):
    cluster = running()
    buffer = cluster.actors["buffer"]
    buffer.frozen = True
    cluster.train_step()
    cluster.actors["learner"].returned = ending
    assert not cluster.run(5).ended

    buffer.frozen = False
    assert not cluster.run(1).ended and cluster.rows == []  # That answer was made before the step.
    assert cluster.run(1).ended
    assert cluster.rows == [{"kind": "train", "step": 1}]


@pytest.mark.parametrize("fault", ["dead", "frozen"])
def test_a_buffer_that_fails_after_the_learners_end_does_not_change_the_outcome(fault):
    cluster = running()
    cluster.actors["learner"].returned = Exit("done")
    cluster.run(2)
    setattr(cluster.actors["buffer"], fault, True)
    cluster.run(HEARTBEAT_TIMEOUT + 1)
    assert (cluster.supervisor.outcome, cluster.supervisor.restarts) == ("done", 0)


def test_an_evaluation_has_no_learner_and_ends_with_the_buffers_work():
    cluster = running(mode="eval")
    assert list(cluster.actors) == ["buffer", "generator-0"]
    assert cluster.decided(ReserveForLearner) == []
    cluster.actors["buffer"].events.append({"kind": "eval", "step": 0})
    cluster.actors["buffer"].returned = Exit("done")
    assert (cluster.run().supervisor.outcome, len(cluster.rows)) == ("done", 1)


def test_a_stop_asks_rank_0_once_and_waits_for_its_checkpoint():
    cluster = running(learner=TWO_RANKS)
    cluster.stop()
    cluster.stop()
    assert cluster.decided(StopActor) == [StopActor("learner")]
    assert (cluster.supervisor.status()["state"], cluster.supervisor.outcome) == ("stopping", None)
    assert cluster.run().supervisor.outcome == "stopped"
    assert cluster.log == ["Stopping after a checkpoint. A second Ctrl-C stops at once."]


def test_a_run_that_is_still_starting_stops_at_once():
    cluster = FakeCluster().run(1)
    cluster.stop()
    assert (cluster.supervisor.outcome, cluster.log) == ("stopped", [])


@pytest.mark.parametrize("fault", ["stuck", "dead"])
def test_a_stop_gives_up_on_a_learner_that_is_too_slow_or_dies(fault):
    cluster = running()
    cluster.stuck.add("learner")
    cluster.stop()
    assert not cluster.run(STOP_TIMEOUT - 1).ended
    cluster.actors["learner"].dead = fault == "dead"
    cluster.run(1 if fault == "dead" else 2)
    assert (cluster.supervisor.outcome, cluster.supervisor.restarts) == ("stopped", 0)
    assert cluster.log[-1] == "No checkpoint could be written in time. The run will resume from the one before."


# Scaling and capacity


def test_scaling_adds_generators_and_lets_the_newest_leave_without_a_restart():
    cluster = running()
    cluster.scale(3)
    assert cluster.run().actors["learner"].receivers == ["generator-0", "generator-1", "generator-2"]
    cluster.scale(1)
    assert [actor["leaving"] for actor in cluster.supervisor.status()["actors"][2:]] == [False, True, True]
    assert cluster.run().names("generator") == cluster.actors["learner"].receivers == ["generator-0"]
    assert cluster.supervisor.restarts == 0


def test_a_leaving_generator_is_killed_at_the_stop_timeout():
    cluster = running(generators={"count": 2})
    cluster.stuck.add("generator-1")
    cluster.scale(1)
    assert "generator-1" in cluster.run(STOP_TIMEOUT).actors
    assert "generator-1" not in cluster.run(1).actors
    assert cluster.decided(DismissGenerator) == [DismissGenerator("generator-1")]


def test_a_leaving_generator_that_has_not_started_is_killed_at_once():
    cluster = running(generators={"count": 2}, stuck=["generator-1"])
    cluster.scale(1)
    assert cluster.run(1).names("generator") == ["generator-0"]


def test_scaling_beyond_the_nodes_is_refused_and_changes_nothing():
    cluster = running(gpus=[2])
    with pytest.raises(UserError, match="3 GPUs in all"):
        cluster.scale(2)
    assert cluster.run().names("generator") == ["generator-0"]


def test_an_automatic_count_takes_new_nodes_until_the_user_sets_a_count():
    cluster = running(gpus=[3], generators={"count": "auto"})
    assert len(cluster.names("generator")) == 2
    cluster.add_node("b", 2)
    assert len(cluster.run().names("generator")) == 4
    cluster.scale(4)
    cluster.add_node("c", 2)
    assert len(cluster.run().names("generator")) == 4


def test_a_run_that_does_not_fit_is_refused_unless_it_may_wait():
    with pytest.raises(UserError, match=r"1 generator with 8 GPUs.*set cluster.wait"):
        FakeCluster(gpus=[4], generators={"gpus": 8})


def test_a_run_waits_for_an_autoscaler_for_longer_than_the_start_timeout():
    cluster = FakeCluster(learner={"gpus": 1, "workers": 2}, generators={"gpus": 1}, cluster={"wait": 1000})
    cluster.run(3 * START_TIMEOUT)
    assert len(cluster.actors) == 4  # All are requested, so that the autoscaler sees the demand.
    cluster.add_node("b", 3)
    assert (cluster.run().supervisor.status()["state"], cluster.supervisor.restarts) == ("running", 0)


def test_the_wait_for_an_autoscaler_ends_with_wanted_and_available():
    cluster = FakeCluster(gpus=[4], generators={"gpus": 8}, cluster={"wait": 30})
    assert cluster.run(30).error is None
    assert re.search(r"no capacity for 30 s \(cluster.wait\). Wanted: .* Available: ", str(cluster.run(2).error))


def test_a_run_that_loses_all_generator_nodes_ends_after_the_start_timeout():
    cluster = running(gpus=[1, 1])
    cluster.remove_node("b")
    assert "no capacity for 100 s (recovery.start_timeout)" in str(cluster.run(START_TIMEOUT + 4).error)


def test_further_generators_may_wait_for_ever():
    cluster = running(gpus=[2], generators={"count": 2}, cluster={"wait": 30}).run(3 * START_TIMEOUT)
    assert [generator.node for generator in cluster.with_role("generator")] == ["a", None]
    assert (cluster.error, cluster.supervisor.restarts) == (None, 0)


@pytest.mark.parametrize("delay", [0, 1])  # The death is seen with a survey, or before the next one.
def test_a_learner_whose_node_dies_moves_at_the_cost_of_one_restart(delay):
    cluster = running(gpus=[1, 1, 1]).run(delay)
    cluster.remove_node(cluster.actors["learner"].node)
    cluster.run(20)
    assert (cluster.supervisor.status()["state"], cluster.supervisor.restarts) == ("running", 1)
    assert cluster.actors["learner"].node == "c"


def test_a_learner_whose_planned_node_is_taken_moves_without_a_restart_and_before_any_generator_starts():
    cluster = FakeCluster(gpus=[1, 1, 1])
    cluster.taken_nodes.add("a")
    assert cluster.run().names("generator") == []
    assert cluster.run(20).decided(ReserveForLearner) == [ReserveForLearner(["a"]), ReserveForLearner([])]
    assert (cluster.supervisor.status()["state"], cluster.supervisor.restarts) == ("running", 0)


def test_generators_give_way_to_a_learner_that_has_lost_its_node():
    cluster = running(gpus=[1, 1, 1], generators={"count": 2})
    cluster.remove_node(cluster.actors["learner"].node)
    cluster.run(30)
    assert "The learner has no capacity, so the generators start again around it." in cluster.log
    assert (cluster.supervisor.status()["state"], cluster.supervisor.restarts) == ("running", 1)
    assert [generator.node for generator in cluster.with_role("generator")] == ["c", None]


# Teachers

TEACHER = {"loss": {"type": "distill"}, "teacher": {"model": "teacher"}}


@pytest.mark.parametrize("fault", ["dead", "frozen"])
def test_a_teacher_is_replaced_alone_and_every_generator_is_told(fault):
    cluster = running(**TEACHER, generators={"count": 2})
    learner = cluster.actors["learner"]
    setattr(cluster.actors["teacher-0"], fault, True)
    cluster.run(2 * HEARTBEAT_TIMEOUT)
    assert [generator.teachers for generator in cluster.with_role("generator")] == [["teacher-1"]] * 2
    assert cluster.actors["learner"] is learner and cluster.supervisor.restarts == 1


def test_a_teacher_that_keeps_dying_ends_the_run():
    cluster = running(**TEACHER)
    for _ in range(4):
        kill_and_recover(cluster, "teacher")
    assert "The teacher in slot 0 failed with no restart left" in str(cluster.error)


def test_generators_leave_a_gpu_to_the_teacher_also_when_its_node_is_lost():
    cluster = running(**TEACHER, gpus=[1, 1, 1, 1], generators={"count": "auto"})
    assert len(cluster.with_role("generator")) == 2
    cluster.remove_node(cluster.actors["teacher-0"].node)
    cluster.run(40)
    assert "The teacher has no capacity, so the generators start again around it." in cluster.log
    assert [generator.teachers for generator in cluster.with_role("generator") if generator.node] == [["teacher-1"]]


@pytest.mark.parametrize(("gpus", "shares"), [(1, [0.4875, 0.25, 0.2625]), (2, [0.65, 1, 0.35]), (3, [1, 1, 1])])
def test_a_run_with_a_teacher_fits_any_number_of_gpus(gpus, shares):
    cluster = FakeCluster(**TEACHER, gpus=[gpus]).run(20)
    assert [cluster.actors[name].spec.gpus for name in ("learner", "teacher-0", "generator-0")] == shares
    assert cluster.actors["generator-0"].state.ready


def test_on_demonstrations_the_learner_has_the_whole_gpu():
    cluster = running(gpus=[1], env={"type": "demonstrations", "path": "rows.jsonl"})
    assert {name: actor.spec.gpus for name, actor in cluster.actors.items()} == {
        "buffer": 0,
        "learner": 1,
        "reader-0": 0,
    }
