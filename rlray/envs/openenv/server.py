"""Launches the servers of `env.server` on loopback, each in a virtual environment of its own, and watches them."""

import contextlib
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from rlray.config import Config, OneEnv, OpenEnvConfig, members, with_members
from rlray.config.paths import SAMPLES
from rlray.envs.openenv.install import inherited_variables, last_lines, server_python
from rlray.envs.openenv.web import RefusedError, fetch, fetch_action_schema
from rlray.errors import RunError, UserError
from rlray.host import Tether
from rlray.tasks.mix import naming_the_env

_ports_given: set[int] = set()


def server_folder(server: str) -> Path:
    """Returns the folder that `env.server` names: one with an `openenv.yaml`, or else a shipped sample's."""
    if Path(server, "openenv.yaml").is_file():  # In a job, a folder is named relative to the working folder.
        return Path(server)
    samples = {path.parent.name: path.parent for path in sorted(SAMPLES.glob("*/openenv.yaml"))}
    if server in samples:
        return samples[server]
    problem = f"env.server: {server} is no folder with an openenv.yaml, nor a sample ({', '.join(samples)})"
    if server.startswith("OpenEnv/"):
        problem += ". Run: git clone https://github.com/meta-pytorch/OpenEnv"
    raise UserError(problem)


def _free_port() -> int:
    """Returns a free port, and never the same one twice: a replica that is starting has not bound its own yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


class _HealthMonitor(threading.Thread):
    """Polls a server's `/health`, and sets `frozen` when that has gone unanswered for too long."""

    def __init__(self, url: str, start_timeout: float, answer_timeout: float) -> None:
        super().__init__(daemon=True)
        self.frozen = False
        self.timeout = start_timeout
        """The silence that is tolerated: `start_timeout` until the first answer, and then `answer_timeout`."""
        self._url = url
        self._answer_timeout = answer_timeout
        self._silent_seconds = 0.0
        self._cancelled = threading.Event()
        self.start()

    def note_answer(self) -> None:
        self._silent_seconds = 0.0
        self.timeout = self._answer_timeout

    def cancel(self) -> None:
        self._cancelled.set()

    def run(self) -> None:
        interval = min(2, self._answer_timeout / 4)
        request_timeout = interval * 2
        while not self.frozen and not self._cancelled.wait(interval):
            began = time.monotonic()
            try:
                with contextlib.suppress(RefusedError):
                    fetch(self._url, "/health", {}, timeout=request_timeout)
            except ConnectionError:
                # Capped, so that a pause of this entire machine does not count against the server.
                self._silent_seconds += interval + min(time.monotonic() - began, request_timeout)
                self.frozen = self._silent_seconds > self.timeout
            else:
                self.note_answer()


class Server:
    """A server process that keeps its address when it is started again."""

    def __init__(
        self,
        server: str,
        log: Path,
        variables: Mapping[str, str] = {},
        start_timeout: float = 120,
        answer_timeout: float = 60,
    ) -> None:
        self._folder = server_folder(server)
        self._log = log
        self._variables = dict(variables)
        self._start_timeout = start_timeout
        self._answer_timeout = answer_timeout
        try:
            app = yaml.safe_load((self._folder / "openenv.yaml").read_bytes())["app"]
        except (yaml.YAMLError, KeyError, TypeError):
            raise UserError(f"env.server: {self._folder}/openenv.yaml should say `app: module:name`") from None
        self._command = [str(server_python(self._folder)), "-m", "uvicorn", str(app), "--log-level", "warning"]
        self._port = _free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.start()

    def start(self) -> None:
        """Starts the process, without waiting for it to answer."""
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
        self._health = _HealthMonitor(self.url, self._start_timeout, self._answer_timeout)

    def failure(self) -> str | None:
        """Says how the process ended or froze. Returns None while it is well."""
        status = self.process.poll()
        if status is not None:
            last_line = last_lines(self._log.read_text(errors="replace"), 1)
            return f"it ended with status {status}. The last line of {self._log}: {last_line or '(none)'}"
        if self._health.frozen:
            return f"it has not answered for {self._health.timeout:g} s"
        return None

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + self._start_timeout
        while True:
            failure = self.failure()
            if failure:
                raise UserError(f"env.server did not start: {failure}")
            try:
                fetch_action_schema(self.url, {})
            except ConnectionError as error:
                if time.monotonic() > deadline:
                    message = f"{error}, {self._start_timeout:g} s after its launch (env.connect_timeout)"
                    raise RunError(message) from None
                time.sleep(0.2)
            else:
                self._health.note_answer()
                return

    def close(self) -> None:
        self._health.cancel()
        self._tether.kill()
        self.process.wait()


@contextlib.contextmanager
def launch_servers(config: OpenEnvConfig, log: Path) -> Iterator[tuple[OpenEnvConfig, list[Server]]]:
    """Starts the replicas of one `env.server`, if it is set, without waiting until they are up.

    Yields the section with their addresses as its `url`, and the replicas. The first replica writes to `log`, and the
    others to numbered files beside it.
    """
    if not config.server:
        yield config, []
        return
    # A frozen server must be found while the episodes that wait for it still have time.
    answer_timeout = min(config.step_timeout, config.connect_timeout / 2)
    with contextlib.ExitStack() as stack:
        servers = []
        for index in range(config.replicas):
            replica_log = log.with_stem(f"{log.stem}-{index + 1}") if index else log
            server = Server(config.server, replica_log, config.server_variables, config.connect_timeout, answer_timeout)
            stack.callback(server.close)
            servers.append(server)
        urls = [server.url for server in servers]
        yield config.model_copy(update={"url": urls, "server": None}), servers


@contextlib.contextmanager
def run_servers(config: Config, logs: Path, log_prefix: str = "") -> Iterator[tuple[Config, list[Server]]]:
    """Starts the servers of all of a run's environments, without waiting until they are up.

    Yields the config with their addresses, and the servers.
    """
    sections: dict[str, OneEnv] = {}
    servers = []
    with contextlib.ExitStack() as stack:
        for name, env in members(config.env).items():
            if env.type != "openenv":
                continue
            log = logs / (f"{log_prefix}{name}.server.log" if name else f"{log_prefix}server.log")
            with naming_the_env(name):
                sections[name], replicas = stack.enter_context(launch_servers(env, log))
            servers += replicas
        yield config.model_copy(update={"env": with_members(config.env, sections)}), servers


def with_addresses(config: Config, launched: Config) -> Config:
    """Returns `config` with the addresses that `run_servers` gave to `launched`, in place of each `env.server`."""
    sections: dict[str, OneEnv] = {}
    for name, env in members(launched.env).items():
        if env.type == "openenv":
            sections[name] = members(config.env)[name].model_copy(update={"url": env.url, "server": None})
    return config.model_copy(update={"env": with_members(config.env, sections)})
