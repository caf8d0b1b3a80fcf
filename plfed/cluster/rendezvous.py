"""How the ranks find each other."""

import os
import socket
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

LOOPBACK = "127.0.0.1"


def meet(address: str, port: int, rank: int, size: int, one_node: bool, timeout: timedelta) -> dist.Store:
    """The key-value store of this attempt at the job. A job on one machine listens on loopback alone."""
    local = one_node or address in (LOOPBACK, "localhost")
    if local and "lo" in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.TCPStore(address, port, size, False, timeout)
        return dist.PrefixStore(_agree_on_attempt(store, rank, size, timeout), store)
    if not local:
        return dist.TCPStore(address, port, size, rank == 0, timeout)
    listener = socket.create_server((LOOPBACK, port)).detach() if rank == 0 and os.name == "posix" else None
    return dist.TCPStore(LOOPBACK, port, size, rank == 0, timeout, master_listen_fd=listener)


def _agree_on_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A prefix that is new to ``store``.

    torchrun's store outlives a restart, with the addresses of dead ranks in it, and its nodes count restarts
    differently. So each rank asks under a fresh name, and rank 0 answers until all have confirmed.
    """
    fresh = uuid.uuid4().hex
    if rank:
        store.set(f"plfed/asking/{rank}", fresh)
        attempt = store.get(f"plfed/answer/{fresh}").decode()
        store.set(f"{attempt}/confirmed/{rank}", "")
        return attempt
    waiting, deadline = set(range(1, size)), time.monotonic() + timeout.total_seconds()
    while waiting := {other for other in waiting if not store.check([f"{fresh}/confirmed/{other}"])}:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank {min(waiting)} has not joined the job. Look at its output, or raise `timeout`.")
        for key in (f"plfed/asking/{other}" for other in waiting):
            if store.check([key]):
                store.set(f"plfed/answer/{store.get(key).decode()}", fresh)
        time.sleep(0.02)
    return fresh
