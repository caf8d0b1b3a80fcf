"""What a run reports: in the terminal, and to Lightning's loggers."""

from __future__ import annotations

import json
import math
import sys
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from lightning.fabric.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table

from plfed.callbacks.base import Callback
from plfed.cluster.environment import slurm_job
from plfed.cluster.interruption import Interrupted
from plfed.runs.folder import is_run_folder
from plfed.utils.atomic import replace_file
from plfed.utils.configured import describe
from plfed.utils.internals import is_in_run, leave_run, mlflow_client, suggest_run_id

if TYPE_CHECKING:
    from plfed.trainer import FederatedTrainer

FIGURES = {"pooled": "", "client mean": "_mean", "std": "_std", "worst 10%": "_worst10"}  # By a name's ending.
_IDS = "loggers.json"
_KINDS = {MLFlowLogger: "mlflow", WandbLogger: "wandb"}
Tracker = MLFlowLogger | WandbLogger
# Like `wandb.run`, these belong to the process: the runs that plfed opened, and the MLflow loggers that it led there.
_STARTED: set[str] = set()
_OPENED: WeakSet[Tracker] = WeakSet()


class ProgressBar(Callback):
    """Shows the round, the latest scores and the time left.

    Args:
        log_every_n_seconds: Where output is not a terminal, the least time between lines.
    """

    def __init__(self, log_every_n_seconds: float = 10.0) -> None:
        self.log_every_n_seconds = log_every_n_seconds
        self._bar: Progress | None = None

    def on_fit_start(self, trainer: FederatedTrainer) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False)
        self._start, self._first, self._printed = time.monotonic(), trainer.current_round, -math.inf
        self._shown: dict[str, float] = {}
        if trainer.is_global_zero and self._console.is_terminal:
            columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=self._console, refresh_per_second=2)
            self._task = self._bar.add_task("Starting", total=trainer.max_rounds, completed=self._first)
            self._bar.start()

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        for prefix in ("train/loss", "val/personal/", "test/personal/", "epsilon"):
            if name := next((name for name in metrics if name.startswith(prefix)), None):
                self._shown[name] = metrics[name]
        done, now = trainer.current_round, time.monotonic()
        left = (now - self._start) / max(done - self._first, 1) * (trainer.max_rounds - done)
        scores = "".join(f"{name} {value:.4g}  " for name, value in self._shown.items())
        line = f"Round {done}/{trainer.max_rounds}  {scores}{timedelta(seconds=round(left))} left"
        if self._bar is not None:
            self._bar.update(self._task, completed=done, description=line)
        elif trainer.is_global_zero and (now - self._printed >= self.log_every_n_seconds or done == trainer.max_rounds):
            self._console.print(line, soft_wrap=True)
            self._printed = now

    def teardown(self, trainer: FederatedTrainer) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def print_scores(scores: Mapping[str, float], title: str) -> None:
    """Print a row for each score: pooled over samples, and its spread over clients."""
    counted, rows = any(name.endswith("_undefined") for name in scores), []
    for name in dict.fromkeys(_score_of(name, scores) for name in scores):
        values = (scores.get(name + end) for end in FIGURES.values())
        cells = ("" if v is None else f"{v:.4f}" if 1e-3 <= abs(v) < 1e5 or not v else f"{v:.2e}" for v in values)
        rows.append([name, *cells, *[str(scores.get(f"{name}_undefined", ""))] * counted])
    print_table(title, ["score", *FIGURES, *["undefined for"] * counted], rows)


def print_table(title: str, headings: list[str], rows: list[list[str]]) -> None:
    """Print rows of a label and figures, which a narrow terminal does not cut."""
    columns = (Column(own, justify="right" if i else "left", no_wrap=True) for i, own in enumerate(headings))
    table = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = max(console.width, max((len(row[0]) for row in rows), default=0) + 14 * len(headings[1:]))
    console.print(table)


def _score_of(name: str, scores: Mapping[str, float]) -> str:
    """The score whose row a figure stands in. One that has no pooled value is known by its spread."""
    stem, _, end = name.rpartition("_")
    is_spread = f"_{end}" in FIGURES.values() and (stem in scores or f"{stem}_std" in scores)
    return stem if is_spread or end == "undefined" else name


class LogToLoggers(Callback):
    """Logs with the round as the step. ``True`` means TensorBoard, in the run's folder.

    A run stays in one W&B or MLflow run, however often it is resumed. The id lies in its folder and not in its
    checkpoints, so that a job which is killed in its first round finds it, and a branch in another folder does not.
    """

    def __init__(self, logger: Logger | Iterable[Logger] | bool | None) -> None:
        self._default = logger is True
        given = [] if logger is None or isinstance(logger, bool) else logger
        self.loggers = list(given) if isinstance(given, Iterable) else [given]
        if wrong := [own for own in self.loggers if not isinstance(own, Logger)]:
            raise TypeError(f"`logger` is {wrong[0]!r:.40}. Give Lightning loggers, or `True` for TensorBoard.")
        self._fitting = False
        self._folder: Path | None = None
        self._ids: dict[str, str] = {}  # Of the trackers' runs for that folder.
        self._logged: dict[Logger, int] = {}  # The last round that each has from before a kill.

    def on_fit_start(self, trainer: FederatedTrainer) -> None:
        assert trainer.run_dir is not None
        self._fitting, self._logged = True, {}
        if self._default:
            self.loggers = [_tensorboard(trainer.run_dir, trainer.is_global_zero)]
        if not (writers := self._writers(trainer)):
            return
        self._enter(trainer, saved := _saved_ids(trainer))
        for key, logger in writers.items():
            continues = key in self._ids and self._ids[key] == saved.get(key)
            lacking = trainer.history if self._default else []
            if isinstance(logger, CSVLogger):
                if Path(logger.log_dir).resolve() == trainer.run_dir.resolve():
                    raise ValueError("The CSVLogger would replace the run's own metrics.csv. Give it a `name`.")
                lacking = [] if logger.experiment.metrics_keys else trainer.history  # Reopening deletes its file.
            if type(logger) is not CSVLogger and not continues:
                logger.log_hyperparams(_settings(trainer))
            if isinstance(logger, MLFlowLogger):
                logger.experiment.update_run(logger.run_id, status="RUNNING")
                if continues:  # Only MLflow can be asked offline what it has.
                    logged = logger.experiment.get_metric_history(logger.run_id, "round")
                    self._logged[logger] = max((metric.step for metric in logged), default=len(trainer.history))
                    lacking = trainer.history[self._logged[logger] :]
            for row in lacking:
                logger.log_metrics(dict(row), row["round"])
        if self._ids:
            contents = {"runs": saved | self._ids, "settings": _settings(trainer)}
            replace_file(trainer.run_dir / _IDS, json.dumps(contents, indent=2))

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        for logger in self._writers(trainer).values():
            if trainer.current_round > self._logged.get(logger, 0):
                logger.log_metrics(dict(metrics), trainer.current_round)

    def log_scores(self, trainer: FederatedTrainer, scores: Mapping[str, float]) -> None:
        """Log the scores of ``validate`` or ``test``."""
        if not self._fitting and self._writers(trainer) and trainer.run_dir is not None:
            self._enter(trainer, self._ids if self._folder == trainer.run_dir else _saved_ids(trainer))
        for logger in self._writers(trainer).values():
            logger.log_metrics(dict(scores), trainer.current_round)
            if not self._fitting:
                logger.finalize("success")

    def teardown(self, trainer: FederatedTrainer) -> None:
        self._fitting = False
        for logger in self._writers(trainer).values():
            if trainer.finished or not isinstance(sys.exception(), Interrupted):
                logger.finalize("success" if trainer.finished else "failed")
                continue
            logger.finalize("KILLED" if isinstance(logger, MLFlowLogger) else "finished")  # A signal is no failure.
            if isinstance(logger, WandbLogger) and slurm_job():
                logger.experiment.mark_preempting()
                logger.experiment.finish(exit_code=1)  # With 0, W&B would take the run for complete.

    def _writers(self, trainer: FederatedTrainer) -> dict[str, Logger]:
        """The first rank's loggers, under keys such as ``wandb:1``."""
        loggers = self.loggers if trainer.is_global_zero else []
        kinds = [next((name for kind, name in _KINDS.items() if isinstance(own, kind)), "") for own in loggers]
        return {f"{kind}:{kinds[: i + 1].count(kind)}": loggers[i] for i, kind in enumerate(kinds)}

    def _enter(self, trainer: FederatedTrainer, ids: Mapping[str, str]) -> None:
        """Point the trackers at these runs or at new ones, as another fit may have led them away."""
        writers, self._folder = self._writers(trainer), trainer.run_dir
        self._ids = {key: _point(own, ids.get(key)) for key, own in writers.items() if isinstance(own, Tracker)}


def _settings(trainer: FederatedTrainer) -> dict[str, Any]:
    settings = {"algorithm": describe(trainer.algorithm), "seed": trainer.seed}
    hyperparameters = trainer.client_models().simulation.model.module.hparams
    return settings | ({"model": describe(hyperparameters)} if hyperparameters else {})


def _saved_ids(trainer: FederatedTrainer) -> dict[str, str]:
    """The runs of the trainer's folder. With no round saved, other settings make new runs."""
    assert trainer.run_dir is not None
    with suppress(OSError, ValueError, KeyError, TypeError):  # So does a file that cannot be read.
        saved = json.loads((trainer.run_dir / _IDS).read_bytes())
        if trainer.current_round or saved["settings"] == json.loads(json.dumps(_settings(trainer))):
            return dict(saved["runs"])
    return {}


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
    if run_id is not None and (isinstance(logger, WandbLogger) or _exists(logger, run_id)):  # W&B makes any run.
        suggest_run_id(logger, run_id)
    if not is_users:
        _STARTED.add(_run_id(logger))
    return _run_id(logger)


def _run_id(logger: Tracker) -> str:
    return str(logger.run_id if isinstance(logger, MLFlowLogger) else logger.experiment.id)


def _exists(logger: MLFlowLogger, run_id: str) -> bool:
    from mlflow.exceptions import MlflowException

    try:
        if mlflow_client(logger).get_run(run_id).info.lifecycle_stage == "active":
            return True
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    warnings.warn(f"MLflow does not have this run's earlier rounds (run {run_id}), so it gets a new run.", stacklevel=1)
    return False


def _tensorboard(run_dir: Path, writes: bool) -> Logger:
    """A logger with no events yet: a killed job leaves some rounds unwritten, and others that will be run again."""
    try:
        logger = TensorBoardLogger(run_dir, "tensorboard", "", default_hp_metric=False)
    except ModuleNotFoundError as error:
        raise ImportError('`logger=True` needs TensorBoard. Install the extra: pip install ".[tensorboard]"') from error
    for events in Path(logger.log_dir).glob("events.out.tfevents.*") if writes and is_run_folder(run_dir) else ():
        events.unlink()
    return logger
