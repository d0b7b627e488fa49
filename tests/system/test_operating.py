"""Real runs that meet a deadly task or a frozen Ray, and that are stopped, read and killed from outside."""

import os
import signal

import psutil
import pytest
import ray

from rlray import RunError
from rlray.cli import main
from rlray.cluster import ray_internals
from rlray.cluster.local import private_ray
from rlray.envs.tasks import RunTasks
from tests import runs
from tests.generator.test_bad_tasks import BAD_CODE, bad_env

SECRET = "a-key-that-nobody-may-record"


def test_a_run_is_stopped_and_read_through_its_folder_which_holds_no_secret(command, configure, dataset, capsys):
    rows = [{"prompt": f"question {i}", "fails": i == 1} for i in range(4)]
    reward = [{"function": f"{BAD_CODE}:judge_of_rows", "options": {"key": "${JUDGE_KEY}"}}]
    config = configure(env=dataset(rows, attempts=1) | {"reward": reward}, train={"steps": 10**6})
    run = command(config, env=os.environ | {"JUDGE_KEY": SECRET})
    run.advance(3)
    run.until(lambda: any("State: step" in log.read_text() for log in config.output.glob("logs/ray/learner-*.err")))
    assert main(["stop", str(config.output)]) == 0
    run.finish(status=1)
    step = run.status()["step"]
    assert f"The run is stopped. Its newest checkpoint is of step {step}." in capsys.readouterr().out

    assert main(["logs", str(config.output), "--lines", "10000"]) == 0
    log = capsys.readouterr().out
    assert "step 3/1000000" in log
    assert "score?key=${JUDGE_KEY} refused" in log
    assert f"rlray: Stopped at step {step}." in log
    assert main(["logs", str(config.output), "generator"]) == 0
    assert "Judging with ${JUDGE_KEY}" in capsys.readouterr().out
    recorded = [path.read_bytes().decode(errors="replace") for path in config.output.rglob("*") if path.is_file()]
    assert SECRET not in "".join([run.output, repr(runs.episodes(config)), *recorded])


@pytest.mark.slow
def test_a_task_that_keeps_killing_its_generator_is_named_and_set_aside(command, configure):
    bad = RunTasks(configure(env=bad_env("a crash"))).training.task_at(3).id
    config = configure(env=bad_env("a crash", task_id=bad))
    run = command(config)
    run.finish()
    assert f"Task {bad} keeps killing its generator" in run.output
    assert [row["task_id"] for row in runs.episodes(config, "set_aside")] == [bad]
    assert (len(runs.episodes(config, "trained")), run.status()["restarts"]) == (4 * 2 * 4, 3)


@pytest.mark.slow
def test_a_frozen_head_ends_the_run_with_its_status_its_report_and_its_logs(command, configure):
    config = configure(train={"steps": 10**6})
    run = command(config)
    run.advance(2)
    (head,) = (child for child in psutil.Process(run.process.pid).children() if child.name() == "gcs_server")
    head.send_signal(signal.SIGSTOP)
    run.finish(status=1)
    assert run.status()["state"] == "failed"
    assert "Ray's head (its GCS) has not answered for 30 s" in run.status()["error"]
    assert (config.output / "report.html").exists()
    assert list(config.output.glob("logs/ray/learner-*.err"))


@pytest.mark.slow
def test_a_start_of_ray_that_times_out_is_tried_again_and_leaves_no_process(tmp_path, monkeypatch, caplog):
    """The timeout is injected, after a real start."""
    start = ray_internals.init_on_loopback
    first_daemons = []

    def time_out_once(*arguments, **options):
        context = start(*arguments, **options)
        if not first_daemons:
            first_daemons.extend(child for child in psutil.Process().children() if child.name() == "raylet")
            raise Exception("The current node timed out during startup. This could happen because...")
        return context

    monkeypatch.setattr(ray_internals, "init_on_loopback", time_out_once)
    with private_ray(tmp_path, include_dashboard=False):
        assert ray.get(ray.remote(lambda: 7).remote()) == 7
        assert first_daemons
        assert not any(map(runs.running, first_daemons))
    assert "Ray did not start in time" in caplog.text


def test_a_ray_that_never_starts_gives_a_short_error(tmp_path, monkeypatch):
    def time_out(*arguments, **options):
        raise RuntimeError("Timed out waiting for file gcs_server_port.\nA long explanation.")

    monkeypatch.setattr(ray_internals, "init_on_loopback", time_out)
    with pytest.raises(RunError, match=r"^Ray did not start: Timed out waiting .*port\.$"), private_ray(tmp_path):
        pass
