"""Starts all that a run needs and ends it again, and turns signals into requests to stop."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from rlray.cluster.job_context import secret_values
from rlray.cluster.messages import Mode
from rlray.cluster.own_objects import code_for_workers, pickled_code, rows_in_files
from rlray.cluster.ray_supervisor import RaySupervisor
from rlray.cluster.session import on_a_cluster, ray_session
from rlray.cluster.sizing import sized_on_ray
from rlray.config import Config, check_extras
from rlray.envs.openenv.server import run_servers, with_addresses
from rlray.envs.preflight import check_env, check_reachable_servers
from rlray.errors import UnavailableError, UserError
from rlray.models.source import with_commits, with_local_base
from rlray.monitor.logs import redact_logs
from rlray.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def launch(
    config: Config, folder: RunFolder, mode: Mode, report: Callable[[dict[str, Any]], None]
) -> Iterator[RaySupervisor]:
    """Starts the environment servers, Ray and the actors, cheapest checks first. `report` gets each metrics row."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_on_signal(_interrupt))
        secret_values(config)  # Raises if a secret is not set.
        pickles = pickled_code(config)
        stack.enter_context(code_for_workers(pickles))
        given = config
        config = stack.enter_context(rows_in_files(config))
        logs = stack.enter_context(folder.logs())
        stack.callback(redact_logs, logs)
        if not on_a_cluster():  # On a cluster only the workers' view counts, and the actors check it as they start.
            check_extras(config)
            check_env(config.env)
            config = with_commits(config, weights=True)  # Downloads the model once, before several actors would.
        else:
            check_reachable_servers(config.env)
            # If a run began without commits, the workers' caches hold its model, and the hub may have a newer one.
            if mode != "train" or not (folder.has_begun or config.init_from):
                config = _with_commits_if_found(config)
        if mode == "train":
            folder.record_settings(given.model_copy(update={"commits": config.commits}))
        config = with_local_base(config)
        # Servers listen on loopback. Where generators may be on other nodes, each launches its own.
        may_span_nodes = on_a_cluster() or config.cluster.wait > 0
        launched, servers = stack.enter_context(run_servers(config, logs))
        config = stack.enter_context(ray_session(config, logs))
        if mode != "eval":
            config = sized_on_ray(config, shared_cluster=on_a_cluster())
        generators_env = config.env if may_span_nodes else None
        config = with_addresses(config, launched)
        for server in servers:
            server.wait_until_up()
        supervisor = RaySupervisor(config, mode, folder.claim, servers, report, generators_env, logs, pickles)
        stack.callback(supervisor.close)
        supervisor.start()
        yield supervisor


def _with_commits_if_found(config: Config) -> Config:
    """Only a cluster's workers need the model, so its driver may lack the folder, or a way to the hub."""
    if os.path.isabs(config.model) and not os.path.exists(config.model):
        return config
    try:
        return with_commits(config, weights=False)
    except (UserError, UnavailableError) as error:
        logger.warning("No commit is pinned, so each node takes the one that it has. On the driver's node: %s", error)
        return config


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yields an event that the first Ctrl-C or SIGTERM sets. A further Ctrl-C raises KeyboardInterrupt."""
    requested = threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    with _on_signal(handle):
        yield requested


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def _on_signal(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handles SIGINT and SIGTERM for the length of a block. Only the main thread can, so others do nothing."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)
