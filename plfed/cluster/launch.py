"""Starts the ranks of a job, or joins those that torchrun or SLURM started. All trainers of a script share them."""

import atexit
import math
import os
import socket
import sys
import time
import uuid
from contextlib import suppress
from copy import copy
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities import rank_zero_warn
from lightning.fabric.utilities.exceptions import MisconfigurationException

from plfed.cluster.environment import Launcher, find_launcher
from plfed.cluster.interruption import requeue_on_signal
from plfed.cluster.processes import GRACE_SECONDS, PARENT, Children, follow_parent
from plfed.cluster.ranks import Groups, Mesh, Ranks
from plfed.utils.checks import check_count
from plfed.utils.devices import choose_accelerator, collective_backend, gpu_count, gpus, hardware_id, is_gpu, is_host

STARTING_SECONDS = 120.0  # The least time that ranks get to import and to find each other.
NO_TIMEOUT = timedelta(days=1)
LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address.

Devices = int | str | list[int]

_children = Children()
_own_gpu: list[int] = []  # The index of this rank's GPU, once it has joined a job on GPUs.
_groups: dict[tuple[float, int | None], Groups] = {}
# Made once, as each new Fabric reads the metadata of every installed package, which a small run would feel.
_one_cpu = cache(lambda: Fabric(accelerator="cpu", devices=1, plugins=LightningEnvironment()))


def make_fabric(accelerator: str, devices: Devices, num_nodes: int | str, timeout: float) -> Fabric:
    """A Fabric for these devices. It supplies the processes and their group; it never wraps a client's model."""
    follow_parent()
    accelerator, launcher = choose_accelerator(accelerator), find_launcher()
    nodes = None if num_nodes == "auto" else check_count("num_nodes", num_nodes)
    if _has_joined() and devices in (1, "1") and nodes in (1, None):  # A trainer on its own, beside the job's.
        return _fabric(accelerator, list(_own_gpu) if _own_gpu and is_gpu(accelerator) else 1)
    if launcher is not None:
        return _launched_fabric(launcher, accelerator, devices, nodes or launcher.nodes, timeout)
    fabric = _fabric(accelerator, devices, nodes or 1)
    if not isinstance(fabric.strategy, DDPStrategy):
        return fabric
    # Fabric would take a shell in an allocation for one of its tasks.
    strategy = _Strategy(timeout, cluster_environment=LightningEnvironment() if "SLURM_NTASKS" in os.environ else None)
    return Fabric(accelerator=accelerator, devices=devices, num_nodes=nodes or 1, strategy=strategy)


def _fabric(accelerator: str, devices: Devices, nodes: int = 1) -> Fabric:
    if accelerator == "cpu" and devices in (1, "1", "auto") and nodes == 1:
        return copy(_one_cpu())
    try:
        return Fabric(accelerator=accelerator, devices=devices, num_nodes=nodes, plugins=LightningEnvironment())
    except (MisconfigurationException, RuntimeError, TypeError) as error:
        raise ValueError(f"Cannot use `accelerator={accelerator!r}` with `devices={devices!r}`: {error}") from error


def _launched_fabric(launcher: Launcher, accelerator: str, devices: Devices, nodes: int, timeout: float) -> Fabric:
    if devices == "auto":
        devices = launcher.per_node
        if is_gpu(accelerator) and gpu_count() > devices:
            found = f"{launcher.name} started {devices} process(es) on this node, which has {gpu_count()} GPUs"
            rank_zero_warn(f"{found}. A process uses one GPU, so start one for each.")
    takes_turns = is_gpu(accelerator) and str(devices) == str(launcher.per_node)
    fabric = _fabric(accelerator, 1 if takes_turns else devices, nodes)
    chosen = getattr(fabric.strategy, "parallel_devices", None) or [fabric.device]
    places = _gpus_of_node(launcher) if takes_turns else chosen
    if (len(places), nodes) != (launcher.per_node, launcher.nodes):
        asked = f"`devices={devices}` and `num_nodes={nodes}` make a world size of {len(places) * nodes}"
        found = f"{launcher.name} started {launcher.size}: {launcher.per_node} on each of {launcher.nodes} node(s)"
        raise ValueError(f"{asked}, but {found}. Leave both at 'auto', or start other processes.")
    if launcher.size == 1:
        return fabric
    environment = SlurmStep() if launcher.name == "SLURM" else TorchElasticEnvironment()
    strategy = _Strategy(timeout, parallel_devices=places, cluster_environment=environment)
    return Fabric(accelerator=accelerator, devices=1, num_nodes=nodes, strategy=strategy)


def _gpus_of_node(launcher: Launcher) -> list[torch.device]:
    """A GPU for each of the node's ranks, in turn. Under ``--gpus-per-task=1``, each sees only its own, as GPU 0."""
    visible = gpus()
    if len(visible) < launcher.per_node:  # NCCL would try to reach into the GPUs that are hidden from this rank.
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
    return [visible[rank % len(visible)] for rank in range(launcher.per_node)]


def launch(fabric: Fabric, replicas: int = 1) -> Ranks:
    if isinstance(fabric.strategy, _Strategy):
        ranks = Ranks(fabric, _launch_several(fabric, fabric.strategy))
        if (replicas := math.gcd(replicas, ranks.size)) > 1:  # A run can be opened on any number of ranks.
            ranks.mesh = Mesh(ranks, _groups_for(fabric.strategy.seconds, replicas), replicas)
    else:
        fabric.launch()
        ranks = Ranks(fabric)
    if not is_redundant(fabric):
        requeue_on_signal(ranks)
    return ranks


def _launch_several(fabric: Fabric, strategy: "_Strategy") -> Groups:
    assert strategy.cluster_environment is not None
    if strategy.num_processes > 1 and not strategy.cluster_environment.creates_processes_externally:
        if not os.path.isfile(getattr(sys.modules["__main__"], "__file__", "")):
            why = "Each further device runs your script again, and a notebook or `python -c` has none"
            raise ValueError(f"{why}. Save the code as a script, or set `devices=1`.")
        os.environ[PARENT] = str(os.getpid())
    if isinstance(strategy.cluster_environment, SlurmStep):
        strategy.cluster_environment.use_own_cores()
    fabric.launch()
    if dist.get_world_size() != (size := strategy.world_size):
        why = f"The job has a world size of {dist.get_world_size()}, and this trainer asks for {size}"
        raise ValueError(f"{why}. Give every trainer in a script the same `devices` and `num_nodes`, or one device.")
    return _groups_for(strategy.seconds)


def is_redundant(fabric: Fabric) -> bool:
    """Whether this is a one-device trainer on a later rank of a larger job, where it only repeats the first rank's."""
    return fabric.world_size == 1 and (follow_parent() or (_has_joined() and dist.get_rank() > 0))


class _Strategy(DDPStrategy):
    def __init__(self, seconds: float, **placement: Any) -> None:
        super().__init__(**placement)
        self.seconds = seconds

    def setup_environment(self) -> None:
        os.environ.pop(PARENT, None)
        if started := getattr(self.launcher, "procs", None):
            _children.adopt(started)
            started.clear()  # Fabric's own observer would answer an orderly stop with SIGKILL.
        if not _has_joined():
            self._join()
        super().setup_environment()

    def _join(self) -> None:
        assert self.cluster_environment is not None and self.accelerator is not None
        rank, size, device = self.global_rank, self.world_size, self.root_device
        timeout = timedelta(seconds=max(self.seconds, STARTING_SECONDS))
        address, port = self.cluster_environment.main_address, self.cluster_environment.main_port
        store = meet(address, port, rank, size, self.num_nodes == 1, timeout)
        self.accelerator.setup_device(device)
        names: list[str] = []
        if not is_host(device):  # There is no process group yet to gather the GPUs' names with.
            store.set(f"plfed/name/{rank}", hardware_id(device))
            names = [own.decode() for own in store.multi_get([f"plfed/name/{other}" for other in range(size)])]
            _own_gpu[:] = [device.index]
        backend = collective_backend(device, names)
        device_id = None if backend == "gloo" else device
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device_id)
        atexit.register(_leave, timeout.total_seconds())


def _has_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def _groups_for(seconds: float, size: int | None = None) -> Groups:
    """The groups of all ranks, or of this one's ``size`` replicas."""
    if (key := (seconds, size)) not in _groups:
        untimed: Any = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        dist.barrier(untimed)  # So that a short timeout does not run out while the others connect.
        timeout, size = timedelta(seconds=seconds), size or dist.get_world_size()
        objects = dist.new_subgroups(size, timeout=timeout, backend="gloo")[0]
        tensors = objects if dist.get_backend() == "gloo" else dist.new_subgroups(size, timeout=timeout)[0]
        _groups[key] = Groups(objects, tensors, untimed, on_host=tensors is objects)
    return _groups[key]


def _leave(seconds: float) -> None:
    """Close the connections, which frees any rank that waits for this one, and see the children out."""
    broken, raised = any(groups.broken for groups in _groups.values()), hasattr(sys, "last_value")
    if _has_joined() and (dist.get_backend() == "gloo" or not (broken or raised)):  # NCCL would wait for the others.
        for groups in _groups.values():
            groups.objects = groups.tensors = groups.untimed = None
        dist.destroy_process_group()
    _children.finish(GRACE_SECONDS if broken or raised else seconds, raised)


class SlurmStep(SLURMEnvironment):
    """A step that srun started. Lightning's checks demand ``--ntasks-per-node``, so the launch makes its own."""

    def __init__(self) -> None:
        self.auto_requeue, self.requeue_signal = False, None

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass

    @property
    def main_address(self) -> str:
        """The step's first node, which need not be the job's."""
        if "MASTER_ADDR" not in os.environ and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
            return self.resolve_root_node_address(nodes)
        return super().main_address

    @property
    def main_port(self) -> int:
        """A port of the step's own, as a job may run several steps side by side."""
        job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
        return int(os.environ.get("MASTER_PORT", 15000 + (job + 1009 * step) % 10000))

    def use_own_cores(self) -> None:
        """Take ``--cpus-per-task`` threads. Fabric would divide this task's cores among the node's tasks again."""
        if "OMP_NUM_THREADS" not in os.environ and (cores := os.environ.get("SLURM_CPUS_PER_TASK")):
            os.environ["OMP_NUM_THREADS"] = cores
            torch.set_num_threads(int(cores))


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


def choose_interface(local: bool) -> None:
    """Keep gloo and NCCL on loopback if the job is ``local``. Otherwise send gloo where the site has sent NCCL."""
    names = [name for _, name in socket.if_nameindex()]
    if local:
        for loopback in {"lo", "lo0"}.intersection(names):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={loopback}")
    elif (rule := os.environ.get("NCCL_SOCKET_IFNAME")) and sys.platform == "linux":
        for name in (own for own in names if own != "lo" and _nccl_allows(rule, own) and _has_address(own)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)  # The first one stays.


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
