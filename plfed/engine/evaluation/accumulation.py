"""Adds up scores: client by client, pooled over samples, and across ranks."""

import math
import re
import statistics
import warnings
from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from plfed.client import Metrics
from plfed.cluster.ranks import Ranks
from plfed.internals import keep_on_rank

_LOWER_IS_BETTER = re.compile(r"loss|err|mse|mae|nll|ece\b|perplexity|distance", re.IGNORECASE)


def named_metrics(configured: Metrics) -> dict[str, Metric]:
    """The result of ``configure_metrics`` by name. A metric without a name takes its class's, in snake case."""
    if isinstance(configured, MetricCollection):
        configured = dict(configured.items(copy_state=True))
    if not isinstance(configured, Mapping):
        listed = [configured] if isinstance(configured, Metric) else configured or []
        configured = {re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(m).__name__).lower(): m for m in listed}
    if wrong := [name for name, metric in configured.items() if not isinstance(metric, Metric)]:
        raise TypeError(f"`configure_metrics` gave something other than a torchmetrics Metric for {wrong}.")
    return dict(configured)


def higher_is_better(name: str, metrics: Mapping[str, Metric]) -> bool:
    """A score's direction: its metric's own, or else what its name suggests."""
    declared = metrics[name].higher_is_better if name in metrics else None
    return not _LOWER_IS_BETTER.search(name) if declared is None else declared


class ScoreAccumulator:
    """The scores of one kind of model on one split."""

    def __init__(self, metrics: Mapping[str, Metric], device: torch.device, dtype: torch.dtype) -> None:
        self._pooled, self._own = ({n: _fresh(m, device, dtype) for n, m in metrics.items()} for _ in range(2))
        self._sums: dict[str, Any] = {}
        self._counts: Counter[str] = Counter()
        self._logged: dict[str, Metric] = {}
        self._updated = False
        self.clients: dict[int, dict[str, float]] = {}
        self._samples: dict[int, Mapping[str, int]] = {}

    def add(self, size: int, values: Mapping[str, Any], prediction: tuple[Any, Any] | None) -> None:
        """One batch of the current client: its mean ``values``, and its output and target if they are known."""
        for name, value in values.items():
            self._counts[name] += size
            if isinstance(value, Metric):
                self._logged[name] = value
            else:
                self._sums[name] = self._sums.get(name, 0) + size * value
        if prediction is not None:
            self._updated = True
            for metric in (*self._own.values(), *self._pooled.values()):
                metric.update(*prediction)

    def close(self, client: int) -> None:
        """Finish the current client."""
        scores = {name: float(total) / self._counts[name] for name, total in self._sums.items()}
        self.clients[client] = _compute({**(self._own if self._updated else {}), **self._logged}) | scores
        self._samples[client] = self._counts
        for metric in self._own.values():
            metric.reset()
        self._sums, self._counts, self._logged, self._updated = {}, Counter(), {}, False

    def summarize(self, ranks: Ranks) -> dict[str, float]:
        """Pooled scores and their spread over clients. Afterwards :attr:`clients` covers every rank's."""
        shares = ranks.gather((self.clients, self._samples, any(m.update_called for m in self._pooled.values())))
        self.clients = dict(sorted(item for clients, _, _ in shares for item in clients.items()))
        samples = {client: counts for _, own, _ in shares for client, counts in own.items()}
        pooled = {}
        if any(updated for _, _, updated in shares):
            for metric in self._pooled.values():
                _merge(metric, ranks)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*was called before the ``update``")  # On a rank that scored nobody.
                pooled = _compute(self._pooled)

        summary = {}
        for name in dict.fromkeys([*pooled, *(name for scores in self.clients.values() for name in scores)]):
            values = {client: scores[name] for client, scores in self.clients.items() if name in scores}
            if name in pooled:
                summary[name] = pooled[name]
            elif total := sum(samples[client].get(name, 0) for client in values):
                summary[name] = sum(value * samples[client].get(name, 0) for client, value in values.items()) / total
            if values:
                summary |= spread(name, list(values.values()), higher_is_better(name, self._pooled))
        return summary


def spread(name: str, values: list[float], higher: bool) -> dict[str, float]:
    """The mean over clients, its standard deviation (of the population), and the mean of the worst tenth."""
    mean = sum(values) / len(values)
    worst = sorted(values, reverse=not higher)[: math.ceil(len(values) / 10)]
    deviation = math.sqrt(statistics.fmean((value - mean) * (value - mean) for value in values))
    return {f"{name}_mean": mean, f"{name}_std": deviation, f"{name}_worst10": sum(worst) / len(worst)}


def _fresh(metric: Metric, device: torch.device, dtype: torch.dtype) -> Metric:
    metric = deepcopy(metric).to(device)
    if dtype == torch.float64:
        metric.set_dtype(dtype)
    for inner in metric.modules():
        if isinstance(inner, Metric):
            keep_on_rank(inner)
    metric.reset()
    return metric


def _merge(metric: Metric, ranks: Ranks) -> None:
    """Combine a metric's state over ranks, some of which may have scored nothing."""

    def gather(state: Tensor, group: Any = None) -> list[Tensor]:
        states = ranks.gather(state.cpu())
        return [own.to(state.device) for own in ([own for own in states if own.numel()] or states)]

    if ranks.size > 1:
        for inner in metric.modules():
            if isinstance(inner, Metric):
                inner.sync(dist_sync_fn=gather, distributed_available=lambda: True)


def _compute(metrics: Mapping[str, Metric]) -> dict[str, float]:
    """Each metric as numbers. One that is undefined, as R² is on a single sample, is absent."""
    scores: dict[str, float] = {}
    for name, metric in metrics.items():
        try:
            result = metric.compute()
        except ValueError:
            continue
        if isinstance(result, Tensor) and result.numel() > 1:
            result = dict(enumerate(result.flatten()))
        found = {f"{name}_{key}": v for key, v in result.items()} if isinstance(result, Mapping) else {name: result}
        scores |= {key: float(value) for key, value in found.items() if not math.isnan(value)}
    return scores
