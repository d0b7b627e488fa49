"""Injects random faults into one real run, times each recovery, and then checks that every task is accounted for.

    python -m benchmarks.chaos [--faults 150] [--seed 0]

The learner has two ranks. A fault comes alone, together with another, during the recovery from another, or while a
version is being published or a checkpoint written in the background.

A recovery lasts from the fault until all generators serve again and the run has passed its furthest step by more than
the groups in the buffer could have carried it. The baseline, `none`, is the same wait without a fault.
"""

import contextlib
import json
import os
import random
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.common import make_parser
from rlray import Config
from tests import runs
from tests.runs import wait_for
from tests.system.drivers import Command
from tests.tiny import make_model

# Each kind of fault, with its relative frequency.
FAULTS = {
    "kill generator": 3,
    "kill learner": 2,
    "kill buffer": 2,
    "kill server": 2,
    "kill driver": 1,
    "freeze generator": 1,
    "freeze learner": 1,
    "freeze buffer": 1,
}
# When a fault comes, with the relative frequency of that.
OCCASIONS = {"alone": 4, "in a pair": 2, "during a recovery": 2, "during a publish": 1, "during a checkpoint": 1}
KILLS_OF_THE_CORE = ["kill learner", "kill buffer", "kill driver"]
TRAPS = Path(__file__).with_name("traps")
BASELINE_WAITS = 5
EVAL_EVERY = 10


def make_config(scratch: Path) -> Config:
    settings = {
        "model": make_model(scratch / "model"),
        "output": scratch / "run",
        "env": {"server": str(runs.GAMES), "reset": {"delay": 0.3}},
        "sampling": {"max_tokens": 4},
        "train": {"steps": 10**6, "groups_per_step": 2, "group_size": 4, "lr": 1e-4},
        "eval": {"every": EVAL_EVERY, "tasks": 2},
        "checkpoint": {"every": 5},
        "generators": {"count": 2},
        "learner": {"workers": 2},
        "recovery": {"heartbeat_timeout": 10},
    }
    return Config.model_validate(settings)


class Chaos:
    """A run, and all the commands that have driven it."""

    def __init__(self, scratch: Path, rng: random.Random) -> None:
        self.scratch = scratch
        self.rng = rng
        self.commands: list[Command] = []
        self.faults = 0
        self._victims: list[psutil.Process] = []
        self.start(make_config(scratch))

    @property
    def run(self) -> Command:
        return self.commands[-1]

    def start(self, config: Config) -> None:
        path = os.pathsep.join([str(TRAPS), os.environ.get("PYTHONPATH", "")])
        variables = os.environ | {"PYTHONPATH": path, "CHAOS_TRAPS": str(self.scratch)}
        self.commands.append(Command(config, self.scratch / str(len(self.commands)), env=variables))

    def strike(self, occasion: str) -> str:
        """Injects the faults of one occasion, and returns the name under which its recovery is counted."""
        first, second = self.rng.choices(list(FAULTS), list(FAULTS.values()), k=2)
        if occasion in ("during a publish", "during a checkpoint"):
            (self.scratch / occasion.split()[-1]).touch()
            wait_for((self.scratch / "sprung").exists)
            (self.scratch / "sprung").unlink()
            first = self.rng.choice(KILLS_OF_THE_CORE)
        self._inject(first)
        if occasion == "during a recovery":
            time.sleep(self.rng.uniform(1, 8))
        if occasion in ("in a pair", "during a recovery"):
            self._inject(second)
        return first if occasion == "alone" else occasion

    def _inject(self, fault: str) -> None:
        """Kills or freezes one of the run's processes, if it has one of that role just now."""
        action, role = fault.split()
        candidates = self._processes(role)
        if not candidates:
            return
        victim = self.rng.choice(candidates)
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
            self._victims.append(victim)
            self.faults += 1
        if role == "driver":
            self.run.process.wait()
            self.start(self.run.config)

    def _processes(self, role: str) -> list[psutil.Process]:
        """Only descendants of the driver: a process id in the status may be out of date."""
        self.run.note_processes()
        driver = psutil.Process(self.run.process.pid)
        if role == "driver":
            return [driver]
        pids = {actor["pid"] for actor in self.run.actors(role)}
        found = []
        for process in driver.children(recursive=role != "server"):
            with contextlib.suppress(psutil.NoSuchProcess):
                has_role = "uvicorn" in process.cmdline() if role == "server" else process.pid in pids
                if has_role and process not in self._victims:
                    found.append(process)
        return found

    def wait_for_recovery(self, furthest_step: int) -> None:
        victim_pids = {victim.pid for victim in self._victims}

        def has_recovered() -> bool:
            status = self.run.status()
            if status["step"] <= furthest_step + self.run.config.train.max_staleness + 1:
                return False
            if any(map(runs.running, self._victims)):
                return False
            others = [actor for actor in status["actors"] if actor["pid"] not in victim_pids]
            serving = [actor for actor in others if actor.get("version") is not None]
            return len(serving) == self.run.config.generators.count

        self.run.until(has_recovered)
        self._victims = []

    def run_to_the_end(self) -> Config:
        """Stops the run, and resumes it for five last steps. Returns the config of the complete run."""
        self.run.process.terminate()
        self.run.finish(status=1)
        train = self.run.config.train.model_copy(update={"steps": self.run.status()["step"] + 5})
        self.start(self.run.config.model_copy(update={"train": train}))
        self.run.finish()
        return self.run.config


def time_recoveries(chaos: Chaos, faults: int) -> dict[str, list[float]]:
    """Injects at least that many faults, and returns the seconds of each recovery by its kind."""
    chaos.wait_for_recovery(0)
    seconds: dict[str, list[float]] = defaultdict(list)
    while chaos.faults < faults:
        time.sleep(chaos.rng.random())
        began = time.monotonic()
        kind = "none"
        step = chaos.run.status()["step"]
        if len(seconds["none"]) == BASELINE_WAITS:
            (occasion,) = chaos.rng.choices(list(OCCASIONS), list(OCCASIONS.values()))
            kind = chaos.strike(occasion)
        chaos.wait_for_recovery(max(step, chaos.run.status()["step"]))
        seconds[kind].append(time.monotonic() - began)
        print(f"{chaos.faults} faults; {kind} at step {step}: {seconds[kind][-1]:.1f} s", flush=True)
    return seconds


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--faults", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        chaos = Chaos(Path(name), random.Random(arguments.seed))
        try:
            seconds = time_recoveries(chaos, arguments.faults)
            config = chaos.run_to_the_end()
        except AssertionError:
            print(chaos.run.output[-5000:])
            raise
        finally:
            chaos.run.process.kill()

        runs.assert_accounted(config)
        steps = config.train.steps
        assert sorted(row["step"] for row in runs.metrics(config, "eval")) == [*range(0, steps, EVAL_EVERY), steps]
        for command in chaos.commands:
            assert not command.survivors()

    summary = {
        fault: {"count": len(values), "median_s": round(statistics.median(values), 1), "max_s": round(max(values), 1)}
        for fault, values in sorted(seconds.items())
    }
    print(
        json.dumps({"faults": chaos.faults, "steps": steps, "all_accounted_for": True, "recovery": summary}, indent=1)
    )


if __name__ == "__main__":
    main()
