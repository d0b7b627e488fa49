"""The command of the SLURM test's job. Notes what the cluster looks like, then waits to be stopped."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import ray


def http_status(host, port, path, **headers):
    """None where the port does not speak HTTP/1, as with gRPC."""
    with contextlib.suppress(http.client.HTTPException, ConnectionError):
        connection = http.client.HTTPConnection(host, port, timeout=60)
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


def health_check_status(token):
    """The exit status of asking the cluster's GCS with this token."""
    command = ["ray", "health-check", "--address", os.environ["RAY_ADDRESS"]]
    return subprocess.run(
        command, env=os.environ | {"RAY_AUTH_TOKEN": token}, capture_output=True, timeout=120
    ).returncode


@ray.remote(num_cpus=0)
def home_files():
    return {path.name: path.read_text() for path in Path.home().iterdir() if path.is_file()}


ray.init(os.environ["RAY_ADDRESS"])
token = Path(os.environ["RAY_AUTH_TOKEN_PATH"])
secret = token.read_text().strip()
homes = {}
for node in ray.nodes():
    on_node = home_files.options(label_selector={"ray.io/node-id": node["NodeID"]})
    homes[node["NodeManagerAddress"]] = ray.get(on_node.remote())
# The network namespace is the test's own, so every listening port is this cluster's.
ports = {entry.laddr for entry in psutil.net_connections("tcp") if entry.status == psutil.CONN_LISTEN}
open_ports = {port for host, port in ports if host != "127.0.0.1" and not host.endswith(":127.0.0.1")}
survey = {
    "token": secret,
    "folder_mode": token.parent.stat().st_mode & 0o777,
    "homes": homes,
    "open_ports": {port: http_status("10.0.0.1", port, "/metrics") for port in open_ports},
    "dashboard": [
        http_status("127.0.0.1", 8265, "/api/jobs/"),
        http_status("127.0.0.1", 8265, "/api/jobs/", Authorization=f"Bearer {secret}"),
    ],
    "gcs": [health_check_status("wrong"), health_check_status(secret)],
}


def stop(number, frame):
    Path("nodes_at_stop.txt").write_text(str(sum(node["Alive"] for node in ray.nodes())))
    sys.exit(7)


signal.signal(signal.SIGTERM, stop)
Path("survey.tmp").write_text(json.dumps(survey))
Path("survey.tmp").rename("survey.json")
signal.pause()
