"""Trains and scores one run of a study."""

import logging
import multiprocessing
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from plfed.algorithms import Local
from plfed.callbacks import Callback, ModelCheckpoint
from plfed.client import ClientModule
from plfed.core.algorithm import Algorithm
from plfed.data import FederatedDataModule
from plfed.scoring.accumulation import named_metrics
from plfed.study.configs import Config, with_setting
from plfed.study.criteria import check_metrics, criterion, scored_metrics
from plfed.study.folder import Design, Trial, saved_config
from plfed.study.holdings import write_class_counts
from plfed.study.running.assessment import assess
from plfed.trainer import FederatedTrainer

log = logging.getLogger("plfed")

Parts = tuple[ClientModule, FederatedDataModule, Algorithm, FederatedTrainer]


class Source(Protocol):
    """Where a study's objects come from: the command line's parser, or a Python program."""

    def instantiate(self, entry: str, config: Config, run_dir: Path | None) -> Parts:
        """New objects for one run of an entry."""

    def complete(self, config: Config) -> Config:
        """A stored config, with the defaults of the options that it lacks."""


class BestRound(ModelCheckpoint):
    """Keeps the round that is best by a study's criterion."""

    def __init__(self, metrics: Sequence[str]) -> None:
        super().__init__()
        self.metrics = metrics

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        if (name := criterion(self.metrics, scored_metrics([metrics], "val"))) in metrics:
            super().on_round_end(trainer, {name: metrics[name]})


class _MetricCheck(Callback):
    """Refuses a metric that the model does not give, as soon as anything has been scored."""

    def __init__(self, asked: Sequence[str], model: ClientModule) -> None:
        self.asked, self.model = asked, model

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        if self.asked and (known := scored_metrics([metrics], "val") + scored_metrics([metrics], "test")):
            check_metrics(self.asked, list(dict.fromkeys([*known, *named_metrics(self.model.configure_metrics())])))
            self.asked = ()


@dataclass
class RunTrainer:
    """Trains the runs of a study. ``checks_metrics`` is off where the entries' models may give different metrics."""

    source: Source
    design: Design
    checks_metrics: bool
    _warned: set[str] = field(default_factory=set, init=False)

    def __call__(self, trial: Trial, home: Path) -> None:
        model, data, algorithm, trainer = self._parts(trial, home)
        trainer.enable_progress_bar &= sys.stderr.isatty() and multiprocessing.parent_process() is None
        check = _MetricCheck(self.design.metrics if self.checks_metrics else (), model)
        best = BestRound(self.design.metrics)
        if self.design.select == "best":
            trainer.callbacks = [*(own for own in trainer.callbacks if not isinstance(own, ModelCheckpoint)), best]
        trainer.callbacks.append(check)
        with _new_warnings_only(self._warned):
            trainer.fit(model, data, algorithm, "last")
            if data.clients.test:
                check.on_round_end(trainer, trainer.test(verbose=False))
            if best.best is not None:
                trainer.validate(ckpt_path="best", verbose=False)
                if data.clients.test:
                    trainer.test(verbose=False)
            if trainer.is_global_zero:
                write_class_counts(data, home)
            assess(trainer, home, self.design.metrics, "last" if best.best is None else "best")

    def assess_again(self, trial: Trial, home: Path) -> None:
        """Add to a finished run of format 1 what later formats keep of it, from its last checkpoint."""
        model, data, algorithm, trainer = self._parts(trial, home)
        with _new_warnings_only(self._warned):
            trainer.load(model, data, algorithm)
            assess(trainer, home, self.design.metrics)

    def rehearse(self, trial: Trial, config: Config) -> None:
        """Train a run's model on its data for one step, with neither its algorithm nor its folder, and score it."""
        quiet = {"barebones": True, "logger": None, "callbacks": None, "max_rounds": 1, "test_last_n_rounds": 0}
        plain = {key: None for key in ("privacy", "compression", "corruption") if key in config["trainer"]}
        config = with_setting(config, {f"trainer.{key}": value for key, value in (quiet | plain).items()})
        model, data, _, trainer = self.source.instantiate(trial.algorithm, config, None)
        trainer.fit(model, data, Local(steps=1))
        if data.clients.test:
            trainer.test()

    def _parts(self, trial: Trial, home: Path) -> Parts:
        return self.source.instantiate(trial.algorithm, saved_config(home) or {}, home)


@contextmanager
def _new_warnings_only(warned: set[str]) -> Iterator[None]:
    """Hide a run's progress, and the warnings that an earlier run has given word for word."""

    def show_once(message: Warning | str, *place: Any) -> None:
        if str(message) not in warned:
            warned.add(str(message))
            show(message, *place)

    level, show = log.level, warnings.showwarning
    log.setLevel(max(level, logging.WARNING))
    warnings.showwarning = show_once  # type: ignore[assignment]
    try:
        yield
    finally:
        log.setLevel(level)
        warnings.showwarning = show
