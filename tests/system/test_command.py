"""The `rlray` command in a process of its own, with the Ray that it starts."""

import asyncio
import contextlib
import functools
import ipaddress
import json
import os
import re
import shutil
import signal
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest
import torch

from rlray.cli import main
from tests import runs
from tests.marks import needs_linux, needs_vllm
from tests.runs import GAMES, metrics, wait_for
from tests.store.s3_server import set_faults

UNSHARE = ["unshare", "--map-root-user"] if os.geteuid() else ["unshare"]


@needs_linux
@needs_vllm
def test_a_complete_run_attempts_no_connection_beyond_loopback_and_writes_nothing_at_home(
    command, configure, games, tiny, tmp_path
):
    """With vLLM, a launched server, and a hub name that is cached. The namespace has nothing but loopback."""
    cached = tmp_path / "hub/models--example--tiny"
    shutil.copytree(tiny, cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    home = tmp_path / "home"
    home.mkdir()
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "VLLM_", "RAY_"))}
    trace = tmp_path / "trace.txt"
    prefix = [*UNSHARE, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", "strace", "-f", "--seccomp-bpf"]
    prefix += ["-qq", "-e", "trace=connect,bind,sendto,sendmsg,sendmmsg", "-e", "signal=none", "-s", "0", "-o", trace]
    config = configure(
        model="example/tiny", env={"server": str(GAMES)}, generators={"engine": "vllm"}, eval={"tasks": 2}
    )

    run = command(config, prefix=prefix, env=inherited | {"HOME": str(home), "HF_HUB_CACHE": str(tmp_path / "hub")})
    run.finish()

    runs.assert_accounted(config)
    assert re.search(
        r"^step 4/4  reward [\d.]+  length \d+  entropy \S+  staleness \S+  time left", run.output, re.MULTILINE
    )
    assert re.search(r"^Bottleneck: ", run.output, re.MULTILINE)
    assert any("vllm" in log.read_text().lower() for log in config.output.glob("logs/ray/generator-0-*"))
    assert len(run.output.splitlines()) == 11 and "\x1b" not in run.output, run.output
    calls = [line for line in trace.read_text().splitlines() if "sa_family=AF_INET" in line and " bind(" not in line]
    assert len(calls) > 50
    for line in calls:
        written = re.search(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', line)[1]
        address = ipaddress.ip_address(written.removeprefix("::ffff:"))
        assert address.is_loopback and "htons(53)" not in line, line
    assert list(home.iterdir()) == []


def assert_ray_is_private(run):
    """Asserts that the dashboard wants the token that the run names, and that the run listens only on loopback."""
    url, token_file = re.search(r"Ray dashboard: (\S+) \(its token is in (\S+)\)", run.output).groups()
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{url}/api/jobs/")
    headers = {"Authorization": f"Bearer {Path(token_file).read_text()}"}
    jobs = json.load(urllib.request.urlopen(urllib.request.Request(f"{url}/api/jobs/", headers=headers)))
    assert jobs[0]["status"] == "RUNNING"
    connections = []
    for process in run.survivors():
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends idle workers at any time.
            connections += process.net_connections()
    listening = [connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN]
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


def kill_the_driver(run):
    """Sends SIGKILL, waits until all of the run's processes are gone, and removes the files that its Ray left."""
    run.process.kill()
    run.process.wait()
    wait_for(lambda: not run.survivors(), 30)
    assert not Path(re.search(r"its token is in (\S+)\)", run.output)[1]).parent.exists()


@pytest.mark.parametrize(
    "signals",
    [
        pytest.param([signal.SIGTERM], id="sigterm"),
        pytest.param([signal.SIGKILL, signal.SIGTERM, signal.SIGINT], id="all", marks=pytest.mark.slow),
    ],
)
def test_after_signals_the_same_command_ends_with_the_weights_of_an_unbroken_run(
    command, configure, dataset, tmp_path, request, signals
):
    gate = tmp_path / "gate"
    gate.touch()
    env = dataset([{"prompt": f"question {i}", "gate": str(gate)} for i in range(5)])
    settings = {"env": env, "train": {"steps": 16, "max_staleness": 0}, "checkpoint": {"every": 3}}
    # Rounding depends on what shares a pass and on the thread count, and could change which token is sampled.
    settings["generators"] = {"cpus": 0.5, "max_episodes": 4, "batching": {"max_size": 1}}
    settings["learner"] = {"cpus": 0.5, "stream": False}
    config = configure(**settings)

    for number in signals:
        run = command(config)
        run.advance(4 if number == signal.SIGKILL else 1)  # After SIGKILL, there should be a checkpoint to go back to.
        assert_ray_is_private(run)
        if number == signal.SIGKILL:
            kill_the_driver(run)
            assert run.status()["state"] == "interrupted"
            continue
        os.killpg(run.process.pid, number)
        run.finish(status=1)
        assert "Run the same command to resume" in run.output
        assert "Traceback" not in run.output
        assert (run.status()["state"], run.folder.checkpoints.all()[-1].step) == ("stopped", len(metrics(config)))

    gate.unlink()
    command(config).finish()
    runs.assert_accounted(config, rows=5)
    unbroken = configure(output=tmp_path / "unbroken", **settings)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(runs.train(unbroken))
    assert runs.weight_distance(config.output / "model", unbroken.output / "model") == 0
    assert runs.weight_distance(config.output / "model", config.model) > 1e-3


@pytest.mark.slow
def test_a_run_in_a_bucket_is_killed_and_resumed_on_another_number_of_ranks(
    command, configure, dataset, bucket, tmp_path
):
    gate = tmp_path / "gate"
    gate.touch()
    env = dataset([{"prompt": f"question {i}", "gate": str(gate)} for i in range(5)])
    settings = {"output": bucket, "env": env, "train": {"steps": 12}, "checkpoint": {"every": 2, "snapshot_every": 1}}
    run = command(configure(**settings, learner={"workers": 2}))
    run.advance(5)
    kill_the_driver(run)
    gate.unlink()
    run = command(configure(**settings))
    run.finish()
    assert re.search(r"Resuming from step [468]\n", run.output)
    assert f"The model is in {bucket}/model" in run.output

    copy = configure(**settings | {"output": run.folder.root.fetch(run)})
    runs.assert_accounted(copy, rows=5)
    runs.assert_exact(copy)
    assert runs.weight_distance(copy.output / "model", copy.output / "snapshots/step-000012") == 0
    assert len(list(copy.output.glob("checkpoints/*"))) == 2
    assert list(copy.output.glob("logs/ray/*"))


@pytest.mark.slow
def test_a_run_in_a_bucket_rides_out_30_seconds_of_503s_without_a_restart(command, configure, s3, bucket):
    settings = {"output": bucket, "train": {"steps": 12}, "checkpoint": {"every": 1, "snapshot_every": 1}}
    run = command(configure(**settings))
    run.advance(2)
    set_faults(s3, outage_seconds=30)
    run.process.wait(600)  # A look at the bucket would count among the refused requests.
    assert set_faults(s3) > 0
    run.finish()
    assert run.status()["restarts"] == 0
    copy = configure(**settings | {"output": run.folder.root.fetch(run)})
    runs.assert_accounted(copy, rows=8)
    runs.assert_exact(copy)


@needs_linux
@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_intact(command, configure, tmp_path):
    """The disk is a small tmpfs in a mount namespace. It can hold one checkpoint and a half."""
    disk = tmp_path / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && "$@"; status=$?; cp -r "$0/run" "$0/../saved"; exit $status'
    config = configure(output=disk / "run", checkpoint={"every": 2, "keep": 1})
    run = command(config, prefix=[*UNSHARE, "--mount", "sh", "-c", script, disk])
    run.finish(status=1)
    assert "The disk is full" in run.output
    assert "Traceback" not in run.output
    assert os.listdir(tmp_path / "saved/checkpoints") == ["step-000002"]
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "exported")]) == 0


@pytest.mark.parametrize("verb", [pytest.param("train", marks=pytest.mark.slow), "check"])
def test_a_broken_package_is_named_in_one_line_and_without_a_restart(command, configure, tmp_path, verb):
    """The injected fault is a torchvision that was built for another torch, which Transformers imports if it can."""
    package = tmp_path / "site/torchvision"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    run = command(configure(), verb=verb, env=os.environ | {"PYTHONPATH": str(package.parent)})
    assert run.process.wait(300) == 2
    assert run.output.endswith(f"{package}/__init__.py gives RuntimeError: operator torchvision::nms does not exist\n")
    assert "Traceback" not in run.output
    assert "Warning" not in run.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train quickstart train.step=1", "Did you mean train.steps?"),
        ("train quickstart sampling.top_p=0.75", "cannot be used for training"),
        ("train quickstart model=./nowhere", "does not exist"),
        ("train quickstart env.server=null env.url=http://127.0.0.1:1", "No OpenEnv server answers"),
        ("train quickstart output=file/run", "cannot write"),
        ("train quickstart output=.", "is no rlray run but holds file"),
        ("eval quickstart env={path: rows.jsonl, reward: a:b}", "there is no file rows.jsonl"),
        ("eval quickstart env={path: file, reward: 'a.py:b'}", "a.py is neither"),
        ("status .", "is no rlray run"),
        ("scale . 2", "is no rlray run"),
        ("export . file", "already holds something"),
    ],
)
def test_wrong_input_gives_status_2_and_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert main(re.split(r"(?<![:,]) ", arguments)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
