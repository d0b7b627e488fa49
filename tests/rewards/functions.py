"""Reward functions for the tests. A row's columns make them misbehave on purpose."""

import json
import os
import signal
import time
from pathlib import Path


def ascii_share(completion_ids, **columns):
    """Differs within nearly every group of a random model."""
    print("Printing must do no harm.")
    if any(columns.get("broken", ())):
        raise KeyError("this row is broken")
    if any(columns.get("unscored", ())):
        return [None] * len(completion_ids)
    if any(columns.get("flat", ())):
        return [0.35] * len(completion_ids)
    if log := columns.get("log", [None])[0]:
        with Path(log).open("a") as file:
            print(columns["prompts"][0], file=file)
    if (gate := columns.get("gate", [None])[0]) and Path(gate).exists():
        time.sleep(0.4)
    time.sleep(columns.get("sleep", [0])[0] or 0)
    return [sum(id < 97 for id in ids) / len(ids) + ids[0] * 1e-4 for ids in completion_ids]


def always_raises(completions, **columns):
    return [1 / 0 for _ in completions]


def echo(log_extra, log_metric, trainer_state, **arguments):
    count = len(arguments["completions"])
    log_extra("arguments", [json.dumps(arguments | vars(trainer_state))] * count)
    log_metric("calls", 1)
    return [1.0, None, float("nan"), True][:count]


async def scripted(completions):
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
    return json.loads(completions[0])
