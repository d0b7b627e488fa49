"""Reward functions for the tests. A row's columns make them misbehave on purpose."""

import asyncio
import json
import os
import signal
import time
from pathlib import Path


def ascii_share(completion_ids, **columns):
    """A reward that differs within nearly every group of a random model."""
    print("Printing must do no harm.")
    if any(columns.get("broken", ())):
        raise KeyError("this row is broken")
    if any(columns.get("unscored", ())):
        return [None] * len(completion_ids)
    if any(columns.get("flat", ())):
        return [0.35] * len(completion_ids)

    log = _first_value(columns, "log")
    if log:
        with Path(log).open("a") as file:
            print(columns["prompts"][0], file=file)
    gate = _first_value(columns, "gate")
    if gate and Path(gate).exists():
        # It is much slower near the end, so that a long run outlasts any restart.
        state = columns["trainer_state"]
        near_the_end = state.global_step > max(20, state.max_steps - 12)
        time.sleep(4 if near_the_end else 0.4)
    time.sleep(_first_value(columns, "sleep") or 0)

    rewards = []
    for ids in completion_ids:
        share = sum(token_id < 97 for token_id in ids) / len(ids)
        rewards.append(share + ids[0] * 1e-4)
    return rewards


def _first_value(columns, name):
    return columns[name][0] if name in columns else None


def always_raises(completions, **columns):
    return [1 / 0 for _ in completions]


def echo(log_extra, log_metric, trainer_state, **arguments):
    """Logs everything that it is given, and returns each kind of value that a reward may."""
    count = len(arguments["completions"])
    log_extra("arguments", [json.dumps(arguments | vars(trainer_state))] * count)
    log_metric("calls", 1)
    return [1.0, None, float("nan"), True][:count]


def scripted(completions):
    """Does what the first completion names, or else returns that completion read as JSON."""
    match completions[0]:
        case "loop":
            while True:
                pass
        case "exit":
            os._exit(3)
        case "alarm":
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.alarm(0)
            return [1.0]
        case "pid":
            return [os.getpid()]
        case "own loop":
            return asyncio.run(asyncio.sleep(0, [1.0]))
    return json.loads(completions[0])


async def awaited(completions):
    """`scripted` as an async function. The completion `wait` makes it wait for ever."""
    await asyncio.sleep(999 if completions[0] == "wait" else 0.01)
    return scripted(completions)


def given(completions, values):
    """Returns its option."""
    return values


def from_column(column, **columns):
    """Returns the list of rewards that the task holds in a column."""
    return columns[column][0]


def looks_up(completions, **columns):
    """Reads a column that its signature does not name."""
    return [float(len(value)) for value in columns["solution"]]


def witness(prompts, completions, completion_ids, episodes, log_extra):
    """Logs its arguments as extras."""
    log_extra("prompt", prompts)
    log_extra("completion", completions)
    log_extra("ids", completion_ids)
    log_extra("episode", episodes)
    return [1.0] * len(completions)


class Judge:
    """Stands in for a remote model that refuses its first calls, and answers only once `quorum` are under way."""

    def __init__(self, failures=0, quorum=1):
        self.failures = failures
        self.quorum = asyncio.Barrier(quorum)
        self.calls = 0
        self.busy = 0
        self.peak = 0

    async def __call__(self, completions):
        self.calls += 1
        if self.calls <= self.failures:
            raise ConnectionError("429 Too Many Requests")
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        await self.quorum.wait()
        await asyncio.sleep(0.05)
        self.busy -= 1
        return [{"reward": 1.0, "calls": self.calls, "peak": self.peak}] * len(completions)
