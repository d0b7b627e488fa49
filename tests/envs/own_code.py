"""Environments and agents as users write them. Some are faulty on purpose."""

import asyncio
import contextlib
import random
import sys
import threading
import time
from pathlib import Path

import numpy as np

from rlray import Env, History, LimitError, Outcome, user

LOOPS = set()


def ascii_share(text):
    return sum(map(str.isascii, text)) / max(1, len(text))


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def misbehave(fault):
    if fault == "raise":
        raise KeyError("broken")
    if fault == "exit":
        sys.exit(3)
    while fault == "spin":
        with contextlib.suppress(Exception):
            time.sleep(0.01)
    if fault == "block":
        threading.Event().wait(30)


class Count(Env):
    """Each step earns its number. It ends at `goal`."""

    def __init__(self, goal=11, fault=None, closed=None, lucky=False):
        self.goal, self.fault, self.closed, self.lucky, self.total = goal, fault, closed, lucky, 0

    def opening(self, task):
        task.payload["touched"] = True
        return History([user(f"Count {random.random() if self.lucky else task.payload.get('name', task.seed)}")])

    def answer(self, reply):
        misbehave(self.fault)
        amount = int(reply.content) if reply.content.isdecimal() else ascii_share(reply.content)
        self.total += amount
        if self.fault == "tuple":
            return "text", 1.0, True
        reward = float("nan") if self.fault == "nan" else amount
        return Outcome([user(f"At {self.total:.0f}")], reward, self.total >= self.goal, {"total": self.total})

    async def reset(self, task):
        if self.fault == "remember":
            LOOPS.add(asyncio.get_running_loop())
            return History([user(f"{len(LOOPS)} loops")])
        return self.opening(task)

    async def step(self, reply):
        if self.fault == "wait":
            await asyncio.Event().wait()
        return self.answer(reply)

    def close(self):
        if self.closed:
            with Path(self.closed).open("a") as file:
                file.write("x")


class PlainCount(Count):
    reset, step = Count.opening, Count.answer


class Rendezvous(PlainCount):
    """Its step blocks until three episodes are in it."""

    barrier = threading.Barrier(3, timeout=30)

    def step(self, reply):
        self.barrier.wait()
        return Outcome(reward=1, done=True)


class Half(Count):
    step = Count.answer


class Stepless(Env):
    async def reset(self, task):
        return History()


class Corridor:
    """Gymnasium's interface. `old` gives the one without `truncated`."""

    def __init__(self, limit=9, old=False):
        self.limit, self.old, self.steps = limit, old, 0

    def reset(self, *, seed=None, options=None):
        self.left = (options or {}).get("length", 2)
        return f"Corridor {seed}" if self.old else (f"Corridor {seed}", {})

    def step(self, action):
        self.steps += 1
        self.left -= action == "go"
        ends = [not self.left] if self.old else [not self.left, self.steps >= self.limit]
        return {"left": self.left}, float(not self.left), *ends, {"steps": self.steps}


async def compacting(task, llm):
    """Two turns, two sub-agents at once, a summary in place of the history, and two more turns."""
    messages = [{"role": "user", "content": task.prompt}]
    messages += [await llm.chat(messages), user("Go on.")]
    second = await llm.chat(messages)
    helpers = await asyncio.gather(*(llm.chat(f"Help {n}: {second.content}") for n in range(2)))
    messages = [user(f"Summary: {helpers[0].content}{helpers[1].content}"), second, user("Well?")]
    messages += [await llm.chat(messages), user("Finally?")]
    share = ascii_share((await llm.chat(messages)).content + second.content)
    return {"reward": share, "length": len(messages)}


async def asking(task, llm, returns=None, calls=1, fault=None):
    for number in range(calls):
        await llm.chat(f"Say {number}")
    misbehave(fault)
    return returns


async def sharing(task, llm):
    replies = await asyncio.gather(*(llm.chat("Say") for _ in range(5)), return_exceptions=True)
    return -1 if isinstance(replies[-1], LimitError) else 1


async def overflowing(task, llm):
    await llm.chat("short")
    async with asyncio.TaskGroup() as group:
        group.create_task(llm.chat("x" * 600))


async def swallowing(task, llm):
    await llm.chat("one")
    with contextlib.suppress(Exception):
        await llm.chat("two")
    return 0


async def hasty(task, llm):
    calls = [asyncio.ensure_future(llm.chat(text)) for text in ("one", "two")]
    await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    return 1


async def using_tools(task, llm):
    messages = [user("Add.")]
    while (reply := await llm.chat(messages, llm.tools)).tool_calls:
        messages += [reply, *await llm.call_tools(reply)]
    return float(messages[-1].content)


def opening_and_answer(prompts, completions):
    """A reward function."""
    return [{"reward": len(c[-1]["content"]), "asked": len(p)} for p, c in zip(prompts, completions, strict=True)]


class Reusing:
    """A Gym environment that hands out the same dict at every step, with a NumPy number in it."""

    def reset(self, seed):
        self.info = {"score": np.float32(0)}
        return "Go.", self.info

    def step(self, action):
        self.info["score"] += 1
        return "On.", 0.0, self.info["score"] == 3, False, self.info
