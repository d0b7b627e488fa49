"""Starts a private Ray on loopback, for a run that was given no cluster."""

import contextlib
import logging
import os
import re
import secrets
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray

from rlray.cluster import ray_internals
from rlray.errors import RunError, UserError
from rlray.host import Tether, call_with_deadline, environment, removed_when_killed
from rlray.monitor.logs import ACTORS_FOLDER
from rlray.weights.rendezvous import SCRATCH

logger = logging.getLogger(__name__)
# The arguments of `ray.init` that keep Ray's own output out of the driver's.
QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
SHUTDOWN_SECONDS = 10
START_ATTEMPTS = 3
# Ray reads the token once per process, so every private cluster of this process has the same one.
_PROCESS_TOKEN = secrets.token_hex(32)


@contextlib.contextmanager
def private_home() -> Iterator[Path]:
    """Yields a temporary folder to use as HOME while a head node starts.

    A head node asks the cloud providers' metadata addresses where it is, even with usage statistics off, unless
    `~/ray_bootstrap_config.yaml` exists. This folder has that file.
    """
    # Under /tmp whatever TMPDIR says: Ray's sockets live here, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="rlray-", dir="/tmp") as folder, removed_when_killed(Path(folder)):
        home = Path(folder)
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        yield home


@contextlib.contextmanager
def private_ray(logs: Path, metrics_port: int | None = None, **options: Any) -> Iterator[None]:
    """Runs a single-node Ray that listens on loopback, wants a token, contacts no other host and leaves no files.

    What the actors printed is copied to `logs` at the end. `options` go to `ray.init`.
    """
    if metrics_port:
        _check_port_is_free(metrics_port)
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(private_home())
        token = os.environ.get("RAY_AUTH_TOKEN") or _PROCESS_TOKEN
        (home / "token").write_text(token)
        stack.enter_context(
            environment(
                RAY_USAGE_STATS_ENABLED="0",
                RAY_AUTH_MODE="token",
                RAY_AUTH_TOKEN=token,
                RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            )
        )
        stack.enter_context(ray_internals.single_node_mode())
        stack.callback(_copy_logs, home / "ray" / "session_latest" / "logs", logs)

        daemons: set[psutil.Process] = set()
        tethers: list[Tether] = []
        stack.callback(_shut_down, daemons, tethers)
        # Workers get the real home back, where the user's caches and credentials are.
        runtime_env = {"env_vars": {"HOME": str(Path.home()), SCRATCH: str(home)}}
        with environment(HOME=str(home)), keep_sigterm_handler():
            context = _start_ray(home / "ray", metrics_port, daemons, {"runtime_env": runtime_env} | QUIET | options)
        # The daemons die with this process, but their own children would linger after a SIGKILL.
        tethers.extend(Tether(daemon.pid) for daemon in daemons)
        if context.dashboard_url:
            logger.info("Ray dashboard: http://%s (its token is in %s)", context.dashboard_url, home / "token")
        yield


def _start_ray(folder: Path, metrics_port: int | None, daemons: set[psutil.Process], options: dict[str, Any]) -> Any:
    """Starts the head node, adds its processes to `daemons`, and returns Ray's context.

    Ray gives each of its processes a fixed time to start, which a busy machine may miss. So that is tried again.
    """
    attempt = 1
    while True:
        earlier_children = set(psutil.Process().children())
        try:
            return ray_internals.init_on_loopback(folder, metrics_port, **options)
        except Exception as error:  # Ray raises a plain Exception for a timeout.
            cause = str(error).strip().partition("\n")[0]
            if attempt == START_ATTEMPTS or not re.search(r"timed? ?out|failed to (start|connect)", cause, re.I):
                raise RunError(f"Ray did not start: {cause}") from error
            logger.warning("Ray did not start in time, so it is started again: %s", cause)
        finally:
            daemons.update(set(psutil.Process().children()) - earlier_children)
        _shut_down(daemons, [])
        daemons.clear()
        attempt += 1


def _check_port_is_free(port: int) -> None:
    """Refuses a taken metrics port. Ray's agent would die of it, and say why only in its own log."""
    if port == ray_internals.DASHBOARD_PORT:
        raise UserError(f"monitor.prometheus_port: {port} is the port of Ray's dashboard. Choose another.")
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        raise UserError(f"monitor.prometheus_port: {port} is taken. Choose another.") from None


@contextlib.contextmanager
def keep_sigterm_handler() -> Iterator[None]:
    """Restores the SIGTERM handler after the block, because `ray.init` replaces it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)


def _shut_down(daemons: set[psutil.Process], tethers: list[Tether]) -> None:
    """Ends Ray and all of its processes. `ray.shutdown` alone returns while the dashboard's children still run."""
    processes = set(daemons)
    for daemon in daemons:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.update(daemon.children(recursive=True))
    with contextlib.suppress(TimeoutError):  # Its head may be frozen.
        call_with_deadline(partial(ray.shutdown, wait_for_processes=True), SHUTDOWN_SECONDS)
    for tether in tethers:
        tether.kill()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + SHUTDOWN_SECONDS
    while any(_is_running(process) for process in processes) and time.monotonic() < deadline:
        time.sleep(0.05)


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _copy_logs(ray_logs: Path, logs: Path) -> None:
    """Copies what the actors and the raylet printed into the run's logs, with what an actor printed as it died."""
    with contextlib.suppress(OSError):  # A full disk must not hide the error that ended the run.
        (logs / ACTORS_FOLDER).mkdir(parents=True, exist_ok=True)
        for path in [*ray_logs.glob("worker-*"), *ray_logs.glob("raylet.err")]:
            if path.stat().st_size:
                shutil.copy(path, logs / ACTORS_FOLDER / _log_name(path))


def _log_name(path: Path) -> str:
    """Names a worker's log for its actor, as in `generator-0-PID.err`.

    Ray names the file for the worker's id, and writes the actor's name at its start.
    """
    with path.open(errors="replace") as file:
        actor_names = re.findall(r"^:actor_name:([\w-]+)$", file.read(1000), re.MULTILINE)
    if not actor_names:
        return path.name
    pid_and_suffix = path.name.rpartition("-")[2]
    return f"{actor_names[-1]}-{pid_and_suffix}"
