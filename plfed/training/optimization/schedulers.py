"""Reads what ``configure_optimizers`` returns, and steps its schedulers as Lightning would."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from plfed.client import ClientModule
from plfed.utils.internals import note_step


@dataclass
class SchedulerConfig:
    """A scheduler with Lightning's options for it. An ``interval`` of ``"epoch"`` is a round."""

    scheduler: Any
    monitor: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    strict: bool = True

    def step(self, module: ClientModule, index: int, scores: Mapping[str, Any], validates: bool = True) -> None:
        """Step, if the round or batch ``index``, from 0, is one to step after. ``scores`` are that one's."""
        if (index + 1) % self.frequency:
            return
        value = None
        if isinstance(self.scheduler, ReduceLROnPlateau) and (value := self._monitored(scores, validates)) is None:
            return
        note_step(getattr(self.scheduler, "optimizer", self))
        module.lr_scheduler_step(self.scheduler, value)

    def _monitored(self, scores: Mapping[str, Any], validates: bool) -> float | None:
        monitor = self.monitor or "train/loss"
        allowed = [name for name in scores if not name.startswith("test/")]
        if name := next((name for name in full_names(monitor) if name in allowed), None):
            return float(scores[name])
        was_not_scored = validates and self.interval == "epoch" and not any(name.startswith("val/") for name in scores)
        if self.strict and not was_not_scored:
            hint = "" if validates else "; or give the run validation data"
            raise ValueError(f"The scheduler monitors {monitor!r}. Choose one of: {', '.join(allowed)}{hint}.")
        if not was_not_scored:
            warnings.warn(f"The scheduler is not stepped, as there is no score named {monitor!r}.", stacklevel=1)
        return None


def full_names(monitor: str) -> list[str]:
    """The columns that ``monitor`` may stand for: it is a full name, or the one that the module logged."""
    names = ["val/personal/" + monitor.removeprefix("val/"), "train/" + monitor.removeprefix("train/")]
    return [monitor, *names, *(name.removesuffix("_epoch") for name in names)]


def parse_optimizers(configured: Any) -> tuple[list[Optimizer], list[SchedulerConfig]]:
    """The optimizers and their schedulers, from any of the forms that ``configure_optimizers`` may return."""
    entries, schedulers = _as_list(configured), []
    if len(entries) == 2 and isinstance(entries[0], tuple | list):
        entries, schedulers = list(entries[0]), [_config(own, None) for own in _as_list(entries[1])]
    optimizers = [entry.get("optimizer") if isinstance(entry, Mapping) else entry for entry in entries] or [None]
    for entry in entries:
        if isinstance(entry, Mapping) and entry.get("lr_scheduler") is not None:
            schedulers += [_config(own, entry.get("monitor")) for own in _as_list(entry["lr_scheduler"])]
    if wrong := [type(own).__name__ for own in optimizers if not isinstance(own, Optimizer)]:
        raise TypeError(f"`configure_optimizers` gave {wrong[0]}. Return a torch optimizer.")
    return cast(list[Optimizer], optimizers), schedulers


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _config(given: Any, monitor: str | None) -> SchedulerConfig:
    options = given if isinstance(given, Mapping) else {"scheduler": given}
    config = SchedulerConfig(**{key: options[key] for key in SchedulerConfig.__annotations__ if key in options})
    config.monitor = config.monitor or monitor or getattr(config.scheduler, "monitor", None)
    if config.interval not in ("epoch", "step"):
        raise ValueError(f"The scheduler's `interval` is {config.interval!r}. Choose one of: epoch, step.")
    return config
