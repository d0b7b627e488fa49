"""Connects to the Ray that a run should use."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import worker
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray.exceptions import AuthenticationError

from rlray.cluster.job_context import in_package
from rlray.cluster.local import QUIET, own_sigterm, private_ray
from rlray.cluster.package import Package
from rlray.config import Config
from rlray.errors import UserError

logger = logging.getLogger(__name__)


def on_a_cluster() -> bool:
    """Whether the actors may run on other machines than this."""
    if ray.is_initialized():
        return several_nodes()
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def several_nodes() -> bool:
    return sum(node["Alive"] for node in ray.nodes()) > 1


@contextlib.contextmanager
def ray_session(config: Config, logs: Path) -> Iterator[Config]:
    """Uses the Ray that this process is connected to, or the one at RAY_ADDRESS, or else a private one.

    Gives the config as the actors should read it.
    """
    if ray.is_initialized():
        yield config
        return
    with patch.object(worker, "print_to_stdstream", _relay):
        if not on_a_cluster():
            with private_ray(logs, config.monitor.prometheus_port):
                yield config
        else:
            try:
                yield _attach(config, os.environ["RAY_ADDRESS"])
            finally:
                ray.shutdown()


def _relay(data: dict[str, Any], ignore_prefix: bool) -> None:
    """Ray would print its errors in colour, across the progress bar. A death is for the supervisor to report."""
    for line in data["lines"]:
        if not line.startswith("A worker died"):
            logger.warning("Ray: %s", line.strip())


def _attach(config: Config, address: str) -> Config:
    if "://" in address:
        raise UserError(f"RAY_ADDRESS={address} should be `auto` or the head's host:port. For a URL, use rlray submit.")
    with tempfile.TemporaryDirectory() as folder, own_sigterm():
        runtime_env = {}
        if not in_package():
            package = Package()
            config = package.take(config)
            package.write(archive := Path(folder, "rlray.zip"))
            runtime_env = {"working_dir": str(archive)}
        try:
            context = ray.init(address=address, runtime_env=runtime_env, **QUIET)
        except (ConnectionError, AuthenticationError) as error:
            raise UserError(f"Cannot connect to the Ray cluster at RAY_ADDRESS={address}: {error}") from None
    if context.dashboard_url:
        logger.info("Ray dashboard: %s", _way_in(context.dashboard_url))
    return config


def _way_in(dashboard: str) -> str:
    """A job's log is read on other machines, so this names the machine too."""
    url = f"http://{dashboard}" + (" on the head node" if dashboard.startswith(("127.", "localhost", "[::1]")) else "")
    if not is_token_auth_enabled():
        return url
    file = os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token"
    source = "$RAY_AUTH_TOKEN" if os.environ.get("RAY_AUTH_TOKEN") else file
    return f"{url} (its token is in {source} on {ray.util.get_node_ip_address()})"
