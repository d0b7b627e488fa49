"""Injects random faults into one real run, times each recovery, and then checks that every task is accounted for.

    python -m benchmarks.chaos [--faults 50] [--seed 0]

A recovery lasts from the fault until all generators serve again and the run has passed its furthest step by more than
the groups in the buffer could have carried it. The baseline, `none`, is the same wait without a fault.
"""

import json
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
        "recovery": {"heartbeat_timeout": 10},
    }
    return Config.model_validate(settings)


def inject(run: Command, fault: str, rng: random.Random) -> psutil.Process:
    """Kills or freezes one of the run's processes, and returns it."""
    action, role = fault.split()
    driver = psutil.Process(run.process.pid)
    if role == "driver":
        victim = driver
    elif role == "server":
        (victim,) = (child for child in driver.children() if runs.running(child) and "uvicorn" in child.cmdline())
    else:
        actor = rng.choice(run.actors(role))
        victim = psutil.Process(actor["pid"])
    victim.send_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
    return victim


def wait_for_recovery(run: Command, furthest_step: int, victim: psutil.Process | None) -> None:
    victim_pid = victim.pid if victim else None

    def has_recovered() -> bool:
        status = run.status()
        if status["step"] <= furthest_step + run.config.train.max_staleness + 1:
            return False
        if victim and runs.running(victim):
            return False
        others = [actor for actor in status["actors"] if actor["pid"] != victim_pid]
        serving = [actor for actor in others if actor.get("version") is not None]
        return len(serving) == run.config.generators.count

    run.until(has_recovered)


def time_recoveries(commands: list[Command], scratch: Path, count: int, rng: random.Random) -> dict[str, list[float]]:
    """Injects `count` faults into the last command, and returns the seconds of each recovery by kind of fault.

    After a killed driver, it appends a new command that resumes the run.
    """
    wait_for_recovery(commands[-1], 0, None)
    faults = ["none"] * BASELINE_WAITS + rng.choices(list(FAULTS), list(FAULTS.values()), k=count)
    seconds = defaultdict(list)
    for number, fault in enumerate(faults, 1):
        time.sleep(rng.random())
        run = commands[-1]
        began = time.monotonic()
        furthest_step = run.status()["step"]
        victim = None if fault == "none" else inject(run, fault, rng)
        if fault == "kill driver":
            run.process.wait()
            commands.append(Command(run.config, scratch / str(number)))
        wait_for_recovery(commands[-1], furthest_step, victim)
        seconds[fault].append(time.monotonic() - began)
        print(f"{fault} at step {furthest_step}: {seconds[fault][-1]:.1f} s", flush=True)
    return seconds


def run_to_the_end(commands: list[Command], scratch: Path) -> Config:
    """Stops the last command, and resumes its run for five last steps. Returns the config of the complete run."""
    stopped = commands[-1]
    stopped.process.terminate()
    stopped.finish(status=1)
    train = stopped.config.train.model_copy(update={"steps": stopped.status()["step"] + 5})
    config = stopped.config.model_copy(update={"train": train})
    commands.append(Command(config, scratch / "last"))
    commands[-1].finish()
    return config


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        commands = [Command(make_config(scratch), scratch / "0")]
        try:
            seconds = time_recoveries(commands, scratch, arguments.faults, random.Random(arguments.seed))
            config = run_to_the_end(commands, scratch)
        except AssertionError:
            print(commands[-1].output[-5000:])
            raise
        finally:
            commands[-1].process.kill()

        runs.assert_accounted(config)
        steps = config.train.steps
        assert sorted(row["step"] for row in runs.metrics(config, "eval")) == [*range(0, steps, EVAL_EVERY), steps]
        for command in commands:
            assert not command.survivors()

    summary = {
        fault: {"count": len(values), "median_s": round(statistics.median(values), 1), "max_s": round(max(values), 1)}
        for fault, values in sorted(seconds.items())
    }
    print(json.dumps({"steps": steps, "all_accounted_for": True, "recovery": summary}, indent=1))


if __name__ == "__main__":
    main()
