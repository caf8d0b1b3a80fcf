"""Passes each round to Lightning's loggers."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.fabric.loggers import CSVLogger, Logger, TensorBoardLogger

from plfed.callbacks.base import Callback
from plfed.callbacks.tracking import TrackedRuns
from plfed.cluster.interruption import Interrupted
from plfed.runs.folder import is_run_folder
from plfed.utils.configured import describe

if TYPE_CHECKING:
    from plfed.trainer import FederatedTrainer


class LogToLoggers(Callback):
    """Logs with the round as the step. ``True`` means TensorBoard, in the run's folder."""

    def __init__(self, logger: Logger | Iterable[Logger] | bool | None) -> None:
        self._default = logger is True
        given = [] if logger is None or isinstance(logger, bool) else logger
        self.loggers = list(given) if isinstance(given, Iterable) else [given]
        if wrong := [own for own in self.loggers if not isinstance(own, Logger)]:
            raise TypeError(f"`logger` is {wrong[0]!r:.40}. Give Lightning loggers, or `True` for TensorBoard.")
        self._fitting, self._tracked = False, TrackedRuns([], {})

    def on_fit_start(self, trainer: FederatedTrainer) -> None:
        assert trainer.run_dir is not None
        self._fitting = True
        if self._default:
            self.loggers = [_tensorboard(trainer.run_dir, trainer.is_global_zero)]
        self._track(trainer)
        for logger in self._writers(trainer):
            replay = self._default
            if isinstance(logger, CSVLogger):
                if Path(logger.log_dir).resolve() == trainer.run_dir.resolve():
                    raise ValueError("The CSVLogger would replace the run's own metrics.csv. Give it a `name`.")
                replay = not logger.experiment.metrics_keys  # It deletes its file when it is opened again.
            if type(logger) is not CSVLogger and not self._tracked.continues(logger):
                logger.log_hyperparams(self._tracked.settings)
            for row in trainer.history if replay else self._tracked.lacking(logger, trainer.history):
                logger.log_metrics(dict(row), row["round"])
        self._tracked.remember(trainer.run_dir)

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        for logger in self._writers(trainer):
            if not self._tracked.holds(logger, trainer.current_round):
                logger.log_metrics(dict(metrics), trainer.current_round)

    def log_scores(self, trainer: FederatedTrainer, scores: Mapping[str, float]) -> None:
        """Log the scores of ``validate`` or ``test``."""
        if not self._fitting:
            if self._tracked.folder is None or self._tracked.folder != trainer.run_dir:
                self._track(trainer)
            else:
                self._tracked.enter()
        for logger in self._writers(trainer):
            logger.log_metrics(dict(scores), trainer.current_round)
            if not self._fitting:
                logger.finalize("success")

    def teardown(self, trainer: FederatedTrainer) -> None:
        self._fitting = False
        for logger in self._writers(trainer):
            if isinstance(sys.exception(), Interrupted) and not trainer.finished:
                self._tracked.suspend(logger)
            else:
                logger.finalize("success" if trainer.finished else "failed")

    def _track(self, trainer: FederatedTrainer) -> None:
        if not self.loggers:
            return
        settings: dict[str, Any] = {"algorithm": describe(trainer.algorithm), "seed": trainer.seed}
        if hyperparameters := trainer.client_models().simulation.model.module.hparams:
            settings["model"] = describe(hyperparameters)
        self._tracked = TrackedRuns(self._writers(trainer), settings)
        if trainer.run_dir is not None:
            self._tracked.reopen(trainer.run_dir, trainer.current_round)

    def _writers(self, trainer: FederatedTrainer) -> list[Logger]:
        return self.loggers if trainer.is_global_zero else []


def _tensorboard(run_dir: Path, writes: bool) -> Logger:
    """A logger with no events yet: a killed job leaves some rounds unwritten, and others that will be run again."""
    try:
        logger = TensorBoardLogger(run_dir, "tensorboard", "", default_hp_metric=False)
    except ModuleNotFoundError as error:
        raise ImportError('`logger=True` needs TensorBoard. Install the extra: pip install ".[tensorboard]"') from error
    for events in Path(logger.log_dir).glob("events.out.tfevents.*") if writes and is_run_folder(run_dir) else ():
        events.unlink()
    return logger
