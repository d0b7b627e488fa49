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
    """Each step earns the number in its reply, until the total is `goal`. Each `close` adds an x to `close_log`."""

    def __init__(self, goal=11, fault=None, close_log=None, lucky=False):
        self.goal = goal
        self.fault = fault
        self.close_log = close_log
        self.lucky = lucky
        """Ignores the seed, so that the episodes of a group begin differently."""
        self.total = 0

    def opening(self, task):
        task.payload["touched"] = True
        name = random.random() if self.lucky else task.payload.get("name", task.seed)
        return History([user(f"Count {name}")])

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
        if self.close_log:
            with Path(self.close_log).open("a") as file:
                file.write("x")


class PlainCount(Count):
    """Count with plain methods in place of async ones."""

    reset = Count.opening
    step = Count.answer


class WaitsForThree(PlainCount):
    """Its step blocks until three episodes are in it."""

    barrier = threading.Barrier(3, timeout=30)

    def step(self, reply):
        self.barrier.wait()
        return Outcome(reward=1, done=True)


class HalfAsync(Count):
    step = Count.answer


class Stepless(Env):
    async def reset(self, task):
        return History()


class Corridor:
    """A Gymnasium-style environment. With `old` it has Gym's interface, without `truncated`."""

    def __init__(self, limit=9, old=False):
        self.limit = limit
        self.old = old
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        self.left = (options or {}).get("length", 2)
        return f"Corridor {seed}" if self.old else (f"Corridor {seed}", {})

    def step(self, action):
        self.steps += 1
        if action == "go":
            self.left -= 1
        arrived = self.left == 0
        observation = {"left": self.left}
        info = {"steps": self.steps}
        if self.old:
            return observation, float(arrived), arrived, info
        return observation, float(arrived), arrived, self.steps >= self.limit, info


async def compacting(task, llm):
    """Two turns, two sub-agents at once, a summary in place of the history, and two more turns."""
    messages = [{"role": "user", "content": task.prompt}]
    messages += [await llm.chat(messages), user("Go on.")]
    second = await llm.chat(messages)
    helpers = await asyncio.gather(*(llm.chat(f"Help {n}: {second.content}") for n in range(2)))
    messages = [user(f"Summary: {helpers[0].content}{helpers[1].content}"), second, user("Well?")]
    messages += [await llm.chat(messages), user("Finally?")]
    last = await llm.chat(messages)
    return {"reward": ascii_share(last.content + second.content), "length": len(messages)}


async def asking(task, llm, returns=None, calls=1, fault=None):
    for number in range(calls):
        await llm.chat(f"Say {number}")
    misbehave(fault)
    return returns


async def concurrent(task, llm):
    """Makes five calls at once. Its reward is -1 if the last one met a limit."""
    replies = await asyncio.gather(*(llm.chat("Say") for _ in range(5)), return_exceptions=True)
    return -1 if isinstance(replies[-1], LimitError) else 1


async def overflowing(task, llm):
    """Overflows the context inside a TaskGroup, and does not catch the error."""
    await llm.chat("short")
    async with asyncio.TaskGroup() as group:
        group.create_task(llm.chat("x" * 600))


async def swallowing(task, llm):
    """Ignores a failure of its second call."""
    await llm.chat("one")
    with contextlib.suppress(Exception):
        await llm.chat("two")
    return 0


async def hasty(task, llm):
    """Returns while one of its two calls is still in progress."""
    calls = [asyncio.ensure_future(llm.chat(text)) for text in ("one", "two")]
    await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    return 1


async def using_tools(task, llm):
    messages = [user("Add.")]
    while True:
        reply = await llm.chat(messages, llm.tools)
        if not reply.tool_calls:
            return float(messages[-1].content)
        messages.append(reply)
        messages += await llm.call_tools(reply)


def answer_length(prompts, completions):
    """A reward function: the length of the last reply, with the number of messages in the prompt as a named part."""
    return [
        {"reward": len(completion[-1]["content"]), "prompt_messages": len(prompt)}
        for prompt, completion in zip(prompts, completions, strict=True)
    ]


class ReusesItsInfo:
    """A Gym environment that returns the same dict at every step, with a NumPy number in it."""

    def reset(self, seed):
        self.info = {"score": np.float32(0)}
        return "Go.", self.info

    def step(self, action):
        self.info["score"] += 1
        return "On.", 0.0, self.info["score"] == 3, False, self.info
