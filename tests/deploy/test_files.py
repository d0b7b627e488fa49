"""The files in deploy/, against the schemas and the parsers of the programs that will read them."""

import copy
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from ray._common.usage import usage_lib
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start as ray_start

from rlray.cli import make_parser
from rlray.commands.plan import plan_run
from rlray.config import Config, check_trainable, load_config
from rlray.monitor.gauges import DESCRIPTIONS
from rlray.planning.hardware import GIB, Hardware
from tests.real_models import write_config

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
KUBERNETES = "1.33"
FILES = {path.stem: list(yaml.safe_load_all(path.read_text())) for path in sorted(DEPLOY.glob("kuberay/*.yaml"))}
LAUNCHER = yaml.safe_load((DEPLOY / "aws.yaml").read_text())


def manifest(file, kind):
    """The one object of this kind in a file of deploy/kuberay/."""
    (found,) = [item for item in FILES[file] if item["kind"] == kind]
    return found


JOB = manifest("rayjob", "RayJob")["spec"]
CLUSTERS = {"rayjob": JOB["rayClusterSpec"], "raycluster": manifest("raycluster", "RayCluster")["spec"]}
each_cluster = pytest.mark.parametrize("file", CLUSTERS)


def groups(file):
    """The head group and the worker groups of a file's cluster."""
    return [CLUSTERS[file]["headGroupSpec"], *CLUSTERS[file]["workerGroupSpecs"]]


def pods(file):
    templates = [group["template"] for group in groups(file)]
    if file == "rayjob":
        templates.append(JOB["submitterPodTemplate"])
    return templates


def selects(selector, pod):
    return selector["matchLabels"].items() <= pod["metadata"]["labels"].items()


def stage(name):
    """The instructions of one stage of the Dockerfile, as pairs of keyword and arguments."""
    lines = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    instructions = "\n".join(line for line in lines if line and not line.startswith("#"))
    stages = re.split(r"^FROM \S+ AS ", instructions, flags=re.M)
    (found,) = [text.splitlines()[1:] for text in stages if text.startswith(f"{name}\n")]
    return [tuple(line.split(" ", 1)) for line in found]


def variables_of(instructions):
    variables = {}
    for keyword, text in instructions:
        if keyword == "ENV":
            variables.update(pair.split("=") for pair in text.split())
    return variables


IMAGE_ENV = variables_of(stage("rlray"))


def config_of(command):
    """As in `rlray.cli.main`, overrides may follow an option. An unknown option is refused as a bad override."""
    arguments, rest = make_parser().parse_known_args(shlex.split(command)[1:])
    return load_config(arguments.config, [*arguments.overrides, *rest])


def test_core_objects_and_pod_templates_fit_the_kubernetes_schema():
    core = []
    for items in FILES.values():
        core += [item for item in items if not item["apiVersion"].startswith("ray.io/")]
    templates = []
    for file in CLUSTERS:
        templates += [{"apiVersion": "v1", "kind": "Pod", **pod} for pod in pods(file)]
    for item in core + templates:
        kubernetes_validate.validate(item, KUBERNETES, strict=True)

    misspelt = copy.deepcopy(templates[0])
    misspelt["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, KUBERNETES, strict=True)


@each_cluster
def test_rays_autoscaler_sees_an_empty_head_and_gpu_workers(file):
    config = _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "a", "namespace": "b"}, "spec": CLUSTERS[file]}
    )
    head = config["available_node_types"]["headgroup"]
    worker = config["available_node_types"]["gpu"]
    assert (head["resources"]["CPU"], head["resources"]["GPU"]) == (0, 0)
    assert (worker["resources"]["CPU"], worker["resources"]["GPU"]) == (16, 2)
    assert (worker["max_workers"] > worker["min_workers"]) == CLUSTERS[file].get("enableInTreeAutoscaling", False)


@each_cluster
def test_a_cluster_requires_a_token_and_runs_the_image_as_built(file):
    assert CLUSTERS[file]["authOptions"] == {"mode": "token"}
    assert CLUSTERS[file]["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert f"ray=={CLUSTERS[file]['rayVersion']}" in (ROOT / "requirements/constraints.txt").read_text().split()
    for pod in pods(file):
        assert not pod["spec"].get("hostNetwork")  # A NetworkPolicy would not apply.
        for container in pod["spec"]["containers"]:
            assert container["image"] == "YOUR_IMAGE"
            assert not {variable["name"] for variable in container.get("env", [])} & {*IMAGE_ENV, "RAY_AUTH_TOKEN"}
    for group in groups(file):
        flags = [
            f"--{key}" if value == "true" else f"--{key}={value}" for key, value in group["rayStartParams"].items()
        ]
        ray_start.make_context("start", flags)


@each_cluster
def test_only_a_clusters_own_pods_and_the_operator_may_connect(file):
    policy = manifest(file, "NetworkPolicy")["spec"]
    own, *others = policy["ingress"]
    assert policy["policyTypes"] == ["Ingress"]
    assert all(selects(policy["podSelector"], pod) for pod in pods(file))
    assert not selects(policy["podSelector"], manifest("sums", "Deployment")["spec"]["template"])
    assert own == {"from": [{"podSelector": policy["podSelector"]}]}
    for rule in others:
        assert rule["ports"] == [{"port": 8265}]
        assert [peer["podSelector"]["matchLabels"] for peer in rule["from"]] == [
            {"app.kubernetes.io/component": "kuberay-operator"}
        ]


@each_cluster
def test_every_node_reaches_the_server_and_mounts_the_runs(file):
    (rule,) = manifest("sums", "NetworkPolicy")["spec"]["ingress"]
    claim = manifest("volume", "PersistentVolumeClaim")
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    for pod in (group["template"] for group in groups(file)):
        assert any(selects(peer["podSelector"], pod) for peer in rule["from"])
        assert pod["spec"]["containers"][0]["volumeMounts"] == [{"name": "runs", "mountPath": "/runs"}]
        assert pod["spec"]["volumes"] == [
            {"name": "runs", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}}
        ]


def test_the_job_trains_against_the_service_and_fits_its_cluster():
    config = config_of(JOB["entrypoint"])
    service = manifest("sums", "Service")
    server = manifest("sums", "Deployment")["spec"]["template"]
    port = service["spec"]["ports"][0]["port"]
    assert config.env.url == [f"http://{service['metadata']['name']}:{port}"]
    assert "type" not in service["spec"]
    assert selects({"matchLabels": service["spec"]["selector"]}, server)
    command = yaml.safe_load(dict(stage("sums"))["CMD"])
    assert command[command.index("--port") + 1] == str(port)
    assert command[1] == yaml.safe_load((ROOT / "rlray/samples/sums/openenv.yaml").read_text())["app"]

    (group,) = JOB["rayClusterSpec"]["workerGroupSpecs"]
    gpus = group["replicas"] * int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert config.learner.workers * config.learner.gpus + config.generators.count * config.generators.gpus == gpus
    assert str(config.output).startswith("/runs/")


def test_the_manuals_deployment_commands_can_train_on_several_nodes():
    page = (ROOT / "docs/clusters.md").read_text().replace("\\\n", "")
    text = page.partition("\n## Deployment\n")[2].partition("\n## ")[0]
    commands = re.findall(r"^(?:sbatch .*?)?(rlray (?:train|submit|check) .*)", text, re.M)
    assert len(commands) >= 3
    for config in map(config_of, commands):
        check_trainable(config)


def test_the_volume_holds_what_a_run_of_an_8b_model_keeps(tmp_path):
    config = load_config("qwen3_8b_math", [f"model={write_config(tmp_path, 'Qwen/Qwen3-8B')}"])
    size = manifest("volume", "PersistentVolumeClaim")["spec"]["resources"]["requests"]["storage"]
    assert plan_run(config, Hardware.uniform(8, 80 * GIB), 1024).plan.disk < int(size.removesuffix("Ti")) * 2**40


def start_options(command):
    """The options of a `ray start` command, as Ray parses them."""
    return ray_start.make_context("start", shlex.split(command)[2:]).params


def test_the_launcher_file_fits_rays_schema_and_opens_no_port():
    config = prepare_config(copy.deepcopy(LAUNCHER))
    validate_config(config)
    assert config["head_setup_commands"] == ["pip install boto3"]
    assert not config["worker_setup_commands"]
    assert LAUNCHER["auth_mode"] == "token"
    assert "security_group" not in LAUNCHER["provider"]
    head = start_options(LAUNCHER["head_start_ray_commands"][-1])
    worker = start_options(LAUNCHER["worker_start_ray_commands"][-1])
    assert head["dashboard_host"] == "127.0.0.1"
    assert head["disable_usage_stats"]
    assert worker["address"] == f"$RAY_HEAD_IP:{head['port']}"


def test_the_image_requires_a_token_and_a_stopped_job_gets_time_for_its_checkpoint():
    assert IMAGE_ENV["RAY_AUTH_MODE"] == "token"
    assert "RAY_AUTH_TOKEN" not in IMAGE_ENV
    assert IMAGE_ENV["RAY_USAGE_STATS_ENABLED"] == "0"
    stop_timeout = Config.model_fields["recovery"].default.stop_timeout
    assert int(IMAGE_ENV["RAY_JOB_STOP_WAIT_TIME_S"]) > stop_timeout
    assert int(re.search(r"--signal=B:USR1@(\d+)", (DEPLOY / "slurm.sh").read_text())[1]) > stop_timeout


def test_a_head_in_the_image_does_not_ask_which_cloud_it_is_in(tmp_path, monkeypatch):
    instructions = stage("rlray")
    assert [text for keyword, text in instructions if keyword == "WORKDIR"] == ["$HOME"]
    commands = [text for keyword, text in instructions if keyword == "RUN"]
    subprocess.run(commands[-1], shell=True, cwd=tmp_path, check=True)
    asked = []

    def pretend_to_ask():
        """Stands in for the requests, which a test must never send."""
        asked.append(True)
        return "none"

    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", pretend_to_ask)

    usage_lib.get_cluster_config_to_report(str(tmp_path / "ray_bootstrap_config.yaml"))
    assert not asked
    usage_lib.get_cluster_config_to_report(str(tmp_path / "absent.yaml"))
    assert asked


def test_the_build_context_holds_what_the_images_install():
    everything, *rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    admitted = {rule[1:] for rule in rules if rule.startswith("!")}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", "requirements/constraints.txt", project["project"]["readme"], "LICENSE"}
    assert everything == "*"
    assert admitted == needed | {*wheel["packages"], *wheel["force-include"]}


def test_the_grafana_dashboard_charts_every_gauge():
    dashboard = (DEPLOY / "monitoring/grafana/dashboards/rlray.json").read_text()
    assert set(re.findall(r"ray_rlray_(\w+)", dashboard)) == DESCRIPTIONS.keys()
