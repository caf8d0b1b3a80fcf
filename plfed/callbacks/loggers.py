"""Passes each round to Lightning's loggers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from lightning.fabric import loggers as fabric_loggers
from lightning.fabric.loggers import Logger

from plfed.callbacks.base import Callback
from plfed.engine.settings import describe

if TYPE_CHECKING:
    from plfed.trainer import FederatedTrainer


class LogToLoggers(Callback):
    """Logs with the round as the step. ``True`` means TensorBoard, in the run's folder."""

    def __init__(self, logger: Logger | Iterable[Logger] | bool | None) -> None:
        self._default = logger is True
        given = (
            [] if logger is None or isinstance(logger, bool) else logger if isinstance(logger, Iterable) else [logger]
        )
        self.loggers = list(given)

    def on_fit_start(self, trainer: FederatedTrainer) -> None:
        if self._default:
            try:
                self.loggers = [
                    fabric_loggers.TensorBoardLogger(str(trainer.run_dir), "tensorboard", "", default_hp_metric=False)
                ]
            except ModuleNotFoundError as error:
                raise ImportError(
                    '`logger=True` needs TensorBoard. Install the extra: pip install ".[tensorboard]"'
                ) from error
        for logger in self.loggers if trainer.is_global_zero else ():
            if type(logger) is not fabric_loggers.CSVLogger:
                logger.log_hyperparams({"algorithm": describe(trainer.algorithm), "seed": trainer.seed})
            if isinstance(logger, fabric_loggers.CSVLogger):  # It deletes its file when it is opened again.
                for row in trainer.history:
                    logger.log_metrics(dict(row), row["round"])

    def log(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        for logger in self.loggers if trainer.is_global_zero else ():
            logger.log_metrics(dict(metrics), trainer.current_round)

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        self.log(trainer, metrics)

    def teardown(self, trainer: FederatedTrainer) -> None:
        for logger in self.loggers if trainer.is_global_zero else ():
            logger.finalize("success" if trainer.finished else "failed")
