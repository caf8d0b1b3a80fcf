"""What a study keeps of a run beside its scores: each test sample's part in them, and the trivial predictor's."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from torchmetrics import Metric

from plfed.atomic import replace_file
from plfed.data.fingerprint import fingerprint
from plfed.data.labels import TargetReader
from plfed.engine.evaluation.accumulation import named_metrics
from plfed.engine.evaluation.effort import personalization_cost
from plfed.engine.federation.simulation import Simulation
from plfed.internals import keep_on_rank
from plfed.study.criteria import plain_name, scored_metrics
from plfed.study.folder import ASSESSMENT, TERMS, first_line
from plfed.study.records import RunRecord
from plfed.study.terms import exact_terms, jackknife_terms
from plfed.trainer import FederatedTrainer

_CLIENTS_AT_ONCE = 256
_ON_THE_TARGETS_SCALE = ("mae", "mse", "rmse", "r2", "loss")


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
        for start in range(0, len(clients), _CLIENTS_AT_ONCE):
            outputs = models.predict({c: assessor.datasets[c] for c in clients[start : start + _CLIENTS_AT_ONCE]})
            ranks.on_first(partial(assessor.add, outputs))
        found |= ranks.on_first(assessor.trivial_scores)
    except Exception as error:  # The run's scores stand, whatever its `predict_step` or its targets are like.
        assessor.terms.clear()
        found["no_terms"] = first_line(error)
    found["samples"] = {client: len(dataset) for client, dataset in assessor.datasets.items()}
    found["higher_is_better"] = {name: trainer.higher_is_better(assessor.prefix + name) for name in assessor.names}

    def write() -> None:
        replace_file(folder / TERMS, safetensors.numpy.save(assessor.arrays()))
        replace_file(folder / ASSESSMENT, json.dumps(found, indent=1) + "\n")

    ranks.on_first(write)


class _Assessor:
    """Goes through the clients' outputs on the split that is reported: the test data, or else the validation data."""

    def __init__(self, simulation: Simulation, record: RunRecord, asked: Sequence[str]) -> None:
        split = "test" if simulation.clients.test else "val"
        self.prefix, self.names = f"{split}/personal/", scored_metrics([record.summary], split)
        self.reported = {name: record.by_client(self.prefix + name) for name in self.names}
        scored = {client for own in self.reported.values() for client in own}
        self.datasets = {c: own for c, own in getattr(simulation.clients, split).items() if c in scored}
        self.terms: dict[str, dict[str, np.ndarray]] = {name: {} for name in self.names}
        self._wanted = [plain_name(name) for name in asked] or self.names[:1]
        self._training, self._read = simulation.clients.train, TargetReader(simulation.data.collate_fn)
        self._module = simulation.model.module
        configured = named_metrics(self._module.configure_metrics()).items()
        self._own, self._pooled = ({n: _alone(m) for n, m in configured if n in self.names} for _ in range(2))
        self._trivial: dict[str, dict[str, float]] = {}
        self._classes: int | None = None

    def add(self, outputs: Mapping[str, Any]) -> None:
        for client, output in outputs.items():
            if not isinstance(output, Tensor):
                raise TypeError(f"`predict_step` gives a {type(output).__name__}, not a tensor.")
            target = _shaped(self._read(self.datasets[client]), output)
            on_scale = False
            for name, reported in self.reported.items():
                if client not in reported:
                    continue
                terms = exact_terms(name, output.double().numpy(), target.numpy(), reported[client])
                on_scale |= terms is not None and name in _ON_THE_TARGETS_SCALE
                if terms is None and name in self._wanted and (name in self._own or name == "loss"):
                    terms = jackknife_terms(partial(self._score, name, output, target), len(output), reported[client])
                if terms is not None:
                    self.terms[name][client] = terms
            if on_scale or not target.is_floating_point():
                self._add_trivial(client, output, target)

    def _add_trivial(self, client: str, like: Tensor, target: Tensor) -> None:
        """Score outputs that ignore the input: the client's class frequencies, or its mean target."""
        seen = self._read(self._training[client])
        if target.is_floating_point():
            guess = seen.view(-1, *like.shape[1:]).mean(0)
        elif like.numel() == target.numel():
            guess, self._classes = seen.view(-1, *like.shape[1:]).double().mean(0).logit(1e-6), 2
        else:
            counts, self._classes = seen[seen >= 0].bincount(minlength=like.shape[1]).double(), like.shape[1]
            guess = (counts / counts.sum()).clamp(1e-6).log().view(-1, *[1] * (like.dim() - 2))
        output = guess.to(like).expand_as(like).contiguous()
        for name, pooled in self._pooled.items():
            pooled.update(output, target)
            if client in self.reported[name] and math.isfinite(value := self._score(name, output, target)):
                self._trivial.setdefault(client, {})[self.prefix + name] = value

    def _score(self, name: str, output: Tensor, target: Tensor, rows: Any = slice(None)) -> float:
        if name not in self._own:
            device = self._module.device
            return float(self._module.loss(output[rows].to(device), target[rows].to(device)))
        self._own[name].reset()
        self._own[name].update(output[rows], target[rows])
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
