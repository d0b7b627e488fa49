"""Both ends of each weight transport in one process. The broadcast uses real gloo; only Ray's calls are faked."""

import asyncio
import concurrent.futures

from rlray.weights.broadcast import BroadcastReceiver, BroadcastSender
from rlray.weights.buckets import Bucket
from rlray.weights.object_store import StoreReceiver, StoreSender


class FakeObjectStore:
    """An object store as one of several nodes sees it. Buckets become read-only, as in shared memory."""

    def __init__(self, node):
        self.node = node
        self.fetched = []

    def spans_nodes(self):
        return True

    def put(self, value):
        if isinstance(value, Bucket):
            value.data.flags.writeable = False
        return value

    async def get(self, handle):
        self.fetched.append(handle)
        return handle


class LocalReceivers:
    """A BroadcastSender with its receivers, which it calls directly."""

    def __init__(self, timeout=60):
        self._loop = asyncio.get_running_loop()
        self.by_name = {}
        # These answer that they are ready, and then never join the broadcast.
        self.frozen = set()
        fallback = StoreSender(FakeObjectStore("learner"), deltas=False)
        self.sender = BroadcastSender(self, fallback, "127.0.0.1", "cpu", timeout)

    def add(self, name):
        fallback = StoreReceiver(FakeObjectStore(name), deltas=False)
        self.by_name[name] = BroadcastReceiver(name, fallback, "127.0.0.1", "cpu")
        return self.by_name[name]

    def names(self):
        return set(self.by_name)

    def ready(self, timeout):
        return self.names()

    def start_receiving(self, info):
        self.last_info = info
        self._answers = {
            name: asyncio.run_coroutine_threadsafe(self.by_name[name].receive_broadcast(info), self._loop)
            for name in set(info.members) - self.frozen
        }

    def confirmed(self, timeout):
        done, _ = concurrent.futures.wait(self._answers.values(), timeout)
        return {name for name, answer in self._answers.items() if answer in done and answer.result()}


def ends(transport):
    """Returns a sender and a receiver for "full", "delta" or "broadcast"."""
    if transport == "broadcast":
        receivers = LocalReceivers()
        return receivers.sender, receivers.add("generator")
    sender = StoreSender(FakeObjectStore("learner"), deltas=transport == "delta")
    return sender, StoreReceiver(FakeObjectStore("generator"), deltas=True)
