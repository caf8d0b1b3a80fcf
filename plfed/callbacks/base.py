"""The hooks of the round loop, and the callbacks that act on one validation score."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from plfed.core.algorithm import refuse_misspelt_hooks
from plfed.metrics.directions import unknown_direction
from plfed.training.optimization.optimizers import full_names
from plfed.utils.checks import check_choice, check_count, check_range

if TYPE_CHECKING:
    from plfed.trainer import FederatedTrainer

Mode = Literal["min", "max"] | None


class Callback:
    """Watches a run, on every rank. To end it, set ``trainer.should_stop`` on any of them."""

    def __init_subclass__(cls) -> None:
        refuse_misspelt_hooks(cls, Callback)

    def on_fit_start(self, trainer: FederatedTrainer) -> None:
        """Before the first round, or the first after a checkpoint was restored."""

    def on_round_start(self, trainer: FederatedTrainer) -> None:
        """Before each round. ``trainer.current_round`` is still the number of completed ones."""

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        """After a round is scored and before it is saved. ``metrics`` is its row of ``metrics.csv``."""

    def on_fit_end(self, trainer: FederatedTrainer) -> None:
        """After the last round of a run that was not interrupted."""

    def teardown(self, trainer: FederatedTrainer) -> None:
        """When ``fit`` ends, however it does."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep in checkpoints: tensors, numbers, text, lists and dicts."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what :meth:`state_dict` gave. Called after :meth:`on_fit_start` when a run is resumed."""


class _Monitor(Callback):
    def __init__(self, monitor: str | None, mode: Mode, min_delta: float = 0.0) -> None:
        if monitor is not None and monitor.startswith(("test/", "test_")):
            raise ValueError(f"Nothing may be selected on test data, as {monitor!r} would be. Monitor a `val/` score.")
        self.monitor, self.mode = monitor, check_choice("mode", mode, (None, "min", "max"))
        self.min_delta = check_range("min_delta", min_delta)
        self.best: float | None = None
        self.waited = 0

    def on_fit_start(self, trainer: FederatedTrainer) -> None:
        self.best, self.waited = None, 0
        if (self.monitor or "val/").startswith(("val/", "val_")) and not trainer.validates:
            hint = "Set the data's `val_fraction`, or give it `val` data, and keep `check_val_every_n_rounds` set"
            raise ValueError(f"{type(self).__name__} needs validation scores. {hint}.")

    def _improved(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> bool | None:
        """Whether the score is the best so far, or ``None`` in a round without it."""
        scored = [name for name in metrics if name.startswith("val/personal/")]
        if self.monitor is None:
            names = [name for name in scored if self.mode or trainer.higher_is_better(name) is not None]
            names = [name for name in names if not name.endswith(("_std", "_undefined"))]
        else:
            names = [name for name in full_names(self.monitor) if name in metrics]
        if not names:
            awaited = trainer.validates and not scored and not (self.monitor or "").startswith("train/")
            if awaited or (self.monitor is None and isinstance(self, ModelCheckpoint)):
                return None  # Without a direction, no round is the best.
            missing = f"There is no score {self.monitor!r} to monitor. Choose one of: {', '.join(metrics)}."
            raise ValueError(missing if self.monitor else unknown_direction(scored[0]))
        name, value = names[0], metrics[names[0]]
        if (higher := trainer.higher_is_better(name) if self.mode is None else self.mode == "max") is None:
            raise ValueError(unknown_direction(name))
        if value == value and (self.best is None or (value - self.best) * (1 if higher else -1) > self.min_delta):
            self.best, self.waited = value, 0
            return True
        self.waited += 1
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["monitor"] == self.monitor:
            self.best, self.waited = state["best"], state["waited"]


class EarlyStopping(_Monitor):
    """Ends the run when a validation score has stopped improving.

    Args:
        monitor: The name that a score is logged under, or its full name. The default is the first, usually accuracy.
        patience: The validations without improvement after which to stop.
        min_delta: The least change that counts as an improvement.
        mode: Whether ``min`` or ``max`` is better. A standard score, or a metric that declares it, needs none.
    """

    def __init__(
        self, monitor: str | None = None, patience: int = 3, min_delta: float = 0.0, mode: Mode = None
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = check_count("patience", patience, 0)

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        if self._improved(trainer, metrics) is False and self.waited >= self.patience:
            trainer.should_stop = True


class ModelCheckpoint(_Monitor):
    """Keeps the round with the best validation score, as ``ckpt_path="best"``. A run that validates has one by default.

    Args:
        monitor: The name that a score is logged under, or its full name. The default is the first, usually accuracy.
        mode: Whether ``min`` or ``max`` is better. A standard score, or a metric that declares it, needs none.
    """

    def __init__(self, monitor: str | None = None, mode: Mode = None) -> None:
        super().__init__(monitor, mode)

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        if self._improved(trainer, metrics):
            trainer.keep_as_best()
