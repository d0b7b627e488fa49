"""Real runs that a test can watch and harm. Only processes that such a run started are ever signalled."""

import contextlib
import subprocess
import sys
import threading
from concurrent.futures import Future

import psutil
import yaml

import rlray
from rlray.store.run_folder import RunFolder
from tests.runs import metrics, running, wait_for


class Watched:
    """A run as seen through its folder. A subclass provides `ended` and `note_processes`."""

    def __init__(self, config):
        self.config = config
        self.folder = RunFolder(config.output)
        self.processes = set()

    def status(self):
        if not self.folder.is_run:
            return {"state": "starting", "step": 0, "actors": []}
        return self.folder.status.read()

    def actors(self, role):
        return [actor for actor in self.status()["actors"] if actor["role"] == role]

    def until(self, condition):
        """Waits until `condition()` is true, and returns its value. Fails if the run ends first."""

        def check():
            ended = self.ended()
            self.note_processes()
            value = condition()
            assert value or not ended, f"the run ended early: {self.status()}"
            return value

        return wait_for(check, 600, pause=0.25)  # Each look walks all processes, on cores that the run needs.

    def advance(self, steps=1):
        """Waits until the run has done that many more steps than ever before."""
        goal = len(metrics(self.config)) + steps
        self.until(lambda: self.status()["step"] >= goal and len(metrics(self.config)) >= goal)

    def signal(self, role, number):
        """Signals the first actor of a role, and returns its process and that process's descendants."""
        process = psutil.Process(self.until(lambda: self.actors(role))[0]["pid"])
        family = [process, *process.children(recursive=True)]
        process.send_signal(number)
        return family

    def note_family(self, pid):
        """Remembers a process and its descendants, so that `survivors` can find them later."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self.processes |= {psutil.Process(pid), *psutil.Process(pid).children(recursive=True)}

    def count(self, name):
        """How many of the run's live processes have this in their name."""
        own = [process for process in psutil.process_iter(["name"]) if process in self.processes]
        return sum(name in (process.info["name"] or "") for process in own)

    def survivors(self):
        return [process for process in self.processes if running(process)]


class Threaded(Watched):
    """`rlray.train` in a thread of this process, on the Ray that it is connected to."""

    def __init__(self, config):
        super().__init__(config)
        self._result = Future()
        threading.Thread(target=self._train, daemon=True).start()

    def _train(self):
        try:
            self._result.set_result(rlray.train(self.config))
        except BaseException as error:  # noqa: BLE001 - Raised again by `finish`.
            self._result.set_exception(error)

    def ended(self):
        return self._result.done()

    def note_processes(self):
        for actor in self.status()["actors"]:
            self.note_family(actor["pid"])

    def finish(self):
        self.until(self.ended)
        wait_for(lambda: not self.survivors(), 30)
        return self._result.result()


class Command(Watched):
    """The `rlray` command in a process of its own, which starts a private Ray."""

    def __init__(self, config, scratch, prefix=(), env=None, verb="train"):
        super().__init__(config)
        scratch.mkdir()
        (scratch / "config.yaml").write_text(yaml.safe_dump(config.to_dict()))
        self._log = scratch / "output.txt"
        with self._log.open("w") as log:
            command = [*prefix, sys.executable, "-m", "rlray", verb, scratch / "config.yaml"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True)

    @property
    def output(self):
        return self._log.read_text()

    def ended(self):
        return self.process.poll() is not None

    def note_processes(self):
        self.note_family(self.process.pid)

    def finish(self, status=0):
        self.until(self.ended)
        assert self.process.returncode == status, self.output
        assert self.survivors() == []
