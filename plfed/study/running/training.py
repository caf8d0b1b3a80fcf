"""Trains and scores one run of a study."""

import logging
import multiprocessing
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from plfed.algorithms import Local
from plfed.callbacks import Callback, ModelCheckpoint
from plfed.client import ClientModule
from plfed.core.algorithm import Algorithm
from plfed.data import FederatedDataModule
from plfed.metrics.directions import unknown_direction
from plfed.scoring.accumulation import named_metrics
from plfed.study.configs import Config, with_setting
from plfed.study.criteria import UnknownMetric, check_metrics, criterion, first_metric, named_in, scored_metrics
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

    def __init__(self, design: Design) -> None:
        super().__init__(mode=design.mode)  # type: ignore[arg-type]
        self.metrics = design.metrics

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        if (name := criterion(self.metrics, [metrics])) in metrics:
            super().on_round_end(trainer, {name: metrics[name]})


class _MetricCheck(Callback):
    """Refuses a metric that the model does not give, or that cannot choose, as soon as anything has been scored."""

    def __init__(self, design: Design, strict: bool, tuned: bool) -> None:
        self.design, self.strict, self.chooses = design, strict, tuned or design.select == "best"

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        module = trainer.client_models().simulation.model.module
        asked, configured = self.design.metrics, list(named_metrics(module.configure_metrics()))
        split = "val" if scored_metrics([metrics], "val") else "test"
        known, name = scored_metrics([metrics], split), first_metric(asked, [metrics], split)
        if known and self.strict and (self.chooses or split == "test"):
            check_metrics(asked if split == "test" else asked[:1], list(dict.fromkeys([*known, *configured])))
        higher, mode = trainer.higher_is_better(f"{split}/personal/{name}"), self.design.mode
        if named_in(known, name) and higher is None and mode is None:
            raise UnknownMetric(unknown_direction(name))
        if self.design.select == "best" and name.endswith("_worst10") and mode and (mode == "min") != (higher is False):
            raise UnknownMetric(f"A round cannot be chosen by {name} under `mode`. Log a metric that has a direction.")


class _TestCurve(Callback):
    """Scores the test data in each round of a run that has no validation curve. Nothing is chosen by it."""

    def __init__(self, trainer: FederatedTrainer, data: FederatedDataModule) -> None:
        self.data, self.rounds = data, trainer.test_last_n_rounds

    def on_round_start(self, trainer: FederatedTrainer) -> None:
        if self.data.clients.test and not trainer.validates:
            trainer.test_last_n_rounds = trainer.max_rounds

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        trainer.test_last_n_rounds = self.rounds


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
        check, best = _MetricCheck(self.design, self.checks_metrics, bool(trial.setting)), BestRound(self.design)
        if self.design.select == "best":
            trainer.callbacks = [*(own for own in trainer.callbacks if not isinstance(own, ModelCheckpoint)), best]
        trainer.callbacks = [check, *[_TestCurve(trainer, data)] * (self.design.target is not None), *trainer.callbacks]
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
