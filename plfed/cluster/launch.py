"""Starts the ranks of a job."""

from datetime import timedelta

from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy

from plfed.engine.ranks import Ranks


def make_fabric(accelerator: str, devices: int | str | list[int], num_nodes: int, timeout: float) -> Fabric:
    """A Fabric for these devices. It supplies the processes and their group; it never wraps a client's model."""
    fabric = Fabric(accelerator=accelerator, devices=devices, num_nodes=num_nodes)
    if not isinstance(fabric.strategy, DDPStrategy):
        return fabric
    strategy = DDPStrategy(timeout=timedelta(seconds=timeout))
    return Fabric(accelerator=accelerator, devices=devices, num_nodes=num_nodes, strategy=strategy)


def launch(fabric: Fabric) -> Ranks:
    fabric.launch()
    return Ranks(fabric)
