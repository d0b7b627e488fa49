"""The SLURM script with real Ray. `srun` and `scontrol` are stand-ins, and two addresses of a namespace are nodes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.marks import needs_linux
from tests.runs import running, wait_for

pytestmark = needs_linux
HERE = Path(__file__).parent
SCRIPT = HERE.parents[1] / "deploy/slurm.sh"
HEAD = "10.0.0.1"
WORKER = "10.0.0.2"
UNSHARE = ["unshare", "--map-root-user"] if os.geteuid() else ["unshare"]
NETWORK = f'ip link set lo up && ip address add {HEAD} dev lo && ip address add {WORKER} dev lo && exec "$@"'


class Job:
    """One run of the SLURM script, in a network namespace and with a home folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        self.home.mkdir()
        (self.home / ".settings").write_text("mine")

    def start(self, *command):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        slurm = {"SLURM_JOB_ID": "42", "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": HEAD, "NODES": f"{HEAD} {WORKER}"}
        path = os.pathsep.join(map(str, [self.folder, HERE, Path(sys.executable).parent, os.environ["PATH"]]))
        with (self.folder / "output.txt").open("w") as output:
            self.process = subprocess.Popen(
                [*UNSHARE, "--net", "sh", "-c", NETWORK, "sh", SCRIPT, *command],
                cwd=self.folder,
                env=inherited | slurm | {"PATH": path, "HOME": str(self.home), "JOB_UNDER_TEST": str(self.folder)},
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()

    def wait_for_file(self, name):
        """Returns the text of a file, once the job has written it."""
        wait_for(lambda: (self.folder / name).exists() or self.process.poll() is not None, 300)
        assert (self.folder / name).exists(), self.output
        return (self.folder / name).read_text()

    def processes(self):
        """Ray's daemons leave their parents, so they are known by a variable that they inherit."""
        found = []
        for process in psutil.process_iter(["environ", "cmdline"]):
            variables = process.info["environ"] or {}
            if variables.get("JOB_UNDER_TEST") == str(self.folder):
                found.append(process)
        return found

    def replace_ray(self, script):
        """Puts a shell script in the place of `ray`, to test the SLURM script's own logic or to inject a fault."""
        (self.folder / "ray").write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / "ray").chmod(0o755)


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    for process in job.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def test_shellcheck_finds_nothing_in_the_slurm_script():
    result = subprocess.run(["shellcheck", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_a_job_gets_a_guarded_cluster_that_outlasts_its_checkpoint_and_leaves_nothing(job):
    job.start("python", HERE / "survey.py")
    survey = json.loads(job.wait_for_file("survey.json"))
    arguments = []
    family = set()
    for process in job.processes():
        arguments += process.info["cmdline"] or []
        if running(process):
            family.update(process.children(recursive=True))
    job.process.send_signal(signal.SIGUSR1)

    assert job.process.wait(120) == 7, job.output
    assert (job.folder / "nodes_at_stop.txt").read_text() == "2"
    assert (job.folder / "scontrol.txt").read_text() == "requeue 42\n"
    assert survey["homes"] == {
        HEAD: {".settings": "mine", "ray_bootstrap_config.yaml": "{}\n"},
        WORKER: {".settings": "mine"},
    }

    assert survey["dashboard"] == [401, 200]
    assert survey["gcs"] == [1, 0]
    assert "6379" in survey["open_ports"]
    assert "8265" not in survey["open_ports"]
    assert set(survey["open_ports"].values()) <= {None, 401}, survey["open_ports"]
    assert survey["folder_mode"] == 0o700
    assert survey["token"] not in " ".join([*arguments, job.output])

    wait_for(lambda: not job.processes() and not any(map(running, family)), 30)
    (kept,) = job.folder.glob("ray-42-*")
    assert (kept / HEAD / "gcs_server.out").exists()
    assert (kept / WORKER / "raylet.out").exists()
    assert not any(survey["token"].encode() in path.read_bytes() for path in kept.rglob("*") if path.is_file())
    scratch = {Path(word.partition("=")[2]).parent for word in arguments if word.startswith("--temp_dir=")}
    assert len(scratch) == 2
    assert not any(path.exists() for path in scratch)
    assert [path.name for path in job.home.iterdir()] == [".settings"]


@pytest.mark.parametrize("status", [0, 2])
def test_the_job_exits_with_the_status_of_its_command(job, status):
    job.replace_ray("exit 0")
    job.start("sh", "-c", f"exit {status}")
    assert job.process.wait(60) == status
    assert not (job.folder / "scontrol.txt").exists()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 1), (signal.SIGUSR1, 0)])
def test_a_cancelled_or_finished_run_is_not_requeued(job, number, status):
    job.replace_ray("exit 0")
    job.start("sh", "-c", f"trap 'sleep 0.2; exit {status}' TERM; touch ready; while :; do sleep 0.1; done")
    job.wait_for_file("ready")
    job.process.send_signal(number)
    assert job.process.wait(60) == status
    assert not (job.folder / "scontrol.txt").exists()


@pytest.mark.parametrize("broken", [HEAD, WORKER])
def test_a_node_that_cannot_start_ray_fails_the_job_before_the_command(job, broken):
    job.replace_ray(f'sleep 600 & test "$SLURMD_NODENAME" != {broken}')
    job.start("touch", "ran")
    assert job.process.wait(60) == 1
    assert "Ray failed on a node" in job.output
    assert not (job.folder / "ran").exists()
    assert not list(job.folder.glob("ray-42-*/token"))
    wait_for(lambda: not job.processes(), 30)
