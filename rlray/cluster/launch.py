"""Brings up all that a run needs, cheapest checks first, and takes it down again."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from rlray.cluster.actor import Mode
from rlray.cluster.job_context import secret_values
from rlray.cluster.session import on_a_cluster, ray_session, several_nodes
from rlray.cluster.supervisor import Supervisor
from rlray.config import Config, check_extras
from rlray.envs.openenv.server import run_servers
from rlray.envs.preflight import check_env, check_reachable_servers
from rlray.errors import UserError
from rlray.models.hub import model_folder
from rlray.store.run_folder import RunFolder


@contextlib.contextmanager
def launch(
    config: Config, folder: RunFolder, mode: Mode, report: Callable[[dict[str, Any]], None]
) -> Iterator[Supervisor]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_on_signal(_interrupt))
        secret_values(config)  # Refuses one that is not set.
        logs = stack.enter_context(folder.logs())
        if not on_a_cluster():  # There, only the workers' view counts, and the actors check it as they start.
            check_extras(config)
            check_env(config.env)
            model_folder(config.model, config.trust_remote_code)  # Downloads it once, before several actors would.
        else:
            check_reachable_servers(config.env)
        config, servers = stack.enter_context(run_servers(config, logs))
        config = stack.enter_context(ray_session(config, logs))
        if servers and (several_nodes() or config.cluster.wait):
            raise UserError("env.server listens on this machine alone. On several nodes, run it yourself: set env.url.")
        for server in servers:
            server.wait_until_up()
        supervisor = stack.enter_context(contextlib.closing(Supervisor(config, mode, folder.claim, servers, report)))
        supervisor.start()
        yield supervisor


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event. A further Ctrl-C interrupts."""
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
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
