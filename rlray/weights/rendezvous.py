"""Where the members of a process group find each other, and which network interface they use."""

import os
import socket
import tempfile
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from torch.distributed import Store

# This environment variable names a folder that is removed when the run ends. Actors are killed, and cannot clean up.
SCRATCH = "RLRAY_SCRATCH"
# A file's path, or a host and a port.
Address = str | tuple[str, int]


class Rendezvous:
    """Rank 0's end of a rendezvous. Its address is known before torch is imported.

    With a loopback host all members are on this machine, and the store is a small file,
    because torch's TCP store would ask the name server about each connection.
    """

    def __init__(self, host: str) -> None:
        self.address: Address
        if host.startswith("127."):
            descriptor, self.address = tempfile.mkstemp(prefix="rlray-rendezvous-", dir=os.environ.get(SCRATCH))
            os.close(descriptor)
        else:
            # With a socket of its own making, the store would listen on every address of the machine.
            self._listener = socket.create_server((host, 0))
            self.address = (host, self._listener.getsockname()[1])

    def open(self, timeout: float) -> "Store":
        """Starts the store, without waiting for the other members."""
        if isinstance(self.address, str):
            return join(self.address, timeout)
        return join(
            self.address, timeout, is_master=True, wait_for_workers=False, master_listen_fd=self._listener.detach()
        )


def join(address: Address, timeout: float, **options: Any) -> "Store":
    """Connects to the store at a rendezvous's address."""
    import torch.distributed as dist

    if not isinstance(address, str):
        return dist.TCPStore(*address, timeout=timedelta(seconds=timeout), **options)
    store = dist.FileStore(address)
    store.set_timeout(timedelta(seconds=timeout))
    return store


def interface_variables(host: str) -> dict[str, str]:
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
