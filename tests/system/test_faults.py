"""Runs on real Ray whose parts are killed and frozen."""

import os
import signal
import time

import psutil
import pytest
import ray

from rlray import RunError, UserError
from rlray.cli import main
from rlray.cluster.actor import Actor
from rlray.cluster.messages import ActorSpec, State
from rlray.cluster.ray_supervisor import RemoteActor
from tests import runs
from tests.marks import needs_vllm
from tests.runs import GAMES, episodes, running, wait_for


@pytest.fixture
def gated(dataset, tmp_path):
    """An env section of seven rows, and a function that ends their slow rewards. So a run outlasts its faults."""
    gate = tmp_path / "gate"
    gate.touch()
    return dataset([{"prompt": f"question {i}", "gate": str(gate)} for i in range(7)]), gate.unlink


def test_a_run_on_two_ranks_survives_a_killed_generator_and_a_killed_learner(start, configure, gated):
    env, speed_up = gated
    # The gate holds the steps after 21 for long, so the run outlasts this thread's stalls too.
    config = configure(
        env=env, train={"steps": 24}, learner={"workers": 2}, checkpoint={"every": 2, "snapshot_every": 1}
    )
    run = start(config)
    run.advance(2)
    run.signal("generator", signal.SIGKILL)
    run.advance(4)
    (replacement,) = run.actors("generator")
    run.signal("learner", signal.SIGKILL)
    run.advance(2)
    assert [(actor["name"], actor["pid"]) for actor in run.actors("generator")] == [("generator-1", replacement["pid"])]
    speed_up()
    run.finish()
    assert run.status()["restarts"] == 2
    runs.assert_accounted(config, rows=7)
    runs.assert_exact(config)


@pytest.mark.slow
def test_a_run_survives_a_killed_and_a_frozen_generator_a_killed_learner_and_a_killed_buffer(start, configure, gated):
    env, speed_up = gated
    config = configure(
        env=env,
        train={"steps": 40},
        checkpoint={"every": 3, "snapshot_every": 1},
        recovery={"heartbeat_timeout": 15, "max_restarts": 1},  # Progress in between earns the restart back.
    )
    run = start(config)
    run.advance(1)
    for role, number in [
        ("learner", signal.SIGKILL),  # Before the first checkpoint.
        ("generator", signal.SIGKILL),
        ("generator", signal.SIGSTOP),
        ("buffer", signal.SIGKILL),
        ("learner", signal.SIGKILL),
    ]:
        (generator_before,) = run.actors("generator")
        family = run.signal(role, number)
        run.advance(4)
        wait_for(lambda family=family: not any(map(running, family)), 30)
        assert (run.actors("generator")[0]["pid"] == generator_before["pid"]) == (role != "generator")
    speed_up()
    run.finish()
    assert run.status()["restarts"] == 5
    runs.assert_accounted(config, rows=7)
    runs.assert_exact(config)


def test_a_kill_that_arrives_late_still_ends_an_actor_that_would_hang_as_it_exits(cluster, configure):
    class HangsAsItExits(Actor):
        async def _work(self):
            return True

        def _state(self):
            return State("done")

        def __ray_shutdown__(self):
            os.kill(os.getpid(), signal.SIGSTOP)

    actor = RemoteActor(HangsAsItExits, ActorSpec("late", configure(), "train", 1, "claim", 0, None), {}, {})
    process = psutil.Process(wait_for(lambda actor=actor: actor.poll().health).pid)
    (address,) = (found for found in ray.util.list_named_actors(all_namespaces=True) if found["name"].endswith("/late"))
    try:
        del actor  # The supervisor drops the handle while its kill is on the way.
        time.sleep(2)
        ray.kill(ray.get_actor(**address))
        wait_for(lambda: not running(process), 30)
    finally:
        if running(process):
            process.kill()


def engine_core(run):
    children = psutil.Process(run.actors("generator")[0]["pid"]).children()
    (core,) = (child for child in children if "EngineCor" in child.name())
    return core


@needs_vllm
@pytest.mark.slow
def test_a_killed_vllm_generator_leaves_no_child_and_a_frozen_engine_is_replaced(start, configure, gated):
    env, speed_up = gated
    config = configure(
        env=env,
        train={"steps": 20},
        generators={"engine": "vllm"},
        checkpoint={"snapshot_every": 1},
        recovery={"engine_timeout": 15},
    )
    run = start(config)
    run.advance(2)
    first = engine_core(run)
    family = run.signal("generator", signal.SIGKILL)
    assert first in family
    wait_for(lambda: not any(map(running, family)), 30)
    run.advance(4)
    core = engine_core(run)
    core.suspend()
    run.advance(4)
    speed_up()
    run.finish()
    assert not running(core)
    assert run.status()["restarts"] == 2
    runs.assert_accounted(config, rows=7)
    runs.assert_exact(config)


@pytest.mark.slow
def test_a_killed_environment_server_is_started_again(start, configure):
    config = configure(env={"server": str(GAMES), "reset": {"delay": 0.3}}, train={"steps": 15})
    others = set(psutil.Process().children())
    run = start(config)
    run.advance(2)
    children = filter(running, set(psutil.Process().children()) - others)
    (server,) = (child for child in children if "uvicorn" in child.cmdline())
    server.kill()
    run.finish()
    runs.assert_accounted(config)
    assert sum(row["connections_lost"] for row in runs.metrics(config)) > 0
    assert all(row["reward"] == pytest.approx(sum(t["rewards"][0] for t in row["turns"])) for row in episodes(config))
    assert not [child for child in set(psutil.Process().children()) - others if running(child)]


@pytest.mark.slow
def test_going_from_one_generator_to_three_and_back_loses_nothing(start, configure, gated, capsys):
    env, speed_up = gated
    config = configure(env=env, train={"steps": 70})
    run = start(config)
    run.advance(1)
    assert main(["scale", str(config.output), "3"]) == 0
    run.until(lambda: len({row["generator"] for row in episodes(config)}) == 3)
    assert main(["status", str(config.output)]) == 0
    assert "generator-2" in capsys.readouterr().out
    assert all(actor["node"] == "127.0.0.1" and actor["version"] > 0 for actor in run.actors("generator"))
    assert main(["scale", str(config.output), "1"]) == 0
    run.until(lambda: [actor["name"] for actor in run.actors("generator")] == ["generator-0"])
    speed_up()
    run.finish()
    runs.assert_accounted(config, rows=7)
    assert run.status()["restarts"] == 0


@pytest.mark.slow
def test_tasks_that_a_leaving_generator_cannot_finish_in_time_go_to_another(start, configure, games):
    config = configure(
        env={"url": games, "reset": {"delay": 8, "turns": 1}},
        train={"steps": 2, "max_staleness": 0},
        generators={"count": 2},
        recovery={"stop_timeout": 0.5},
    )
    run = start(config)
    run.advance(1)

    def both_are_busy_with_step_2():
        states = [(actor["version"], actor["activity"]) for actor in run.actors("generator")]
        return states == [(1, "running 4 episodes")] * 2

    run.until(both_are_busy_with_step_2)
    assert main(["scale", str(config.output), "1"]) == 0
    run.finish()
    runs.assert_accounted(config)
    assert {row["generator"] for row in episodes(config) if row["step"] == 2} == {"generator-0"}


@pytest.mark.slow
def test_when_every_generator_raises_the_run_ends_with_the_first_traceback(start, configure):
    run = start(configure(recovery={"max_restarts": 1, "engine_timeout": 1e-9}))
    with pytest.raises(RunError, match=r"(?s)no restart left.*first cause: Traceback.*recovery.engine_timeout"):
        run.finish()
    assert run.status().items() >= {"state": "failed", "restarts": 1}.items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recovery", "message"),
    [
        ({"start_timeout": 0.5}, r"is still .* after 0.5 s \(recovery.start_timeout\)"),
        (
            {"progress_timeout": 5},
            r"waiting for the batch of step 1 \(task \d+ on generator-0.* \(recovery.progress_timeout\)",
        ),
    ],
)
def test_a_wait_that_passes_its_deadline_says_what_was_awaited(start, configure, games, recovery, message):
    config = configure(env={"url": games, "reset": {"delay": 20}}, recovery=recovery | {"max_restarts": 0})
    with pytest.raises(RunError, match=message):
        start(config).finish()


@pytest.mark.slow
def test_a_broadcast_run_survives_a_frozen_generator_and_a_killed_rank(start, configure, gated):
    env, speed_up = gated
    config = configure(
        env=env,
        train={"steps": 40},
        learner={"workers": 2},
        generators={"count": 2},
        weights={"transport": "collective", "broadcast_timeout": 4},
        checkpoint={"every": 3, "snapshot_every": 1},
        recovery={"heartbeat_timeout": 15},
    )
    run = start(config)
    run.until(lambda: [actor["version"] is not None for actor in run.actors("generator")] == [True, True])
    run.advance(2)
    run.signal("generator", signal.SIGSTOP)
    run.until(lambda: any(actor["name"] == "generator-2" and actor["version"] for actor in run.actors("generator")))
    run.advance(1)
    psutil.Process(run.actors("learner")[1]["pid"]).kill()
    run.advance(3)
    speed_up()
    run.finish()
    runs.assert_accounted(config, rows=7)
    runs.assert_exact(config)
    assert run.status()["restarts"] == 2
    assert runs.metrics(config)[-1]["weight_transport"] == "broadcast"


def test_a_run_waits_for_an_autoscaler_only_as_long_as_it_was_told(start, configure):
    with pytest.raises(UserError, match=r"1 generator with 8 GPUs.*set cluster.wait"):
        start(configure(generators={"gpus": 8})).finish()
    with pytest.raises(RunError, match=r"no capacity for 3 s \(cluster.wait\). Wanted"):
        start(configure(generators={"gpus": 8}, cluster={"wait": 3})).finish()
