"""Launches an OpenEnv server on loopback, in a virtual environment of its own."""

import contextlib
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from rlray.config import OpenEnvConfig
from rlray.config.paths import SAMPLES
from rlray.envs.openenv.install import inherited_variables, server_python, tail
from rlray.envs.openenv.web import RefusedError, fetch, fetch_action_schema
from rlray.errors import RunError, UserError
from rlray.host import Tether

_ports_given: set[int] = set()


def server_folder(server: str) -> Path:
    samples = {path.parent.name: path.parent for path in sorted(SAMPLES.glob("*/openenv.yaml"))}
    if Path(server, "openenv.yaml").is_file():  # In a job, a folder is named from the working folder.
        return Path(server)
    if server not in samples:
        problem = f"env.server: {server} is no folder with an openenv.yaml, nor a sample ({', '.join(samples)})"
        clone = ". Run: git clone https://github.com/meta-pytorch/OpenEnv" if server.startswith("OpenEnv/") else ""
        raise UserError(problem + clone)
    return samples[server]


def _free_port() -> int:
    """Never the same twice: a replica that is still starting has not bound its own yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            if (port := probe.getsockname()[1]) not in _ports_given:
                _ports_given.add(port)
                return port


class _Pulse(threading.Thread):
    """Asks a server for its health, and ends when that has gone unanswered for too long."""

    def __init__(self, url: str, to_start: float, to_answer: float) -> None:
        super().__init__(daemon=True)
        self._url, self._to_answer = url, to_answer
        self._silence, self.patience, self.lost, self.dismissed = 0.0, to_start, False, threading.Event()
        self.start()

    def answered(self) -> None:
        self._silence, self.patience = 0.0, self._to_answer

    def run(self) -> None:
        interval = min(2, self._to_answer / 4)
        while not self.lost and not self.dismissed.wait(interval):
            began = time.monotonic()
            try:
                with contextlib.suppress(RefusedError):
                    fetch(self._url, "/health", {}, timeout=interval * 2)
            except ConnectionError:
                # Capped, so that a pause of this whole machine does not count against the server.
                self._silence += interval + min(time.monotonic() - began, interval * 2)
                self.lost = self._silence > self.patience
            else:
                self.answered()


class Server:
    """A server process that keeps its address when it is started again."""

    def __init__(
        self, server: str, log: Path, variables: Mapping[str, str] = {}, to_start: float = 120, to_answer: float = 60
    ) -> None:
        self._folder, self._log, self._variables = server_folder(server), log, dict(variables)
        self._patience = to_start, to_answer
        try:
            app = yaml.safe_load((self._folder / "openenv.yaml").read_text())["app"]
        except (yaml.YAMLError, KeyError, TypeError):
            raise UserError(f"env.server: {self._folder}/openenv.yaml should say `app: module:name`") from None
        self._command = [str(server_python(self._folder)), "-m", "uvicorn", str(app), "--log-level", "warning"]
        self._port = _free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.start()

    def start(self) -> None:
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._command, "--host", "127.0.0.1", "--port", str(self._port)],
                cwd=self._folder,
                env=inherited_variables() | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._tether = Tether(self.process.pid)
        self._pulse = _Pulse(self.url, *self._patience)

    def failure(self) -> str | None:
        """How the process ended or froze, if it has."""
        if (status := self.process.poll()) is None:
            return f"it has not answered for {self._pulse.patience:g} s" if self._pulse.lost else None
        last = tail(self._log.read_text(errors="replace"), 1)
        return f"it ended with status {status}. The last line of {self._log}: {last or '(none)'}"

    def wait_until_up(self) -> None:
        timeout = self._patience[0]
        deadline = time.monotonic() + timeout
        while not (failure := self.failure()):
            try:
                fetch_action_schema(self.url, {})
            except ConnectionError as error:
                if time.monotonic() > deadline:
                    raise RunError(f"{error}, {timeout:g} s after its launch (env.connect_timeout)") from None
                time.sleep(0.2)
            else:
                self._pulse.answered()
                return
        raise UserError(f"env.server did not start: {failure}")

    def close(self) -> None:
        self._pulse.dismissed.set()
        self._tether.kill()
        self.process.wait()


@contextlib.contextmanager
def launch_servers(config: OpenEnvConfig, log: Path) -> Iterator[tuple[OpenEnvConfig, list[Server]]]:
    """Starts the replicas of `env.server`, if any, and gives the section with their addresses. It does not wait.

    The first writes to `log`, and the others beside it.
    """
    if not config.server:
        yield config, []
        return
    # A frozen server must be found while the episodes that wait for it still have time.
    to_answer = min(config.step_timeout, config.connect_timeout / 2)
    with contextlib.ExitStack() as stack:
        servers = []
        for index in range(config.replicas):
            own_log = log.with_stem(f"{log.stem}-{index + 1}") if index else log
            server = Server(config.server, own_log, config.server_variables, config.connect_timeout, to_answer)
            servers.append(stack.enter_context(contextlib.closing(server)))
        yield config.model_copy(update={"url": [server.url for server in servers], "server": None}), servers
