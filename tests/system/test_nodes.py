"""Jobs on a real cluster: a head without CPUs, and two workers with 8 logical GPUs each. Each test starts its own."""

import contextlib
import json
import re
import shutil
import time
from collections import Counter

import pytest
import yaml

from rlray import Config, load_config
from tests import runs
from tests.adapters import make_adapter
from tests.marks import needs_linux, needs_logical_gpus, needs_vllm
from tests.runs import episodes, metrics, wait_for
from tests.system.drivers import Watched
from tests.system.nodes import DASHBOARD, HEAD, head_node
from tests.tiny import load_plain, worst_gap

pytestmark = [needs_linux, needs_logical_gpus]
FIRST = "10.77.0.2"
SECOND = "10.77.0.3"
SECRET = "a-key-that-nobody-may-record"
REWARD = """
import os, time
from shares import ascii_share

def score(completions, gate, trainer_state, **columns):
    assert os.environ["JUDGE_KEY"].endswith("record") and os.environ["FLAVOUR"] == "plain"
    time.sleep((6 if trainer_state.global_step > 45 else 0.5) * os.path.exists(gate[0]))
    return [ascii_share(text) for text in completions]
"""


@pytest.fixture
def laptop(tmp_path_factory):
    """The user's files, which no node sees."""
    return tmp_path_factory.mktemp("laptop")


@pytest.fixture
def disk(tmp_path_factory):
    """A folder that only the head and the first worker share."""
    return tmp_path_factory.mktemp("disk")


@contextlib.contextmanager
def three_nodes(laptop, disk):
    with head_node(hidden=laptop) as cluster:
        cluster.add("--num-gpus=8", "--labels=disk=yes,ray.io/accelerator-type=A100")
        cluster.add("--num-gpus=8", "--labels=disk=no,ray.io/accelerator-type=H100", hide=disk)
        yield cluster


@pytest.fixture
def nodes(laptop, disk):
    with three_nodes(laptop, disk) as cluster:
        yield cluster


@pytest.fixture
def project(laptop, untied, tmp_path):
    """A folder with a config, ignored data and a model. The reward and its helper lie in another."""
    home = laptop / "project"
    home.mkdir()
    (home.parent / "code").mkdir()
    (home.parent / "code/reward.py").write_text(REWARD)
    (home.parent / "code/shares.py").write_text("def ascii_share(text): return sum(map(str.isascii, text)) / 6")
    rows = [{"prompt": f"question {i}", "gate": str(tmp_path / "gate")} for i in range(7)]
    (home / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (home / ".gitignore").write_text("*.jsonl\n")
    (home / "ray.yaml").write_text("env_vars: {FLAVOUR: plain}")
    shutil.copytree(untied, home / "tiny")
    settings = {
        "model": "tiny",
        "output": "runs/demo",
        "env": {"path": "rows.jsonl", "reward": "../code/reward.py:score", "reward_workers": 1},
        "sampling": {"temperature": 0.7, "max_tokens": 6},
        "train": {"steps": 3, "groups_per_step": 2, "group_size": 4, "lr": 1e-3},
        "checkpoint": {"every": 3, "snapshot_every": 1},
        "learner": {"labels": {"disk": "yes"}},
        "generators": {"labels": {"disk": "no"}},
        "weights": {"bucket_mb": 0.1},
    }
    (home / "run.yaml").write_text(yaml.safe_dump(settings))
    return home


def submit(nodes, project, *arguments, wait=True, **options):
    command = ["-m", "rlray", "submit", "run.yaml", "--address", DASHBOARD, "--secret", "JUDGE_KEY"]
    command += ["--runtime-env", "ray.yaml", *arguments]
    execute = nodes.run if wait else nodes.start
    return execute(*command, cwd=project, JUDGE_KEY=SECRET, **options)


class Job(Watched):
    """A submitted run. `process` is the `rlray submit` that follows it, if there is one."""

    def __init__(self, project, output, steps, process=None):
        settings = yaml.safe_load((project / "run.yaml").read_text()) | {"model": project / "tiny", "output": output}
        settings["train"]["steps"] = steps
        super().__init__(Config(**settings))
        self.process = process

    def ended(self):
        if self.process:
            return self.process.poll() is not None
        return self.status()["state"] in ("done", "failed")

    def note_processes(self):
        """Does nothing: a job's processes are found through their hosts, and end with them."""


LAYOUTS = {
    "split": {"learner": {"workers": 4}, "generators": {"count": "auto", "gpus": 4}},
    "uneven": {"learner": {"workers": 3}, "generators": {"count": "auto", "gpus": 3}},
    "learner on two nodes": {"learner": {"workers": 10}, "generators": {"count": 3, "gpus": 2}},
    "by type": {"learner": {"accelerator": "H100"}, "generators": {"count": 2, "labels": {"disk": "yes"}}},
    "shared": {
        "learner": {"gpus": 0.6, "accelerator": "A100"},
        "generators": {"gpus": 0.4, "accelerator": "A100"},
    },
    "too many": {"generators": {"count": 2, "gpus": 8}},
    "too wide": {"learner": {"cpus": 2}},
}


@pytest.fixture(scope="module")
def placed(tmp_path_factory):
    """For each of the layouts, its actors' entries in the status, or the message that refused it."""
    laptop = tmp_path_factory.mktemp("laptop")
    with three_nodes(laptop, tmp_path_factory.mktemp("disk")) as nodes:
        output = nodes.run("-m", "tests.system.layouts", json.dumps(LAYOUTS), cwd=laptop, attached=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "ranks", "generators"),
    [
        ("split", [4], [1, 2]),
        ("uneven", [3], [1, 2]),
        ("learner on two nodes", [2, 8], [3]),
        ("by type", [1], [2]),
    ],
)
def test_each_actor_gets_gpus_of_its_own_on_one_node(placed, layout, ranks, generators):
    actors = {"buffer": [], "learner": [], "generator": []}
    for actor in placed[layout]:
        actors[actor["role"]].append(actor)
    assert [(actor["node"], actor["gpus"]) for actor in actors["buffer"]] == [(HEAD, "")]
    for role, counts, each in (
        ("learner", ranks, 1),
        ("generator", generators, LAYOUTS[layout]["generators"].get("gpus", 1)),
    ):
        assert sorted(Counter(actor["node"] for actor in actors[role]).values()) == counts
        assert all(len(actor["gpus"].split(",")) == each for actor in actors[role])
    devices = []
    for actor in actors["learner"] + actors["generator"]:
        devices.extend((actor["node"], int(gpu)) for gpu in actor["gpus"].split(","))
    assert len(set(devices)) == len(devices)
    assert all(node in (FIRST, SECOND) and gpu in range(8) for node, gpu in devices)


@pytest.mark.slow
def test_nodes_are_chosen_by_type_and_label_and_fractions_share_a_gpu(placed):
    assert [actor["node"] for actor in placed["by type"]] == [HEAD, SECOND, FIRST, FIRST]
    _, learner, generator = placed["shared"]
    assert (learner["node"], learner["gpus"]) == (generator["node"], generator["gpus"])
    assert learner["node"] == FIRST


@pytest.mark.slow
def test_a_layout_that_cannot_fit_is_refused(placed):
    assert re.search("17 GPUs in all. Available: .*2 nodes with 8 GPUs and 1 CPU", placed["too many"])
    assert "1 learner rank with 1 GPU and 2 CPUs" in placed["too wide"]


def test_a_job_trains_on_one_shared_gpu_without_a_broadcast(nodes, project, disk):
    shares = ["learner.gpus=0.6", "generators={gpus: 0.4, labels: {disk: 'yes'}}", "weights.transport=collective"]
    assert "weights go through the object store" in submit(nodes, project, f"output={disk}/shared", *shares)
    runs.assert_exact(Job(project, disk / "shared", 3).config)


@pytest.mark.slow
def test_a_job_starts_from_an_adapter_whose_base_no_node_sees(nodes, project, disk):
    start = make_adapter(project / "adapter", load_plain(project / "tiny"))
    settings = ["model=adapter", "lora.rank=4", "learner.workers=2", "train.steps=1"]
    submit(nodes, project, f"output={disk}/adapted", *settings)
    recorded = episodes(Job(project, disk / "adapted", 1).config)
    assert len(recorded) == 8
    for (segment,) in (row["segments"] for row in recorded):
        assert worst_gap({0: start}, segment["token_ids"], segment["logprobs"], segment["versions"], 0.7) < 1e-3


@pytest.mark.slow
def test_generators_on_several_nodes_each_launch_and_keep_up_the_environments_server(nodes, project, disk):
    settings = yaml.safe_load((project / "run.yaml").read_text())
    settings["env"] = {"server": "sums"}
    settings["generators"] = {"count": 2, "gpus": 5}
    (project / "run.yaml").write_text(yaml.safe_dump(settings))
    job = Job(project, disk / "run", 30, submit(nodes, project, f"output={disk}/run", "train.steps=30", wait=False))
    job.advance(1)
    job.until(lambda: all(host.processes("uvicorn") for host in nodes.hosts[1:]))
    for server in nodes.hosts[1].processes("uvicorn"):
        server.kill()
    output = job.process.communicate(timeout=600)[0]
    assert job.process.returncode == 0, output
    assert "Restarting the environment's server of generator" in output
    assert len({row["generator"] for row in episodes(job.config)}) == 2
    runs.assert_accounted(job.config)


@pytest.mark.slow
def test_a_wrong_token_or_address_is_named(laptop, project):
    with head_node(hidden=laptop) as nodes:
        assert "refuses the token" in submit(nodes, project, status=2, RAY_AUTH_TOKEN="wrong")
        assert "No Ray dashboard answers" in submit(nodes, project, "--address", f"{HEAD}:1", status=2)


@pytest.mark.slow
def test_a_relative_output_lasts_and_is_refused_where_the_learner_cannot_see_it(nodes, project, disk):
    """Through plain `ray job submit`. The driver's node was started in a folder that the second worker lacks."""
    (project / "reward.py").write_text("def lengths(completions, **columns): return list(map(len, completions))")
    (project / ".gitignore").unlink()
    command = ["-m", "ray.scripts.scripts", "job", "submit", "--address", DASHBOARD, "--working-dir", ".", "--"]
    command += ["rlray", "train", "run.yaml", "env.reward=reward.py:lengths", "learner.labels.disk='no'"]
    nodes.hosts[2].hide(nodes.home / "node-1")
    output = nodes.run(*command, cwd=project, status=1, RAY_AUTH_MODE="token")
    assert f"Run folder: {nodes.home}/node-1/runs/demo" in output
    assert f"the learner's node {SECOND} does not see the driver's" in output
    assert "exit code 2" in output


@pytest.mark.slow
def test_the_users_code_is_imported_on_a_worker_before_any_weights_load(nodes, project, disk):
    (project.parent / "code/shares.py").write_text("import only_on_the_laptop")
    (project / "tiny/model.safetensors").write_text("Loading this would be another error.")
    output = submit(nodes, project, f"output={disk}/broken", status=2)
    assert "No module named 'only_on_the_laptop'" in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_a_smoke_check_from_an_attached_driver_reports_and_leaves_nothing(nodes, project, disk):
    """Two ranks and a broadcast, over the network."""
    command = ["-m", "rlray", "check", "run.yaml", "--smoke", f"output={disk}/smoke", "sampling.max_tokens=200"]
    command += ["learner.workers=2", "weights.transport=collective", "cluster.secrets=[JUDGE_KEY, FLAVOUR]"]
    output = nodes.run(*command, cwd=project, attached=True, JUDGE_KEY=SECRET, FLAVOUR="plain")
    assert "of 1600 sampled tokens" in output
    assert float(re.search(r"Log-prob gap: (\S+)", output)[1]) < 1e-4
    assert re.search(r"Weight update: [\d.]+ s on the learner, and up to [\d.]+ s on a generator \(broadcast", output)
    assert re.findall(r"(\S+) +host [\d.]+ GiB", output) == ["buffer", "learner", "learner-1", "generator-0"]
    assert [path for path in (disk / "smoke").rglob("*") if path.is_file()] == []


@needs_vllm
@pytest.mark.slow
def test_a_stopped_job_writes_a_checkpoint_and_leaves_no_vllm_process(nodes, project, disk, tmp_path):
    (tmp_path / "gate").touch()
    settings = ["train.steps=999", "generators.engine=vllm", "weights.transport=object_store"]
    output = submit(nodes, project, f"output={disk}/stopped", *settings, "--no-wait")
    assert f"Run folder: {disk}/stopped" in output
    job = Job(project, disk / "stopped", 999)
    job.advance(4)
    assert nodes.hosts[2].processes("EngineCore")
    stop = re.search(r"ray (job stop .*)", output)[1].split()
    nodes.run("-m", "ray.scripts.scripts", *stop, cwd=project, RAY_AUTH_MODE="token")
    wait_for(lambda: not nodes.hosts[2].processes("EngineCore"), 30)
    assert (job.status()["state"], job.folder.checkpoints.steps()[-1]) == ("stopped", len(metrics(job.config)))
    job.config = Job(project, disk / "stopped", len(metrics(job.config))).config
    runs.assert_exact(job.config)
    assert "delta" in {row["weight_transport"] for row in metrics(job.config)}


@pytest.mark.slow
def test_a_submitted_job_is_watched_read_and_stopped_by_its_run_and_then_resumes_here(nodes, project, disk, tmp_path):
    def rlray(*arguments):
        return nodes.run("-m", "rlray", *arguments, cwd=project)

    (tmp_path / "gate").touch()
    run = str(disk / "operated")
    job_id = re.search(r"Submitted (\S+)\.", submit(nodes, project, f"output={run}", "train.steps=999", "--no-wait"))[1]
    job = Job(project, disk / "operated", 999)
    assert job.folder.status.read()["job"] == job_id
    assert f"as job {job_id}" in rlray("status", run, "--address", DASHBOARD)
    job.advance(2)
    assert "step 1/999" in rlray("logs", run, "--address", DASHBOARD)
    assert "State: " in rlray("logs", run, "generator-0", "--address", DASHBOARD)  # Its node does not see the folder.
    assert "It has ended." in rlray("stop", run, "--address", DASHBOARD)
    assert (job.status()["state"], job.folder.checkpoints.steps()[-1]) == ("stopped", len(metrics(job.config)))
    assert job.folder.saved_config()["model"] == str(project / "tiny")
    assert job.folder.check(load_config(project / "run.yaml", [f"output={run}", "train.steps=999"])) > 0


@pytest.mark.slow
def test_a_job_survives_a_cut_link_and_a_killed_node_and_uses_a_new_one(nodes, project, disk, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    overrides = [f"output={disk}/run", "train.steps=80", "generators.labels={}", "generators.gpus=4"]
    overrides += ["generators.count=auto", "recovery.heartbeat_timeout=20", "cluster.wait=600"]
    job = Job(project, disk / "run", 80, submit(nodes, project, *overrides, wait=False))
    first, second = nodes.hosts[1:]

    def serving():
        return sorted(actor["node"] for actor in job.actors("generator") if actor["version"] is not None)

    job.until(lambda: serving() == [FIRST, SECOND, SECOND])
    job.advance(2)
    (line,) = nodes.run(
        "-m", "rlray", "status", disk / "run", "--json", "--address", DASHBOARD, cwd=project
    ).splitlines()
    status = json.loads(line)
    assert [(actor["node"], len(actor["gpus"])) for actor in status["actors"][:2]] == [(HEAD, 0), (FIRST, 1)]

    assert "report.html" in nodes.run("-m", "rlray", "report", disk / "run", "--address", DASHBOARD, cwd=project)
    assert (disk / "run/report.html").stat().st_size > 10_000

    nodes.set_link(second, "down")  # For too short a time to be missed.
    time.sleep(3)
    nodes.set_link(second, "up")
    job.advance(3)
    assert job.status()["restarts"] == 0

    nodes.set_link(second, "down")
    wait_for(lambda: job.status()["restarts"], 120)
    job.advance(2)
    nodes.set_link(second, "up")

    nodes.run("-m", "rlray", "scale", disk / "run", "4", "--address", DASHBOARD, cwd=project)  # One has to wait.
    third = nodes.add("--num-gpus=8", "--labels=disk=yes")
    job.until(lambda: serving().count(third.address) == 2)
    job.advance(2)
    first.kill()  # With the learner, which now has to take a generator's GPUs.
    job.until(lambda: [actor["node"] for actor in job.actors("learner")] == [third.address])
    gate.unlink()

    output = job.process.communicate(timeout=600)[0]
    assert job.process.returncode == 0 and f"Done. The model is in {disk}/run/model" in output, output
    assert "The learner has no capacity" in output
    runs.assert_accounted(job.config, rows=7)
    runs.assert_exact(job.config)
    assert runs.weight_distance(disk / "run/model", project / "tiny") > 1e-3
    assert len({row["generator"] for row in episodes(job.config)}) >= 3

    assert_the_secret_is_recorded_nowhere(nodes, project, disk, output)


def assert_the_secret_is_recorded_nowhere(nodes, project, disk, output):
    """Looks in the job's output, in the dashboard's records, and in every file of Ray's and of the run's."""
    script = "import os, requests, sys\nheaders = {'Authorization': 'Bearer ' + os.environ['RAY_AUTH_TOKEN']}\n"
    script += "for part in ('jobs/', 'v0/actors?detail=1', 'v0/runtime_envs?detail=1'):\n"
    script += f"    print(requests.get('{DASHBOARD}/api/' + part, headers=headers).text)"
    records = nodes.run("-c", script, cwd=project)
    assert "FLAVOUR" in records
    assert SECRET not in records + output
    files = [path for path in [*nodes.home.rglob("*"), *disk.rglob("*")] if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
