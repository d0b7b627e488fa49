"""Environments and rewards of which one task is bad. The option or the column `fault` says how."""

import datetime
import os
import sys

from rlray import History, Message, Outcome, user


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


OUTCOMES = {
    "half an emoji": lambda: Outcome([user("Look: \ud83d")]),
    "a file name that is not UTF-8": lambda: Outcome([user(os.fsdecode(b"caf\xe9.txt"))]),
    "half an emoji that the model never reads": lambda: Outcome([Message("user", "a", extra={"note": "\ud83d"})]),
    "a datetime": lambda: Outcome([Message("user", "a", extra={"at": datetime.datetime(2026, 1, 1)})]),
    "deep nesting": lambda: Outcome([Message("user", "a", extra={"tree": nested(600)})]),
    "nesting that only a later copy would fail on": lambda: Outcome([Message("user", "a", extra={"a": nested(150)})]),
    "a deep observation": lambda: Outcome(done=True, observation={"tree": nested(2000)}),
    "a huge int": lambda: Outcome(reward=10**400, done=True),
    "the lowest float": lambda: Outcome(reward=-sys.float_info.max, done=True),
    "two rewards that overflow": lambda: Outcome([user("a")], reward=sys.float_info.max),
    "a crash": lambda: os._exit(1),
    "a huge observation": lambda: Outcome([user("word " * (2**26 // 5))]),
    "a secret": lambda: Outcome([user(f"GET /?key={os.environ['JUDGE_KEY']} failed")]),
}


class OneBadTask:
    def __init__(self, fault, task_id=None):
        self.fault = fault
        self.task_id = task_id

    def reset(self, task):
        self.is_bad = self.task_id in (None, task.id)
        return History([user("Go.")])

    def step(self, reply):
        if self.is_bad:
            return OUTCOMES[self.fault]()
        return Outcome(reward=len(reply.content) % 3, done=True)


def judge(completions, key, fails=True, log_extra=None, **columns):
    if fails:
        raise ConnectionError(f"https://judge.example/score?key={key} refused")
    log_extra("key", [key] * len(completions))
    return [float(key == os.environ["JUDGE_KEY"])] * len(completions)


def logs_extremes(completions, log_metric, **columns):
    log_metric("extreme", sys.float_info.max)
    return [{"reward": index, "part": sys.float_info.max} for index in range(len(completions))]


def judge_of_rows(completions, fails, key, **columns):
    print(f"Judging with {key}", file=sys.stderr, flush=True)
    if fails[0]:
        raise ConnectionError(f"https://judge.example/score?key={key} refused")
    return [len(completion) for completion in completions]
