"""Tool functions for the tests. Some inject faults."""

import asyncio
import os
import time
from typing import Literal

from pydantic import BaseModel


class Place(BaseModel):
    title: str
    near: "Place | None" = None


def add(a: int, b: int = 1) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    print("This is no part of the result.")
    return a + b


async def visit(place: Place, by: Literal["foot", "rail"] = "foot") -> dict:
    await asyncio.sleep(0)
    return {"at": place.title, "by": by}


def fault(kind: str) -> str:
    if kind == "hang":
        time.sleep(60)
    if kind == "exit":
        os._exit(3)
    if kind == "offline":
        raise ConnectionRefusedError("the index is down")
    if kind == "long":
        return "start" + "\ud800" * 1000 + "end"
    raise KeyError(kind)


def by_position(a, /):
    return a


def opaque(loop: asyncio.Lock):
    return loop


def message_count(episodes, **kwargs):
    return [float(len(episode["messages"])) for episode in episodes]
