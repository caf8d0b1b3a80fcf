"""Trains and scores one run of a study.

Beside the scores, a study keeps an assessment: each test sample's part in them, and the trivial predictor's scores.
"""

import json
import logging
import math
import multiprocessing
import operator
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from torch.utils.data import Subset
from torchmetrics import Metric

from plfed.algorithms import Local
from plfed.backends.simulation import Simulation
from plfed.callbacks import Callback, ModelCheckpoint
from plfed.client import ClientModule
from plfed.cluster.ranks import Ranks
from plfed.core.algorithm import Algorithm
from plfed.data import FederatedDataModule
from plfed.data.samples.contents import fingerprint
from plfed.metrics.directions import unknown_direction
from plfed.metrics.outputs import IGNORED_LABEL, OutputFormat
from plfed.metrics.own import CohortMetric
from plfed.runs.checkpoint import list_checkpoints
from plfed.runs.folder import RunFolder
from plfed.scoring.accumulation import named_metrics
from plfed.scoring.client_models import ClientModels
from plfed.scoring.output_formats import prediction_format
from plfed.scoring.scoring import score
from plfed.study.criteria import Scores, UnknownMetric, check_metrics, named_in, plain_name
from plfed.study.design import Config, Design, Trial, with_setting
from plfed.study.folder import ASSESSMENT, OUTCOME, TERMS, first_line, is_finished, record_outcome, saved_config
from plfed.study.holdings import write_class_counts
from plfed.study.intervals import by_unit, exact_terms, jackknife_terms, pseudo_values, rows_without
from plfed.study.records import RunRecord
from plfed.trainer import FederatedTrainer
from plfed.utils.atomic import replace_file
from plfed.utils.internals import keep_on_rank
from plfed.utils.locks import file_lock

log = logging.getLogger("plfed")

Parts = tuple[ClientModule, FederatedDataModule, Algorithm, FederatedTrainer]
_CLIENTS_AT_ONCE = 256
_TINY = 1e-15


class Source(Protocol):
    """A study's algorithms and their objects, from the command line or from a Python program."""

    entries: dict[str, Config]  # Each algorithm's config, by name.
    fixed: dict[str, set[str]]  # The options that each sets itself, which neither tuning nor ``vary`` changes.

    def configure(self, entry: str, setting: Mapping[str, Any]) -> tuple[Config, str]:
        """An entry's config at a setting, and the digest of its own code. Raises if the setting is not valid."""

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
        if (name := Scores([metrics], self.metrics).criterion) in metrics:
            super().on_round_end(trainer, {name: metrics[name]})


class _MetricCheck(Callback):
    """Refuses a metric that the model does not give, or that cannot choose, as soon as anything has been scored."""

    def __init__(self, design: Design, strict: bool, tuned: bool) -> None:
        self.design, self.strict, self.chooses = design, strict, tuned or design.select == "best"

    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        module = trainer.client_models().simulation.model.module
        asked, configured = self.design.metrics, list(named_metrics(module.configure_metrics()))
        scores = Scores([metrics], asked)
        split = "val" if scores.known["val"] else "test"
        known, name = scores.known[split], scores.first[split]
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

    def attempt(self, trial: Trial, home: Path, on_first: Callable[..., Any] = operator.call) -> None:
        """Train a run, unless another job has it, and record how it ended. One that fails stops no other."""

        def lock_trial() -> bool:
            if not held.enter_context(file_lock(home / ".trial.lock", wait=False, warn=False)) or is_finished(home):
                return False
            (home / OUTCOME).unlink(missing_ok=True)
            if not list_checkpoints((run := RunFolder(home)).checkpoints):
                run.forget_results()
            return True

        with ExitStack() as held:
            if on_first(lock_trial):
                failure: tuple[str, ...] = ()
                try:
                    self._train(trial, home)
                except Exception as error:
                    failure = first_line(error), traceback.format_exc()
                on_first(lambda: record_outcome(home, *failure))

    def _train(self, trial: Trial, home: Path) -> None:
        model, data, algorithm, trainer = self.source.instantiate(trial.algorithm, saved_config(home), home)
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

    def assess_if_older(self, trial: Trial, home: Path, ranks: Ranks) -> None:
        """Add to a finished run of format 1 what later formats keep of it, from its last checkpoint."""
        older = ranks.on_first(lambda: is_finished(home) and not (home / ASSESSMENT).exists())
        if not (older and ranks.on_first(lambda: list_checkpoints(home / "checkpoints"))):
            return
        try:
            model, data, algorithm, trainer = self.source.instantiate(trial.algorithm, saved_config(home), home)
            with _new_warnings_only(self._warned):
                trainer.load(model, data, algorithm)
                assess(trainer, home, self.design.metrics)
        except (ValueError, OSError) as error:
            log.warning("%s keeps its scores, but gets no intervals over test samples. %s", trial, error)

    def rehearse(self, trial: Trial, config: Config) -> None:
        """Train a run's model on its data for one step, with neither its algorithm nor its folder, and score it."""
        quiet = {"barebones": True, "logger": None, "callbacks": None, "max_rounds": 1, "test_last_n_rounds": 0}
        plain = {key: None for key in ("privacy", "compression", "corruption") if key in config["trainer"]}
        config = with_setting(config, {f"trainer.{key}": value for key, value in (quiet | plain).items()})
        model, data, _, trainer = self.source.instantiate(trial.algorithm, config, None)
        trainer.fit(model, data, Local(steps=1))
        if data.clients.test:
            trainer.test()


@contextmanager
def _new_warnings_only(warned: set[str]) -> Iterator[None]:
    """Hide a run's progress, and the warnings that an earlier run has given word for word."""

    def is_new(message: Warning | str | logging.LogRecord) -> bool:
        text = message.getMessage() if isinstance(message, logging.LogRecord) else str(message)
        new = text not in warned
        warned.add(text)
        return new

    def show_once(message: Warning | str, *place: Any) -> None:
        if is_new(message):
            show(message, *place)

    level, show = log.level, warnings.showwarning
    log.setLevel(max(level, logging.WARNING))
    log.addFilter(is_new)
    warnings.showwarning = show_once  # type: ignore[assignment]
    try:
        yield
    finally:
        log.setLevel(level)
        log.removeFilter(is_new)
        warnings.showwarning = show


def assess(trainer: FederatedTrainer, folder: Path, asked: Sequence[str], checkpoint: str = "last") -> None:
    """Write the two files, for the ``checkpoint`` that the trainer has open and has scored."""
    models = trainer.client_models()
    simulation, ranks = models.simulation, trainer.ranks
    seconds, samples = models.personalization_cost()
    found: dict[str, Any] = {"round": simulation.round, "checkpoint": checkpoint}
    found["personalization"] = {"seconds": seconds, "samples": samples}
    found["test_fingerprint"] = fingerprint(simulation.clients.test)
    record = ranks.on_first(lambda: RunRecord(folder, found))
    assessor = _Assessor(simulation, record, asked)
    clients = list(assessor.datasets)
    try:
        if (form := prediction_format(simulation)) is None:
            raise TypeError("`predict_step` gives nothing that fits the targets.")
        for start in range(0, len(clients), _CLIENTS_AT_ONCE):
            outputs = models.predict({c: assessor.datasets[c] for c in clients[start : start + _CLIENTS_AT_ONCE]})
            ranks.on_first(partial(assessor.add, form, outputs))
        found |= ranks.on_first(assessor.trivial_scores)
    except Exception as error:  # The run's scores stand, whatever its `predict_step` or its targets are like.
        assessor.terms = {name: {} for name in assessor.names}
        found["no_terms"] = first_line(error)
    if ranks.on_first(lambda: not assessor.terms.get(assessor.wanted[0], True)):
        try:
            assessor.rescore(models)
            found["no_terms"] = "No client has two test samples, and a score that is defined without each of them."
        except Exception as error:
            found["no_terms"] = f"Scoring a part of the test samples failed. {first_line(error)}"
        if assessor.terms[assessor.wanted[0]]:
            del found["no_terms"]
    found["samples"] = {client: len(dataset) for client, dataset in assessor.datasets.items()}
    found["units"] = {client: int(units.max()) + 1 for client, units in assessor.units.items()}
    found["val_samples"] = sum(map(len, simulation.clients.val.values()))
    scored = [(split, name) for split, names in Scores([record.summary]).known.items() for name in names]
    found["higher_is_better"] = {name: trainer.higher_is_better(f"{split}/personal/{name}") for split, name in scored}
    ranks.on_first(lambda: replace_file(folder / TERMS, safetensors.numpy.save(assessor.arrays())))
    ranks.on_first(lambda: replace_file(folder / ASSESSMENT, json.dumps(found, indent=1) + "\n"))


class _Assessor:
    """Goes through the clients' outputs on the split that is reported: the test data, or else the validation data."""

    def __init__(self, simulation: Simulation, record: RunRecord, asked: Sequence[str]) -> None:
        self._split = split = "test" if simulation.clients.test else "val"
        scores = Scores([record.summary], asked)
        self.prefix, self.names = f"{split}/personal/", scores.known[split]
        self.reported = {name: record.by_client(self.prefix + name) for name in self.names}
        scored = {client for own in self.reported.values() for client in own}
        self.datasets = {c: own for c, own in getattr(simulation.clients, split).items() if c in scored}
        groups = {c: simulation.data._scored_groups.get((split, c), range(len(d))) for c, d in self.datasets.items()}
        self.units = {client: np.unique(own, return_inverse=True)[1] for client, own in groups.items()}
        self.terms: dict[str, dict[str, np.ndarray]] = {name: {} for name in self.names}
        self.wanted = [plain_name(named_in(self.names, name) or name) for name in (scores.first[split], *asked[1:])]
        self._training, self._read = simulation.clients.train, simulation.data.target_reader()
        self._module, self._dtype = simulation.model.module, simulation.model.layout.dtype
        configured = named_metrics(self._module.configure_metrics()).items()
        self._own, self._pooled = ({n: _alone(m) for n, m in configured if n in self.names} for _ in range(2))
        self._trivial: dict[str, dict[str, float]] = {}
        self._classes: int | None = None

    def add(self, form: OutputFormat, outputs: Mapping[str, Any]) -> None:
        self._form = form
        for client, raw in outputs.items():
            output = self._as_logits(raw)
            target = self._read(self.datasets[client])  # It is flat, and lacks the classes if the output has them.
            target = target.view(output.shape if target.numel() == output.numel() else (len(output), *output.shape[2:]))
            arrays = output.double().numpy(), self._as_labels(target).numpy()
            for name in (name for name in self.names if client in self.reported[name]):
                reported, units = self.reported[name][client], self.units[client]
                if (terms := exact_terms(name, *arrays, reported)) is not None:
                    terms = by_unit(terms, units)
                elif name in self.wanted and (name in self._own or name == "loss"):
                    terms = jackknife_terms(partial(self._score, name, output, target), units, reported)
                if terms is not None:
                    self.terms[name][client] = terms
            self._add_trivial(client, output, target)

    def rescore(self, models: ClientModels) -> None:
        """Terms for the scores that the module logs itself, by running its own step without each group of samples."""
        clients, rows = models.simulation.clients, {c: rows_without(units) for c, units in self.units.items()}
        whole, scores = getattr(clients, self._split), []
        parts = [
            {c: Subset(whole[c], own[group].tolist()) for c, own in rows.items() if group < len(own)}
            for group in range(max(map(len, rows.values())))
        ]
        try:
            for part in (*parts, whole):  # The whole comes last, as a hook may write its predictions to a file.
                setattr(clients, self._split, part)
                with warnings.catch_warnings(action="ignore"):
                    scores.append(score(models, self._split).clients)
        finally:
            setattr(clients, self._split, whole)
        for name in (name for name in self.names if not self.terms[name]):
            for client in (client for client in self.reported[name] if rows[client]):
                *without, full = (own[client].get(self.prefix + name, math.nan) for own in scores if client in own)
                if (terms := pseudo_values(full, without, self.reported[name][client])) is not None:
                    self.terms[name][client] = terms

    def _as_logits(self, output: Any) -> Tensor:
        """A prediction as logits or numbers, with any classes along the second dimension."""
        values, form = self._form.pick(output), self._form
        if form.task != "multiclass":
            return values.double().logit(_TINY) if form.probabilities else values
        return (values.double().clamp(_TINY).log() if form.probabilities else values).movedim(form.class_axis, 1)

    def _as_labels(self, target: Tensor) -> Tensor:
        if self._form.task == "regression":
            return target.double()
        if target.is_floating_point() and (self._form.task == "multiclass" or target.frac().any()):
            return target
        return target.long().masked_fill(target == self._form.ignored, IGNORED_LABEL)

    def _for_metric(self, name: str, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """plfed's metrics take logits and labels. A user's own, and the loss, take what the model and the data give."""
        form = self._form
        if isinstance(self._own.get(name), CohortMetric):
            return logits, self._as_labels(target)
        output = logits.movedim(1, form.class_axis) if form.task == "multiclass" else logits
        if form.probabilities:
            output = replace(form, probabilities=False, position=0).to_probabilities(output)
        return output.to(self._dtype), target

    def _add_trivial(self, client: str, like: Tensor, target: Tensor) -> None:
        """Score outputs that ignore the input: the client's class frequencies, or its mean target.

        A site that only tests takes those of all clients.
        """
        datasets = [self._training[client]] if client in self._training else self._training.values()
        seen, task = torch.cat(list(map(self._read, datasets))), self._form.task
        if task == "multiclass" and like.numel() != target.numel():
            seen = self._as_labels(seen)
            counts = seen[seen >= 0].bincount(minlength=like.shape[1]).double()
            guess = (counts / counts.sum()).view(-1, *[1] * (like.dim() - 2))
        else:
            guess = seen.view(-1, *like.shape[1:]).double().mean(0)
        if task != "regression":
            self._classes = like.shape[1] if task == "multiclass" else 2
            guess = guess.clamp(1e-6).log() if task == "multiclass" else guess.logit(1e-6)
        output = guess.to(like).expand_as(like).contiguous()
        for name, pooled in self._pooled.items():
            pooled.update(*self._for_metric(name, output, target))
            if client in self.reported[name] and math.isfinite(value := self._score(name, output, target)):
                self._trivial.setdefault(client, {})[self.prefix + name] = value

    def _score(self, name: str, logits: Tensor, target: Tensor, rows: Any = slice(None)) -> float:
        output, target = self._for_metric(name, logits[rows], target[rows])
        if name not in self._own:
            return float(self._module.loss(output.to(self._module.device), target.to(self._module.device)))
        self._own[name].reset()
        self._own[name].update(output, target)
        return _computed(self._own[name])

    def trivial_scores(self) -> dict[str, Any]:
        if not self._trivial:
            return {}
        pooled = {self.prefix + name: _computed(metric) for name, metric in self._pooled.items()}
        pooled = {name: value for name, value in pooled.items() if math.isfinite(value)}
        return {"classes": self._classes, "trivial": {"pooled": pooled, "clients": self._trivial}}

    def arrays(self) -> dict[str, np.ndarray]:
        """For each metric, all clients' terms in a row, and how many each client has."""
        arrays = {}
        for name in filter(self.terms.get, self.terms):
            arrays[f"{name}/terms"] = np.concatenate(list(self.terms[name].values()))
            arrays[f"{name}/counts"] = np.array([len(self.terms[name].get(client, ())) for client in self.datasets])
        return arrays


def _alone(metric: Metric) -> Metric:
    metric = deepcopy(metric).cpu()
    for inner in metric.modules():
        if isinstance(inner, Metric):
            keep_on_rank(inner)
    return metric


def _computed(metric: Metric) -> float:
    """A metric's value, or NaN where it is undefined."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return float(torch.as_tensor(metric.compute()))
    except ValueError:
        return math.nan
