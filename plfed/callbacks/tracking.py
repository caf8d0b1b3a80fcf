"""Keeps a run in one W&B or MLflow run, however often it is stopped and resumed."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from lightning.fabric.loggers import Logger
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

from plfed.cluster.environment import slurm_job
from plfed.utils.atomic import replace_file
from plfed.utils.internals import is_in_run, leave_run, mlflow_client, suggest_run_id

FILE = "loggers.json"
Tracker = MLFlowLogger | WandbLogger
# Like `wandb.run`, these belong to the process: the runs that plfed opened, and the MLflow loggers that it led there.
_STARTED: set[str] = set()
_OPENED: WeakSet[Tracker] = WeakSet()


class TrackedRuns:
    """The runs of those ``loggers`` that have any, for a run with these ``settings``.

    Their ids lie in the run's folder and not in its checkpoints, so that a job which is killed in its first round
    finds them, and a branch in another folder does not.
    """

    def __init__(self, loggers: Iterable[Logger], settings: dict[str, Any]) -> None:
        self.settings = settings
        trackers = [logger for logger in loggers if isinstance(logger, Tracker)]
        kinds = ["mlflow" if isinstance(logger, MLFlowLogger) else "wandb" for logger in trackers]
        self._trackers = {f"{kind}:{kinds[: i + 1].count(kind)}": trackers[i] for i, kind in enumerate(kinds)}
        self.folder: Path | None = None
        self._saved: dict[str, str] = {}
        self._ids: dict[str, str] = {}
        self._rounds: dict[Logger, int] = {}

    def reopen(self, folder: Path, rounds: int) -> None:
        """Point the loggers at the runs of ``folder``. With no ``rounds`` saved, other settings make a new run."""
        with suppress(OSError, ValueError, KeyError, TypeError):  # Without a readable file, each starts a new run.
            saved = json.loads((folder / FILE).read_bytes())
            if rounds or saved["settings"] == json.loads(json.dumps(self.settings)):
                self._saved = dict(saved["runs"])
        self.folder, self._ids = folder, self._saved
        self.enter()

    def enter(self) -> None:
        """Point the loggers at these runs, which another fit may have led them away from."""
        self._ids = {key: _point(logger, self._ids.get(key)) for key, logger in self._trackers.items()}

    def remember(self, folder: Path) -> None:
        if runs := self._ids:
            replace_file(folder / FILE, json.dumps({"runs": self._saved | runs, "settings": self.settings}, indent=2))

    def continues(self, logger: Logger) -> bool:
        return any(own is logger and self._saved.get(key) == _run_id(own) for key, own in self._trackers.items())

    def lacking(self, logger: Logger, history: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        """Mark the logger's run as running, and give the rows that it lacks. Only MLflow can be asked offline."""
        if not isinstance(logger, MLFlowLogger):
            return ()
        logger.experiment.update_run(logger.run_id, status="RUNNING")
        if not self.continues(logger):
            return ()
        logged = logger.experiment.get_metric_history(logger.run_id, "round")
        self._rounds[logger] = last = max((metric.step for metric in logged), default=len(history))
        return history[last:]

    def holds(self, logger: Logger, round: int) -> bool:
        """Whether the logger has this round from before a kill, which came after the last checkpoint."""
        return round <= self._rounds.get(logger, 0)

    def suspend(self, logger: Logger) -> None:
        """Close the logger of a run that a signal has stopped, and that has not failed."""
        logger.finalize("KILLED" if isinstance(logger, MLFlowLogger) else "finished")
        if isinstance(logger, WandbLogger) and slurm_job():
            logger.experiment.mark_preempting()
            logger.experiment.finish(exit_code=1)  # With 0, W&B would take the run for complete.


def _point(logger: Tracker, run_id: str | None) -> str:
    """Open the run ``run_id``, or a new one. Lightning's loggers would stay in whichever an earlier fit left open."""
    if isinstance(logger, WandbLogger):
        import wandb

        if wandb.run is not None and wandb.run.id in _STARTED - {run_id}:
            wandb.finish()
        if is_in_run(logger) and _run_id(logger) in _STARTED and logger.experiment is not wandb.run:
            leave_run(logger)
        is_users = wandb.run is not None or is_in_run(logger)
    elif not (is_users := is_in_run(logger) and logger not in _OPENED):
        leave_run(logger)
        _OPENED.add(logger)
    if run_id is not None and _exists(logger, run_id):
        suggest_run_id(logger, run_id)
    if not is_users:
        _STARTED.add(_run_id(logger))
    return _run_id(logger)


def _run_id(logger: Tracker) -> str:
    return str(logger.run_id if isinstance(logger, MLFlowLogger) else logger.experiment.id)


def _exists(logger: Tracker, run_id: str) -> bool:
    """Whether the run can be continued. W&B makes one that it does not know."""
    if isinstance(logger, WandbLogger):
        return True
    from mlflow.exceptions import MlflowException

    try:
        if mlflow_client(logger).get_run(run_id).info.lifecycle_stage == "active":
            return True
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    warnings.warn(f"MLflow does not have this run's earlier rounds (run {run_id}), so it gets a new run.", stacklevel=1)
    return False
