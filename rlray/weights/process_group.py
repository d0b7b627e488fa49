"""Process groups that listen on a node's own address only."""

import os
import time
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from rlray.host import environment


def interface(host: str) -> dict[str, str]:
    """Returns the variables that keep gloo and NCCL's handshake on `host`'s interface, unless the user set them."""
    name = _interface_name(host)
    if name is None:
        return {}
    wanted = {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    return {key: value for key, value in wanted.items() if key not in os.environ}


def _interface_name(host: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in entries):
            return name
    return "lo" if host.startswith("127.") else None


class BroadcastGroup:
    """A process group apart from the default one, so that it can fail and be replaced. Faults are RuntimeErrors."""

    def __init__(self, store: dist.Store, host: str, rank: int, size: int, device: str, timeout: float) -> None:
        self._device = device
        # NCCL's handshake has no deadline of its own, so the members first wait for each other in the store.
        store.set(f"here/{rank}", "")
        store.wait([f"here/{other}" for other in range(size)], timedelta(seconds=timeout))
        backends: Any = dist
        if device == "cpu":
            options = backends.ProcessGroupGloo._Options()
            options._devices = [backends.ProcessGroupGloo.create_device(hostname=host)]
            options._timeout = timedelta(seconds=timeout)
            self._group = backends.ProcessGroupGloo(store, rank, size, options)
        else:
            os.environ.update(interface(host))
            options = backends.ProcessGroupNCCL.Options()
            options._timeout = timedelta(seconds=2 * timeout)
            # After a fault, NCCL's watchdog then drops the communicator. By default it would end the process.
            with environment(TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
                self._group = backends.ProcessGroupNCCL(store, rank, size, options)

    def broadcast(self, tensor: torch.Tensor, deadline: float) -> None:
        """Sends rank 0's tensor to all members. After a fault the group cannot be used again."""
        work = self._group.broadcast([tensor], dist.BroadcastOptions())
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise RuntimeError("it was not over within weights.broadcast_timeout")
            time.sleep(0.0005)
        work.wait()

    def close(self) -> None:
        self._group.abort()
