"""Starts a private Ray on loopback, for a run that was given no cluster."""

import contextlib
import logging
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants, services

from rlray.errors import UserError
from rlray.host import Tether, environment
from rlray.weights.rendezvous import SCRATCH

logger = logging.getLogger(__name__)
QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextlib.contextmanager
def private_ray(logs: Path, metrics_port: int | None = None, **options: Any) -> Iterator[None]:
    """A single-node Ray that listens on loopback, wants a token, calls nobody and leaves nothing behind.

    A head node asks the cloud providers' metadata addresses where it is, even with usage statistics off, unless
    `~/ray_bootstrap_config.yaml` exists. So it starts under a private home that has that file.
    """
    if metrics_port:
        _check_free(metrics_port)
    with contextlib.ExitStack() as stack:
        # Under /tmp whatever TMPDIR says: Ray's sockets live here, and their paths must be short.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlray-", dir="/tmp")))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        token = os.environ.get("RAY_AUTH_TOKEN") or _process_token
        (home / "token").write_text(token)
        stack.enter_context(
            environment(
                RAY_USAGE_STATS_ENABLED="0",
                RAY_AUTH_MODE="token",
                RAY_AUTH_TOKEN=token,
                RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            )
        )
        # Ray swaps 127.0.0.1 for the machine's outward address unless it is told that there will be no other nodes.
        # It read that variable when it was imported.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.callback(_keep_logs, home / "ray" / "session_latest" / "logs", logs)

        real_home, others = str(Path.home()), set(psutil.Process().children())
        ours: set[psutil.Process] = set()
        tethers: list[Tether] = []
        stack.callback(_shut_down, ours, tethers)
        # In sessions of their own, Ray's daemons outlast a signal to our process group long enough for a checkpoint.
        detached = patch.object(services, "ConsolePopen", partial(subprocess.Popen, start_new_session=True))
        try:
            with environment(HOME=str(home)), detached, own_sigterm():
                context = ray.init(
                    address="local",
                    runtime_env={"env_vars": {"HOME": real_home, SCRATCH: str(home)}},
                    _node_ip_address="127.0.0.1",
                    _temp_dir=str(home / "ray"),
                    _metrics_export_port=metrics_port,
                    **QUIET | options,
                )
        finally:
            ours.update(set(psutil.Process().children()) - others)
        # The daemons die with us, but the helpers that they started would linger after a SIGKILL.
        tethers += [Tether(daemon.pid) for daemon in ours]
        if context.dashboard_url:
            logger.info("Ray dashboard: http://%s (its token is in %s)", context.dashboard_url, home / "token")
        yield


# Ray reads the token once per process, so every private cluster of this process has the same.
_process_token = secrets.token_hex(32)


def _check_free(port: int) -> None:
    """Ray's agent would die of a taken port, and say why only in its own log."""
    if port == ray_constants.DEFAULT_DASHBOARD_PORT:
        raise UserError(f"monitor.prometheus_port: {port} is the port of Ray's dashboard. Choose another.")
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        raise UserError(f"monitor.prometheus_port: {port} is taken. Choose another.") from None


@contextlib.contextmanager
def own_sigterm() -> Iterator[None]:
    """Puts back the handler that `ray.init` replaces."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)


def _shut_down(roots: set[psutil.Process], tethers: list[Tether]) -> None:
    """`ray.shutdown` returns while the dashboard's helpers are still running, so they are ended here."""
    processes = set(roots)
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.update(root.children(recursive=True))
    ray.shutdown(wait_for_processes=True)
    for tether in tethers:
        tether.kill()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 10
    while any(map(_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _keep_logs(source: Path, logs: Path) -> None:
    """Keeps what the actors printed. A full disk must not hide the error that ended the run."""
    with contextlib.suppress(OSError):
        (logs / "ray").mkdir(parents=True, exist_ok=True)
        for path in [*source.glob("worker-*"), *source.glob("raylet.err")]:
            if path.stat().st_size:
                shutil.copy(path, logs / "ray" / _log_name(path))


def _log_name(path: Path) -> str:
    """Such as `generator-0-PID.err`. Ray names a log for its worker's id, and writes the actor's name at its start."""
    with path.open(errors="replace") as file:
        names = re.findall(r"^:actor_name:([\w-]+)$", file.read(1000), re.MULTILINE)
    return f"{names[-1]}-{path.name.rpartition('-')[2]}" if names else path.name
