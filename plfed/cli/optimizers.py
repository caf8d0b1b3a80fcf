"""``--optimizer``, ``--lr_scheduler`` and ``--no_decay``, in place of a module's ``configure_optimizers``."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any, Literal

from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch.optim import Optimizer, lr_scheduler

from plfed.client import ClientModule
from plfed.metrics.directions import higher_is_better, unknown_direction
from plfed.training.optimization.optimizers import parse_optimizers


class ReduceLROnPlateau(lr_scheduler.ReduceLROnPlateau):
    """Lowers the learning rate when a score has stopped improving for some rounds.

    Args:
        monitor: A column of ``metrics.csv``, such as ``val/personal/accuracy``.
        mode: Whether ``min`` or ``max`` is better. A standard score, such as a loss or an accuracy, needs none.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        monitor: str = "train/loss",
        mode: Literal["min", "max"] | None = None,
        **kwargs: Any,
    ) -> None:
        if (higher := higher_is_better(monitor) if mode is None else mode == "max") is None:
            raise ValueError(unknown_direction(monitor))
        super().__init__(optimizer, mode=mode or ("max" if higher else "min"), **kwargs)
        self.monitor = monitor


def replace_optimizers(
    model: ClientModule,
    optimizer: OptimizerCallable | None,
    scheduler: LRSchedulerCallable | None,
    no_decay: Sequence[str],
) -> None:
    """Make ``model`` create these. A scheduler alone applies to the module's own optimizer."""
    if optimizer is None and no_decay:
        raise ValueError("`no_decay` applies to the optimizer of the command line. Set `--optimizer` too.")
    if optimizer is None and scheduler is None:
        return

    def configure_optimizers(self: ClientModule) -> Any:
        if optimizer is None:
            made = parse_optimizers(type(self).configure_optimizers(self))[0][0]
        else:
            made = optimizer(_groups(self, no_decay))
        return made if scheduler is None else {"optimizer": made, "lr_scheduler": scheduler(made)}

    model.configure_optimizers = MethodType(configure_optimizers, model)  # type: ignore[method-assign]


def _groups(model: ClientModule, no_decay: Sequence[str]) -> list[dict[str, Any]]:
    """The trainable parameters. A pattern spares those that have it as whole pieces of their dotted name."""
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    spared: set[str] = set()
    for pattern in no_decay:
        if not (found := [name for name in params if fnmatchcase(f".{name}.", f"*.{pattern}.*")]):
            raise ValueError(f"`no_decay` has {pattern!r}, which matches no parameter. They are: {', '.join(params)}.")
        spared.update(found)
    decayed = {"params": [param for name, param in params.items() if name not in spared]}
    undecayed = {"params": [param for name, param in params.items() if name in spared], "weight_decay": 0.0}
    return [group for group in (decayed, undecayed) if group["params"]]
