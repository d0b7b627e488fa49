"""A real Ray cluster of several nodes on this machine, each in a network namespace of its own.

The head's namespace holds the bridge and has no way out. Only processes started here are ever signalled.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil

from rlray.cluster.local import private_home
from tests.runs import running, wait_for

ROOT = Path(__file__).parents[2]
HEAD = "10.77.0.1"
PORT = 6379
DASHBOARD = f"http://{HEAD}:8265"
# With these, Ray misses a node within seconds. Its defaults take half a minute, and a minute to give up on the head.
FAST_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 20_000,
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 4000,
    "health_check_failure_threshold": 4,
}


class Host:
    """A process that holds namespaces open. With a pid namespace, its death takes all of the host's processes."""

    def __init__(self, prefix, address):
        self.address = address
        command = [*prefix, "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)

        def first_process():
            descendants = psutil.Process(self._holder.pid).children(recursive=True)
            return [process for process in descendants if process.name() == "cat"]

        (self.init,) = wait_for(first_process, 30)
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        self.network = ["nsenter", "-t", str(self.init.pid), *user, "--net"]
        self.enter = [*self.network, "--mount", "--pid"]

    def shell(self, script):
        """Runs a script in the host's network namespace."""
        subprocess.run([*self.network, "sh", "-ec", script], check=True)

    def hide(self, folder):
        """Covers a folder with an empty one, for this host alone."""
        subprocess.run([*self.enter, "mount", "-t", "tmpfs", "tmpfs", folder], check=True)

    def processes(self, name):
        """The host's live processes that have this in their command line."""
        namespace = os.readlink(f"/proc/{self.init.pid}/ns/pid")
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                on_this_host = os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
                if on_this_host and name in " ".join(process.cmdline()) and running(process):
                    found.append(process)
        return found

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.init.kill()
        self._holder.communicate()


@contextlib.contextmanager
def head_node(hidden):
    """Yields a cluster that has only its head, which offers no CPUs. No node will see the folder `hidden`."""
    with private_home() as home, contextlib.closing(Cluster(home, hidden)) as cluster:
        cluster.start_head()
        yield cluster


class Cluster:
    def __init__(self, home, hidden):
        """`home` must come from `private_home`, or the head would ask for cloud metadata."""
        self.home = home
        self.hosts = []
        self._hidden = hidden
        self._children = []
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "AWS_"))}
        self.client_env = inherited | {"RAY_AUTH_TOKEN": secrets.token_hex(16), "PYTHONPATH": str(ROOT)}
        self.env = self.client_env | {
            "HOME": str(self.home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": str(self.home),
        }

    def make_head(self):
        """Makes the head's machine, without Ray."""
        self.head = Host(["unshare", "--map-root-user"] if os.geteuid() else ["unshare"], HEAD)
        self.head.shell(
            f"ip link set lo up; ip link add hub type bridge; ip addr add {HEAD}/24 dev hub; ip link set hub up"
        )
        self.hosts.append(self.head)

    def start_head(self):
        self.make_head()
        options = ["--head", f"--port={PORT}", f"--dashboard-host={HEAD}", "--num-cpus=0"]
        self._start(self.head, [*options, f"--system-config={json.dumps(FAST_HEALTH_CHECKS)}"])

    def make_worker(self):
        """Makes a machine on the head's network, without Ray."""
        index = len(self.hosts) + 1
        host = Host([*self.head.network, "unshare"], f"10.77.0.{index}")
        host.link = f"link{index}"
        self.head.shell(
            f"ip link add {host.link} type veth peer eth0 netns {host.init.pid}; ip link set {host.link} master hub up"
        )
        host.shell(f"ip link set lo up; ip addr add {host.address}/24 dev eth0; ip link set eth0 up")
        self.hosts.append(host)
        return host

    def add(self, *options, hide=None):
        """Starts a worker node with these options of `ray start`. It does not see the folder `hide`."""
        host = self.make_worker()
        self._start(host, [f"--address={HEAD}:{PORT}", "--num-cpus=1", *options], hide)
        return host

    def _start(self, host, options, hide=None):
        host.hide(self._hidden)
        if hide:
            host.hide(hide)
        if host is not self.head:
            # Each node unpacks a job's files anew. In a folder that all see, it would take them from under the others.
            unpacked = self.home / "ray/session_latest/runtime_resources"
            unpacked.mkdir(exist_ok=True)
            host.hide(unpacked)
        folder = self.home / f"node-{len(self.hosts)}"
        folder.mkdir()
        command = ["ray", "start", f"--node-ip-address={host.address}", "--object-store-memory=200000000", *options]
        with (folder / "start.log").open("w") as log:
            started = subprocess.run([*host.enter, "env", "-C", folder, *command], env=self.env, stdout=log, stderr=log)
        assert started.returncode == 0, (folder / "start.log").read_text()

    def set_link(self, host, state):
        self.head.shell(f"ip link set {host.link} {state}")

    def start(self, *arguments, cwd, attached=False, **variables):
        """Starts Python beside the head, where it sees the hidden folder too. With `attached`, it has RAY_ADDRESS."""
        env = self.env | {"RAY_ADDRESS": f"{HEAD}:{PORT}"} if attached else self.client_env
        env = env | variables
        command = [*self.head.network, sys.executable, *map(str, arguments)]
        child = subprocess.Popen(command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self._children.append(child)
        return child

    def run(self, *arguments, status=0, **options):
        """Runs Python as `start` does, checks its exit status, and returns its output."""
        child = self.start(*arguments, **options)
        output = child.communicate(timeout=600)[0]
        assert child.returncode == status, output
        return output

    def close(self):
        for child in self._children:
            child.kill()
            child.communicate()
        for host in reversed(self.hosts):
            host.kill()
