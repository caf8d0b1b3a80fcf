"""How the ranks find each other."""

import os
import socket
import sys
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from functools import partial

import torch.distributed as dist

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address.


def meet(address: str, port: int, rank: int, size: int, one_node: bool, timeout: timedelta) -> dist.Store:
    """The key-value store of this attempt at the job. A job on one machine listens on loopback alone."""
    local = one_node or address in (LOOPBACK, "localhost")
    choose_interface(local)
    connect = partial(dist.TCPStore, world_size=size, timeout=timeout, use_libuv=os.name != "nt")  # Windows lacks it.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = connect(address, port, is_master=False)
        return dist.PrefixStore(_agree_on_attempt(store, rank, size, timeout), store)
    if not local:
        return connect(address, port, is_master=rank == 0)
    listener = socket.create_server((LOOPBACK, port)).detach() if rank == 0 and os.name == "posix" else None
    return connect(LOOPBACK, port, is_master=rank == 0, master_listen_fd=listener)


def exchange_names(store: dist.Store, rank: int, size: int, name: str) -> list[str]:
    """Every rank's ``name``, before there is a process group to gather them with."""
    store.set(f"plfed/name/{rank}", name)
    return [own.decode() for own in store.multi_get([f"plfed/name/{other}" for other in range(size)])]


def choose_interface(local: bool) -> None:
    """Keep gloo and NCCL on loopback if the job is ``local``. Otherwise send gloo where the site has sent NCCL."""
    names = [name for _, name in socket.if_nameindex()]
    if local:
        for loopback in {"lo", "lo0"}.intersection(names):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={loopback}")
    elif (rule := os.environ.get("NCCL_SOCKET_IFNAME")) and sys.platform == "linux":
        usable = [name for name in names if name != "lo" and _nccl_allows(rule, name) and _has_address(name)]
        if usable:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", usable[0])


def _nccl_allows(rule: str, name: str) -> bool:
    """NCCL's rule is a list of prefixes, of whole names after ``=``, and of what to avoid after ``^``."""
    listed = rule.lstrip("^=").split(",")
    found = name in listed if rule.removeprefix("^").startswith("=") else name.startswith(tuple(filter(None, listed)))
    return found != rule.startswith("^")


def _has_address(name: str) -> bool:
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
        return bool(fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(256, b"\0")))
    return False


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
