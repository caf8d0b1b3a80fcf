"""Starts the ranks of a job, or joins those that torchrun or SLURM started. All trainers of a script share them."""

import atexit
import os
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities.exceptions import MisconfigurationException

from plfed.checks import check_count
from plfed.cluster.environment import find_launcher
from plfed.cluster.processes import GRACE_SECONDS, PARENT, Children, follow_parent
from plfed.cluster.ranks import Groups, Ranks
from plfed.cluster.rendezvous import meet
from plfed.cluster.signals import requeue_on_signal

STARTING_SECONDS = 120.0  # The least time that ranks get to import and to find each other.
NO_TIMEOUT = timedelta(days=1)

_children = Children()
_groups: dict[float, Groups] = {}


def make_fabric(accelerator: str, devices: int | str | list[int], num_nodes: int | str, timeout: float) -> Fabric:
    """A Fabric for these devices. It supplies the processes and their group; it never wraps a client's model."""
    follow_parent()
    launcher = find_launcher()
    apart = _has_joined() and devices in (1, "1") and num_nodes in (1, "auto")
    if launcher is not None and not apart:
        devices = launcher.per_node if devices == "auto" else devices
        num_nodes = launcher.nodes if num_nodes == "auto" else num_nodes
    nodes = 1 if num_nodes == "auto" else check_count("num_nodes", num_nodes)
    try:
        fabric = Fabric(accelerator=accelerator, devices=devices, num_nodes=nodes, plugins=LightningEnvironment())
    except (MisconfigurationException, RuntimeError, TypeError) as error:
        raise ValueError(f"Cannot use `accelerator={accelerator!r}` with `devices={devices!r}`: {error}") from error
    per_node = getattr(fabric.strategy, "num_processes", 1)
    if launcher is not None and not apart and (per_node, nodes) != (launcher.per_node, launcher.nodes):
        raise ValueError(
            f"`devices={devices}` and `num_nodes={nodes}` make a world size of {per_node * nodes}, but {launcher.name} "
            f"started {launcher.size}: {launcher.per_node} on each of {launcher.nodes} node(s). Leave both at 'auto', "
            "or start other processes."
        )
    if not isinstance(fabric.strategy, DDPStrategy):
        return fabric
    return Fabric(accelerator=accelerator, devices=devices, num_nodes=nodes, strategy=_Strategy(timeout))


def launch(fabric: Fabric) -> Ranks:
    if isinstance(fabric.strategy, _Strategy):
        ranks = Ranks(fabric, _launch_several(fabric, fabric.strategy))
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
            raise ValueError(
                "Each further device runs your script again, and a notebook or `python -c` has none. Save the code "
                "as a script, or set `devices=1`."
            )
        os.environ[PARENT] = str(os.getpid())
    fabric.launch()
    if dist.get_world_size() != (size := strategy.num_processes * strategy.num_nodes):
        raise ValueError(
            f"The job has a world size of {dist.get_world_size()}, and this trainer asks for {size}. Give every "
            "trainer in a script the same `devices` and `num_nodes`, or one device."
        )
    return _groups_for(strategy.seconds)


def is_redundant(fabric: Fabric) -> bool:
    """Whether this is a one-device trainer on a later rank of a larger job, where it only repeats the first rank's."""
    return fabric.world_size == 1 and (follow_parent() or (_has_joined() and dist.get_rank() > 0))


class _Strategy(DDPStrategy):
    def __init__(self, seconds: float) -> None:
        super().__init__()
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
        backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device_id)
        atexit.register(_leave, timeout.total_seconds())


def _has_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def _groups_for(seconds: float) -> Groups:
    if seconds not in _groups:
        untimed: Any = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        dist.barrier(untimed)  # So that a short timeout does not run out while the others connect.
        timeout = timedelta(seconds=seconds)
        objects = dist.new_group(backend="gloo", timeout=timeout)
        tensors = objects if dist.get_backend() == "gloo" else dist.new_group(timeout=timeout)
        _groups[seconds] = Groups(objects, tensors, untimed)
    return _groups[seconds]


def _leave(seconds: float) -> None:
    """Close the connections, which frees any rank that waits for this one, and see the children out."""
    broken, raised = any(groups.broken for groups in _groups.values()), hasattr(sys, "last_value")
    if _has_joined() and (dist.get_backend() == "gloo" or not (broken or raised)):  # NCCL would wait for the others.
        for groups in _groups.values():
            groups.objects = groups.tensors = groups.untimed = None
        dist.destroy_process_group()
    _children.finish(GRACE_SECONDS if broken or raised else seconds, raised)
