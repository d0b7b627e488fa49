"""Follows the manual's guide, and its commands for two machines, word for word but with a tiny model."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rlray
from rlray.cluster.local import private_home
from tests.marks import needs_linux
from tests.system.nodes import HEAD, Cluster

DOCS = Path(__file__).parents[2] / "docs"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = """
import rlray, sys

offset = 0.25
rows = [{"prompt": f"question {number}"} for number in range(4)]
env = {"rows": rows, "reward": lambda completions, **_: [offset + len(text) for text in completions]}
settings = {"sampling": {"max_tokens": 4}, "train": {"steps": 2}, "generators": {"labels": {"role": "second"}}}
rlray.train(rlray.Config(model=sys.argv[1], output=sys.argv[2], env=env, **settings))
"""


def blocks_of(text):
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


def follow_the_guide(folder, model, variables):
    """Writes each block that begins with a file's name, and runs each block of commands."""
    for kind, text in blocks_of((DOCS / "guide.md").read_text()):
        if kind == "sh":
            subprocess.run(["bash", "-ec", text], cwd=folder, env=variables, check=True)
        else:
            (folder / re.match(r"# (\S+)\n", text)[1]).write_text(text.replace(MODEL, str(model)))


@pytest.mark.slow
def test_the_guide_works_from_start_to_end(tiny, tmp_path):
    follow_the_guide(tmp_path, tiny, os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})
    last_steps = {run.name: max(row["step"] for row in rlray.Run(run).metrics) for run in (tmp_path / "runs").iterdir()}
    assert last_steps == {"parcels": 20, "guess": 4, "agent": 2}


@needs_linux
@pytest.mark.slow
def test_two_plain_machines_train_a_job_and_a_script_with_python_objects(tiny, tmp_path):
    section = (DOCS / "clusters.md").read_text().partition("## Two plain machines")[2].partition("\n## ")[0]
    on_head, on_worker, job = (text for _, text in blocks_of(section))
    assert on_head.index("ray_bootstrap_config.yaml") < on_head.index("ray start")

    # The machines have no way out of their network. Each has a home and a temporary folder of its own.
    with private_home() as scratch, contextlib.closing(Cluster(scratch, hidden=None)) as cluster:
        cluster.make_head()
        worker = cluster.make_worker()
        homes = {host: tmp_path / host.address for host in cluster.hosts}
        (scratch / "ray").mkdir()
        for host, home in homes.items():
            home.mkdir()
            host.hide(scratch / "ray")

        def run(host, script, **variables):
            inherited = {name: value for name, value in cluster.env.items() if not name.startswith("RAY_")}
            variables |= {"HOME": str(homes[host]), "HEAD": HEAD, "RAY_TMPDIR": str(scratch)}
            with (homes[host] / "log").open("w") as log:
                command = [*host.enter, "env", "-C", homes[host], "bash", "-ec", script]
                ran = subprocess.run(command, env=inherited | variables, stdout=log, stderr=log, timeout=600)
            assert ran.returncode == 0, (homes[host] / "log").read_text()

        run(cluster.head, on_head)
        assert (homes[cluster.head] / "ray_bootstrap_config.yaml").is_file()
        shutil.copytree(homes[cluster.head] / ".ray", homes[worker] / ".ray")
        run(worker, on_worker.rstrip() + " --labels=role=second")

        small = f" model={tiny} train.steps=2 eval.tasks=2"
        run(cluster.head, job.rstrip().replace("/shared", str(tmp_path)) + small)
        assert (tmp_path / "first/model/config.json").is_file()

        (homes[cluster.head] / "train.py").write_text(SCRIPT)
        run(
            cluster.head, f"python train.py {tiny} {tmp_path}/second", RAY_ADDRESS=f"{HEAD}:6379", RAY_AUTH_MODE="token"
        )
        rewards = rlray.Run(tmp_path / "second").trajectories["reward"].to_pylist()
        assert len(rewards) == 64 and {reward % 1 for reward in rewards} == {0.25}

        for host in (worker, cluster.head):
            run(host, "ray stop")
            assert not host.processes("raylet")
