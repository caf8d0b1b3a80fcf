"""What a study keeps of a run beside its scores: each test sample's part in them, and the trivial predictor's."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from torch.utils.data import Subset
from torchmetrics import Metric

from plfed.backends.simulation import Simulation
from plfed.data.samples.fingerprint import fingerprint
from plfed.metrics.base import CohortMetric
from plfed.metrics.outputs import IGNORED_LABEL, OutputFormat
from plfed.scoring.accumulation import named_metrics
from plfed.scoring.client_models import ClientModels
from plfed.scoring.effort import personalization_cost
from plfed.scoring.output_formats import prediction_format
from plfed.scoring.scoring import score
from plfed.study.analysis.records import RunRecord
from plfed.study.analysis.terms import by_unit, exact_terms, jackknife_terms, pseudo_values, rows_without
from plfed.study.criteria import first_metric, named_in, plain_name, scored_metrics
from plfed.study.folder import ASSESSMENT, TERMS, first_line
from plfed.trainer import FederatedTrainer
from plfed.utils.atomic import replace_file
from plfed.utils.internals import keep_on_rank

_CLIENTS_AT_ONCE = 256
_TINY = 1e-15


def assess(trainer: FederatedTrainer, folder: Path, asked: Sequence[str], checkpoint: str = "last") -> None:
    """Write the two files, for the ``checkpoint`` that the trainer has open and has scored."""
    models = trainer.client_models()
    simulation, ranks = models.simulation, trainer.ranks
    seconds, samples = personalization_cost(simulation)
    found: dict[str, Any] = {
        "round": simulation.round,
        "checkpoint": checkpoint,
        "personalization": {"seconds": seconds, "samples": samples},
        "test_fingerprint": fingerprint(simulation.clients.test),
    }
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
    scored = [(split, name) for split in ("val", "test") for name in scored_metrics([record.summary], split)]
    found["higher_is_better"] = {name: trainer.higher_is_better(f"{split}/personal/{name}") for split, name in scored}

    def write() -> None:
        replace_file(folder / TERMS, safetensors.numpy.save(assessor.arrays()))
        replace_file(folder / ASSESSMENT, json.dumps(found, indent=1) + "\n")

    ranks.on_first(write)


class _Assessor:
    """Goes through the clients' outputs on the split that is reported: the test data, or else the validation data."""

    def __init__(self, simulation: Simulation, record: RunRecord, asked: Sequence[str]) -> None:
        self._split = split = "test" if simulation.clients.test else "val"
        self.prefix, self.names = f"{split}/personal/", scored_metrics([record.summary], split)
        self.reported = {name: record.by_client(self.prefix + name) for name in self.names}
        scored = {client for own in self.reported.values() for client in own}
        self.datasets = {c: own for c, own in getattr(simulation.clients, split).items() if c in scored}
        groups = {c: simulation.data._scored_groups.get((split, c), range(len(d))) for c, d in self.datasets.items()}
        self.units = {client: np.unique(own, return_inverse=True)[1] for client, own in groups.items()}
        self.terms: dict[str, dict[str, np.ndarray]] = {name: {} for name in self.names}
        wanted = [first_metric(asked, [record.summary], split), *asked[1:]]
        self.wanted = [plain_name(named_in(self.names, name) or name) for name in wanted]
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
            target = _shaped(self._read(self.datasets[client]), output)
            arrays = output.double().numpy(), self._as_labels(target).numpy()
            for name, reported in self.reported.items():
                if client not in reported:
                    continue
                terms = exact_terms(name, *arrays, reported[client])
                if terms is not None:
                    terms = by_unit(terms, self.units[client])
                elif name in self.wanted and (name in self._own or name == "loss"):
                    terms = jackknife_terms(
                        partial(self._score, name, output, target), self.units[client], reported[client]
                    )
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
        for name, terms in self.terms.items():
            if terms:
                arrays[f"{name}/terms"] = np.concatenate(list(terms.values()))
                arrays[f"{name}/counts"] = np.array([len(terms.get(client, ())) for client in self.datasets])
        return arrays


def _shaped(targets: Tensor, output: Tensor) -> Tensor:
    """Flat targets in the shape that goes with ``output``: its own, or its own without the classes."""
    if targets.numel() == output.numel():
        return targets.view(output.shape)
    return targets.view(len(output), *output.shape[2:])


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
