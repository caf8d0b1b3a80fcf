"""Reads what ``configure_optimizers`` returns, and steps its schedulers as Lightning would."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from plfed.client import ClientModule


@dataclass
class SchedulerConfig:
    """A scheduler with Lightning's options for it. An ``interval`` of ``"epoch"`` is a round."""

    scheduler: Any
    monitor: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    strict: bool = True

    def step(self, module: ClientModule, index: int, scores: Mapping[str, Any]) -> None:
        """Step, if the round or batch ``index``, from 0, is one to step after. ``scores`` are that one's."""
        if (index + 1) % self.frequency:
            return
        value = None
        if isinstance(self.scheduler, ReduceLROnPlateau) and (value := self._monitored(scores)) is None:
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*before `optimizer.step")
            module.lr_scheduler_step(self.scheduler, value)

    def _monitored(self, scores: Mapping[str, Any]) -> float | None:
        """The score under plfed's full name, or under the name that the module logged it by."""
        monitor = self.monitor or "train/loss"
        allowed = [name for name in scores if not name.startswith("test/")]
        trained = "train/" + monitor.removeprefix("train/")
        names = (monitor, "val/personal/" + monitor.removeprefix("val/"), trained, trained.removesuffix("_epoch"))
        if name := next((name for name in names if name in allowed), None):
            return float(scores[name])
        was_not_scored = "val" in monitor and not any(name.startswith("val/") for name in scores)
        if self.strict and not was_not_scored:
            raise ValueError(f"The scheduler monitors {monitor!r}. Choose one of: {', '.join(allowed)}.")
        if self.interval == "step" or not was_not_scored:
            warnings.warn(f"The scheduler is not stepped, as there is no score named {monitor!r}.", stacklevel=1)
        return None


def parse_optimizers(configured: Any) -> tuple[Optimizer, list[SchedulerConfig]]:
    """The optimizer and its schedulers, from any of the forms that ``configure_optimizers`` may return."""
    schedulers, monitor = [], None
    if isinstance(configured, tuple | list) and len(configured) == 2 and isinstance(configured[0], tuple | list):
        configured, schedulers = configured[0], configured[1]
    if isinstance(configured, tuple | list):
        if len(configured) > 1:
            raise ValueError(
                f"`configure_optimizers` gave {len(configured)} optimizers. Return one, with parameter groups."
            )
        configured = configured[0] if configured else None
    if isinstance(configured, Mapping):
        configured, scheduler, monitor = (configured.get(key) for key in ("optimizer", "lr_scheduler", "monitor"))
        schedulers = [] if scheduler is None else [scheduler]
    if not isinstance(configured, Optimizer):
        raise TypeError(f"`configure_optimizers` gave {type(configured).__name__}. Return a torch optimizer.")
    return configured, [
        _config(own, monitor) for own in (schedulers if isinstance(schedulers, tuple | list) else [schedulers])
    ]


def _config(given: Any, monitor: str | None) -> SchedulerConfig:
    options = given if isinstance(given, Mapping) else {"scheduler": given}
    config = SchedulerConfig(**{key: options[key] for key in SchedulerConfig.__annotations__ if key in options})
    config.monitor = config.monitor or monitor or getattr(config.scheduler, "monitor", None)
    if config.interval not in ("epoch", "step"):
        raise ValueError(f"The scheduler's `interval` is {config.interval!r}. Choose one of: epoch, step.")
    return config
