"""Looks at a live run as its user would: through Ray's dashboard, and a Prometheus with the files of deploy/."""

import contextlib
import json
import re
import secrets
import shutil
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import requests
import yaml

from tests.runs import metrics, wait_for

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"


class Prometheus:
    """A client of a Prometheus server at `address` that scrapes the port `target`."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as own, socket.create_server(("127.0.0.1", 0)) as target:
            self.address = f"127.0.0.1:{own.getsockname()[1]}"
            self.target = target.getsockname()[1]
        self.token = secrets.token_hex(32)
        self._started = time.time()

    def get(self, path, **parameters):
        answer = requests.get(f"http://{self.address}/api/v1/{path}", parameters, timeout=60).json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def now(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def ever(self, query):
        """The labels of each series that has had a number."""
        found = self.get("query_range", query=query, start=self._started, end=time.time(), step=1)["result"]
        return [series["metric"] for series in found if any(value != "NaN" for _, value in series["values"])]


@contextlib.contextmanager
def prometheus(folder):
    """Runs Prometheus with the shipped config, but quicker, on free ports, and blind to this machine's clusters."""
    server = Prometheus()
    shutil.copytree(MONITORING, folder, ignore=shutil.ignore_patterns("token"))
    (folder / "token").write_text(server.token + "\n")
    config = yaml.safe_load((folder / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "2s"}
    (job,) = config["scrape_configs"]
    job["static_configs"][0]["targets"] = [f"127.0.0.1:{server.target}"]
    del job["file_sd_configs"]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    process = subprocess.Popen([*command, f"--web.listen-address={server.address}"], cwd=folder)
    try:
        yield server
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def frozen(url):
    """Suspends the environment server that this process has started at `url`, so that a run comes to rest."""
    (server,) = [child for child in psutil.Process().children(recursive=True) if _listens(child, urlsplit(url).port)]
    server.suspend()
    try:
        yield
    finally:
        server.resume()


def _listens(process, port):
    with contextlib.suppress(psutil.NoSuchProcess):
        listening = [connection for connection in process.net_connections() if connection.status == psutil.CONN_LISTEN]
        return any(connection.laddr.port == port for connection in listening)
    return False


def assert_state_is_shown(run, prometheus):
    """Asserts that the dashboard and Prometheus come to say what the run's folder says."""
    url = re.search(r"Ray dashboard: (\S+)", run.output)[1]
    headers = {"Authorization": f"Bearer {prometheus.token}"}
    assert prometheus.token not in run.output
    assert requests.get(f"http://127.0.0.1:{prometheus.target}/metrics", timeout=60).status_code == 401

    def api(path, **parameters):
        response = requests.get(f"{url}/api/v0/{path}", parameters, headers=headers, timeout=60)
        response.raise_for_status()
        return response

    actors = {actor["name"]: actor for actor in api("actors").json()["data"]["result"]["result"]}
    assert {name: (actor["state"], actor["pid"]) for name, actor in actors.items()} == {
        f"run/{actor['name']}": ("ALIVE", actor["pid"]) for actor in run.status()["actors"]
    }

    def state(name):
        log = api("logs/file", actor_id=actors[f"run/{name}"]["actor_id"], suffix="err").text
        return re.findall(r"State: (.*)", log)[-1]

    def differences():
        (buffer,) = run.actors("buffer")
        (generator,) = run.actors("generator")
        steps = metrics(run.config)
        labels = f'{{run="{run.config.output}", generator="generator-0"}}'
        # The run may have come to rest in an evaluation, which holds the generator at its version.
        evaluated = {row["step"] for row in metrics(run.config, "eval")}
        due = [step for step in range(0, len(steps) + 1, run.config.eval.every) if step not in evaluated]
        version = min(due, default=len(steps))
        awaited = [*(f"the evaluation of version {step}" for step in due), f"the batch of step {len(steps) + 1}"]
        learner = re.sub(r"\d+ tasks of | \(.*", "", state("learner"))
        pairs = [
            (state("buffer"), buffer["activity"]),
            (learner, f"step {len(steps)}, waiting for {' and '.join(awaited)}"),
            (state("generator-0"), f"version {version}, {generator['activity']}"),
            (prometheus.now("ray_rlray_buffer_groups"), [int(buffer["activity"].split()[1])]),
            (prometheus.now("ray_rlray_step"), [len(steps)]),
            (prometheus.now("ray_rlray_reward"), [steps[-1]["reward"]]),
            (prometheus.now(f"ray_rlray_weight_version{labels}"), [version]),
            (prometheus.now(f"ray_rlray_episodes_in_flight{labels} > 0"), [int(generator["activity"].split()[1])]),
        ]
        return [(shown, expected) for shown, expected in pairs if shown != expected]

    try:
        wait_for(lambda: not differences(), 90, pause=1)
    except AssertionError as error:
        raise AssertionError(differences()) from error


def assert_queries_find_series(prometheus, config):
    """Asserts that every query of the Grafana dashboard and of the alerts has found this run's series."""
    run = str(config.output)
    dashboard = json.loads((MONITORING / "grafana/dashboards/rlray.json").read_text())
    series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", dashboard["templating"]["list"][1]["query"]).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": series}) == [run]
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for target in targets:
        found = prometheus.ever(target["expr"].replace("$run", run).replace("$__rate_interval", "10s"))
        assert found, target["expr"]
        assert all(labels.keys() == set(re.findall(r"{{(\w+)}}", target["legendFormat"])) for labels in found), target

    (group,) = prometheus.get("rules")["groups"]
    assert [(rule["health"], rule["state"]) for rule in group["rules"]] == [("ok", "inactive")] * 3
    queries = " ".join(rule["query"] for rule in group["rules"])
    for name in set(re.findall(r"ray_\w+", queries)):
        assert {labels["run"] for labels in prometheus.ever(name)} == {run}, name
