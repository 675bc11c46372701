"""Initialization of the default process group from a launcher's environment variables."""

import os
import signal
import socket
import threading
from collections.abc import Generator
from contextlib import contextmanager

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_MASTER_IP_KEY = "lapsight/master-ip"


def _find_interface(destination_ip: str) -> str | None:
    """Find the network interface whose address this node uses to reach `destination_ip`."""
    import psutil

    family = socket.AF_INET6 if ":" in destination_ip else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((destination_ip, int(os.environ["MASTER_PORT"])))  # UDP: sends nothing
        source_ip = probe.getsockname()[0]
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == source_ip for entry in addresses):
            return interface
    return None


def _resolve_master_ip() -> str:
    """Resolve MASTER_ADDR by connecting to the store, as the name may have several addresses."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    with socket.create_connection(address) as connection:
        return connection.getpeername()[0]


@contextmanager
def _use_default_sigterm() -> Generator[None]:
    """Let SIGTERM terminate a rank that is blocked on a dead peer, where no Python handler runs."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def init_process_group(backend: str, local_world_size: int) -> None:
    """Initialize the default group, and bind Gloo to an interface that the other nodes can reach.

    By default Gloo listens on the address of the host name, which is 127.0.1.1 on Debian and
    Ubuntu. MASTER_ADDR has the same problem on the first node, so the second node resolves it.

    Args:
        backend: `gloo` or `nccl`.
        local_world_size: The number of ranks on each node.
    """
    import torch.distributed as dist
    from torch.distributed.rendezvous import rendezvous

    with _use_default_sigterm():
        store, rank, world_size = next(rendezvous("env://"))
        if world_size > local_world_size:
            if rank == local_world_size:
                store.set(_MASTER_IP_KEY, _resolve_master_ip())
            if interface := _find_interface(store.get(_MASTER_IP_KEY).decode()):
                os.environ.setdefault(INTERFACE_VARIABLE, interface)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
