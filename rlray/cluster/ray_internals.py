"""Every use of Ray's private API. Check this module first when the bound on Ray's version is raised."""

import contextlib
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray._private import parameter, ray_constants, services, state, worker
from ray._private.authentication import authentication_utils
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.job_submission import JobSubmissionClient

from rlray.patching import replaced

DASHBOARD_PORT: int = ray_constants.DEFAULT_DASHBOARD_PORT
# Seconds to connect to the dashboard, and to wait for its answer.
HTTP_TIMEOUTS = (10, 300)
GCS_TIMEOUT = 30


def single_node_mode() -> contextlib.AbstractContextManager[None]:
    """Tells Ray that no other node will join. Otherwise it swaps 127.0.0.1 for the machine's outward address.

    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER says the same to child processes, but this process read it on importing Ray.
    """
    return replaced(ray_constants, ENABLE_RAY_CLUSTER=False)


def init_on_loopback(temp_folder: Path, metrics_port: int | None, **options: Any) -> Any:
    """Starts a head node on 127.0.0.1 and returns Ray's context. Only `private_ray` may call it: see there for why.

    Ray's daemons get sessions of their own. So they outlast a signal to our process group, which leaves time for a
    checkpoint.
    """
    own_session = partial(subprocess.Popen, start_new_session=True)
    # `ray.init` gives its dashboard agent a fixed port. If another Ray has that, the dashboard can show no logs.
    any_agent_port = partial(parameter.RayParams, dashboard_agent_listen_port=0)
    with replaced(services, ConsolePopen=own_session), replaced(parameter, RayParams=any_agent_port):
        return ray.init(
            address="local",
            _node_ip_address="127.0.0.1",
            _temp_dir=str(temp_folder),
            _metrics_export_port=metrics_port,
            **options,
        )


def redirected_messages(handle_line: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Passes each line that Ray would print in the driver to `handle_line` instead."""

    def print_to_stdstream(data: dict[str, Any], ignore_prefix: bool) -> None:
        for line in data["lines"]:
            handle_line(line)

    return replaced(worker, print_to_stdstream=print_to_stdstream)


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """The resources that no job has reserved, by node id."""
    return state.available_resources_per_node()


def log_folder() -> Path:
    """The folder of Ray's logs on this node, which the dashboard shows."""
    return Path(worker.global_worker.node.get_logs_dir_path())


def token_auth_enabled() -> bool:
    return authentication_utils.is_token_auth_enabled()


def pop_package(gcs_address: str, key: str) -> bytes | None:
    """Removes what `JobClient.put_package` stored in the head node's memory, and returns it."""
    store = GcsClient(address=gcs_address)
    name = f"gcs://{key}".encode()
    content = store.internal_kv_get(name, None, timeout=GCS_TIMEOUT)
    store.internal_kv_del(name, False, None, timeout=GCS_TIMEOUT)
    return content


class JobClient(JobSubmissionClient):
    """Ray's client of the Jobs API, with a deadline on every request and access to the head node's package store."""

    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        return super()._do_request(method, endpoint, timeout=HTTP_TIMEOUTS, **options)

    def put_package(self, key: str, content: bytes) -> None:
        """Stores bytes in the head node's memory, from where a job takes them with `pop_package`."""
        response = self._do_request("PUT", f"/api/packages/gcs/{key}", data=content)
        if not response.ok:
            self._raise_error(response)
        self.renew_package(key)

    def renew_package(self, key: str) -> None:
        """Asks for a package. Ray then keeps it for ten minutes and removes it, should the job never start."""
        self._do_request("GET", f"/api/packages/gcs/{key}")
