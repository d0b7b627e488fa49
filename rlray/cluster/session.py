"""Connects to the Ray that a run should use."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ray
from ray.exceptions import AuthenticationError

from rlray.cluster import ray_internals
from rlray.cluster.job_context import in_package
from rlray.cluster.local import QUIET, SHUTDOWN_SECONDS, keep_sigterm_handler, private_ray
from rlray.cluster.package import Package
from rlray.config import Config
from rlray.errors import UserError
from rlray.host import call_with_deadline

logger = logging.getLogger(__name__)


def on_a_cluster() -> bool:
    """Whether the actors may run on other machines than this one."""
    if ray.is_initialized():
        return several_nodes()
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def several_nodes() -> bool:
    return sum(node["Alive"] for node in ray.nodes()) > 1


@contextlib.contextmanager
def ray_session(config: Config, logs: Path) -> Iterator[Config]:
    """Uses the Ray that this process is connected to, or the one at RAY_ADDRESS, or else a private one.

    Yields the config as the actors should read it.

    Nothing is shipped to a Ray that is already connected, so there the user's files must be at the same paths on every
    node.
    """
    if ray.is_initialized():
        yield config
        return
    # Ray would print its errors in colour, across the progress bar.
    with ray_internals.redirected_messages(_log_ray_message):
        if on_a_cluster():
            try:
                yield _connect(config, os.environ["RAY_ADDRESS"])
            finally:
                with contextlib.suppress(TimeoutError):  # Its head may be frozen.
                    call_with_deadline(ray.shutdown, SHUTDOWN_SECONDS)
        else:
            with private_ray(logs, config.monitor.prometheus_port):
                yield config


def _log_ray_message(line: str) -> None:
    if not line.startswith("A worker died"):  # The supervisor reports deaths itself.
        logger.warning("Ray: %s", line.strip().partition("\n")[0])  # The rest may be pages of a raylet's state.


def _connect(config: Config, address: str) -> Config:
    """Connects to a running cluster, and ships the user's files to it unless this is a job that has them already."""
    if "://" in address:
        raise UserError(f"RAY_ADDRESS={address} should be `auto` or the head's host:port. For a URL, use rlray submit.")
    with tempfile.TemporaryDirectory() as folder, keep_sigterm_handler():
        runtime_env = {}
        if not in_package():
            package = Package()
            config = package.take(config)
            archive = Path(folder, "rlray.zip")
            package.write(archive)
            runtime_env = {"working_dir": str(archive)}
        try:
            context = ray.init(address=address, runtime_env=runtime_env, **QUIET)
        except (ConnectionError, AuthenticationError) as error:
            raise UserError(f"Cannot connect to the Ray cluster at RAY_ADDRESS={address}: {error}") from None
    if context.dashboard_url:
        logger.info("Ray dashboard: %s", _describe_dashboard(context.dashboard_url))
    return config


def _describe_dashboard(address: str) -> str:
    """Says where the dashboard and its token are. A job's log is read on other machines, so it names the machine."""
    text = f"http://{address}"
    if address.startswith(("127.", "localhost", "[::1]")):
        text += " on the head node"
    if not ray_internals.token_auth_enabled():
        return text
    if os.environ.get("RAY_AUTH_TOKEN"):
        token_source = "$RAY_AUTH_TOKEN"
    else:
        token_source = os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token"
    return f"{text} (its token is in {token_source} on {ray.util.get_node_ip_address()})"
