"""Both ends of each transport within one process. The broadcast is real gloo; only Ray's calls are stood in for."""

import asyncio
import concurrent.futures

from rlray.weights.broadcast import BroadcastReceiver, BroadcastSender
from rlray.weights.object_store import StoreReceiver, StoreSender


class OtherNodes:
    """An object store as one of several nodes sees it. Values are read-only, as in shared memory."""

    def __init__(self, node):
        self.node, self.fetched = node, []

    def spans_nodes(self):
        return True

    def put(self, value):
        if hasattr(value, "entries"):
            value.data.flags.writeable = False
        return value

    async def get(self, handle):
        self.fetched.append(handle)
        return handle


class Listeners:
    def __init__(self, timeout=60):
        self._loop, self.receivers, self.absent = asyncio.get_running_loop(), {}, set()
        fallback = StoreSender(OtherNodes("learner"), deltas=False)
        self.sender = BroadcastSender(self, fallback, "127.0.0.1", "cpu", timeout)

    def add(self, name):
        fallback = StoreReceiver(OtherNodes(name), deltas=False)
        self.receivers[name] = BroadcastReceiver(name, fallback, "127.0.0.1", "cpu")
        return self.receivers[name]

    def names(self):
        return set(self.receivers)

    def roll_call(self, timeout):
        return self.names()

    def invite(self, ticket):
        self.ticket = ticket
        self._attending = {
            name: asyncio.run_coroutine_threadsafe(self.receivers[name].attend(ticket), self._loop)
            for name in set(ticket.members) - self.absent
        }

    def confirmed(self, timeout):
        done, _ = concurrent.futures.wait(self._attending.values(), timeout)
        return {name for name, answer in self._attending.items() if answer in done and answer.result()}


def ends(transport):
    if transport == "broadcast":
        listeners = Listeners()
        return listeners.sender, listeners.add("generator")
    return StoreSender(OtherNodes("learner"), transport == "delta"), StoreReceiver(OtherNodes("generator"), True)
