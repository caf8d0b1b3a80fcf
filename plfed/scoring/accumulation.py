"""Adds up scores: client by client, pooled over samples, and across ranks."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from plfed.client import Metrics
from plfed.cluster.ranks import Ranks
from plfed.metrics.directions import higher_is_better
from plfed.utils.devices import download

COMPUTED = "computed"  # The reduction of a score that was worked out once from all of a client's samples.
REDUCTIONS = {"mean": np.add, "sum": np.add, "max": np.maximum, "min": np.minimum}
_ROWS_AT_ONCE = 4096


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


def spread(name: str, values: Sequence[float] | np.ndarray, higher: bool | None) -> dict[str, float]:
    """The mean over clients, its standard deviation (of the population), and the mean of the worst tenth.

    That is the lowest tenth, unless lower is known to be better.
    """
    ordered, tenth = np.sort(values), math.ceil(len(values) / 10)
    with np.errstate(invalid="ignore", over="ignore"):
        figures = ordered.mean(), ordered.std(), (ordered[-tenth:] if higher is False else ordered[:tenth]).mean()
    return {f"{name}_{end}": float(value) for end, value in zip(("mean", "std", "worst10"), figures, strict=True)}


@dataclass
class Column:
    """One score: for the ``clients`` that have it, over all their samples, and how many clients it is undefined for."""

    clients: np.ndarray
    values: np.ndarray
    higher: bool | None
    pooled: float | None
    undefined: int
    reduction: str = COMPUTED
    weight: float = 1
    power: int = 0  # If not 0, a computed score is that root of a mean, over `weight` values.

    def summary(self, name: str) -> dict[str, float]:
        figures = {} if self.pooled is None else {name: self.pooled}
        figures |= spread(name, self.values, self.higher) if len(self.values) else {}
        return figures | ({f"{name}_undefined": self.undefined} if self.undefined else {})

    @staticmethod
    def join(columns: Sequence["Column"], computed: float | None) -> "Column":
        """One score of several members' clients. Unless it is a mean, a sum or an extreme, its pool is ``computed``."""
        first, pooled = columns[0], None if computed is None or math.isnan(computed) else computed
        if first.reduction != COMPUTED and all(column.reduction == first.reduction for column in columns):
            figures = np.array([column.pooled for column in columns], float)
            mean = np.average(figures, weights=[column.weight for column in columns])
            pooled = float(mean if first.reduction == "mean" else REDUCTIONS[first.reduction].reduce(figures))
        clients, values = np.concatenate([c.clients for c in columns]), np.concatenate([c.values for c in columns])
        order, undefined = clients.argsort(), sum(column.undefined for column in columns)
        return Column(clients[order], values[order], first.higher, pooled, undefined)


class Scores:
    """Scores by full name: ``overall``, and for each of the ``clients`` by id, which are ``scored`` among ``ids``."""

    def __init__(self, columns: Mapping[str, Column] = {}, ids: Sequence[str] = (), scored: Iterable[int] = ()) -> None:
        self.columns, self._ids, self._scored = columns, ids, scored
        self.overall = {key: value for name, column in columns.items() for key, value in column.summary(name).items()}

    @cached_property
    def clients(self) -> dict[str, dict[str, float]]:
        rows = list(self.rows(len(self._ids)))
        return {self._ids[client]: rows[client] for client in self._scored}

    def rows(self, count: int) -> Iterator[dict[str, float]]:
        """The scores of each of the first ``count`` clients, made a few at a time, as there may be millions."""
        for start in range(0, count, _ROWS_AT_ONCE):
            rows: list[dict[str, float]] = [{} for _ in range(min(_ROWS_AT_ONCE, count - start))]
            for name, column in self.columns.items():
                own = slice(*column.clients.searchsorted([start, start + len(rows)]))
                for row, value in zip((column.clients[own] - start).tolist(), column.values[own].tolist(), strict=True):
                    rows[row][name] = value
            yield from rows


@dataclass
class ScoreTable:
    """The scores of one kind of model on one split. Values stay on their device until :meth:`flush`.

    Attributes:
        pooled: The computed scores over all clients' samples.
        pools: For a group's member, each metric with all its clients' samples, or with their measured values.
        skipped: The names whose values were not numbers.
        averaged: The names of metrics that were logged a batch at a time, which makes them inexact.
        warnings: What the hooks have warned of, which is passed on for the first client only.
    """

    pooled: dict[str, float] = field(default_factory=dict)
    pools: dict[str, tuple[Metric, list[Tensor] | None]] | None = None
    means: dict[str, tuple[float, int]] = field(default_factory=dict)
    skipped: set[str] = field(default_factory=set)
    averaged: set[str] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)
    _higher: dict[str, bool] = field(default_factory=dict)
    _waiting: dict[tuple[str, str], list[tuple[Sequence[int], Tensor, float]]] = field(default_factory=dict)
    _entries: dict[tuple[str, str], list[np.ndarray]] = field(default_factory=dict)

    def add(self, name: str, clients: Sequence[int], values: Tensor, reduction: str, weight: float = 1) -> None:
        """A value for each of ``clients``, which must not be changed afterwards. ``weight`` is its share in a mean."""
        self._waiting.setdefault((name, reduction), []).append((clients, values, weight))

    def add_result(self, name: str, client: int | None, result: Any, higher: bool | None = None) -> None:
        """What was computed from all samples of a ``client``, or of all clients: a score for each class or key.

        NaN is undefined. What is no number, such as a curve, is ``skipped``.
        """
        if isinstance(result, Real):
            result = torch.tensor(float(result), dtype=torch.float64)
        if isinstance(result, Mapping) or (isinstance(result, Tensor) and result.numel() != 1):
            for key, value in result.items() if isinstance(result, Mapping) else enumerate(result.flatten()):
                self.add_result(f"{name}_{key}", client, value, higher)
        elif not isinstance(result, Tensor):
            self.skipped.add(name)
        elif client is None:
            self.pooled[name] = float(result)
        else:
            self.add_results(name, [client], result.detach().clone(), higher)

    def add_results(self, name: str, clients: Sequence[int], values: Tensor, higher: bool | None) -> None:
        """A computed value, or a row of them, for each of ``clients``."""
        columns = values.reshape(len(clients), -1).unbind(1)
        for index, column in enumerate(columns):
            self.add(key := name if len(columns) == 1 else f"{name}_{index}", clients, column, COMPUTED)
            if higher is not None:
                self._higher[key] = higher

    def flush(self) -> None:
        """Bring what has been added to the host, for one wait."""
        waiting, self._waiting = self._waiting, {}
        copies = iter(download([values for entries in waiting.values() for _, values, _ in entries]))
        for key, entries in waiting.items():
            values = torch.cat([next(copies).double() for _ in entries]).numpy()
            clients = np.concatenate([clients for clients, _, _ in entries])
            weights = np.repeat([weight for _, _, weight in entries], [len(clients) for clients, _, _ in entries])
            self._entries.setdefault(key, []).append(np.stack([clients, values, weights]))

    def columns(self, ranks: Ranks, alone: bool) -> dict[str, Column]:
        """Every score of every rank's clients. A client that is ``alone`` is the pool too.

        Of two scores with one name, a computed one is kept.
        """
        self.flush()
        entries: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
        for own, directions, skipped in ranks.gather((self._entries, self._higher, self.skipped)):
            self._higher, self.skipped = self._higher | directions, self.skipped | skipped
            for key, pieces in own.items():
                entries[key] += pieces
        found: dict[str, Column] = {}
        for (name, reduction), pieces in sorted(entries.items(), key=lambda item: item[0][1] != COMPUTED):
            if name not in found:
                direction = self._higher.get(name, higher_is_better(name))
                found[name] = self._column(name, reduction, np.concatenate(pieces, axis=1), direction)
        for column in found.values() if alone else ():
            column.pooled = float(column.values[0]) if len(column.values) else None
        for name, value in self.pooled.items():
            if name not in found and not math.isnan(value):
                found[name] = Column(np.empty(0, int), np.empty(0), higher_is_better(name), value, 0)
        return found

    def _column(self, name: str, reduction: str, entries: np.ndarray, higher: bool | None) -> Column:
        owners, values, weights = entries[:, entries[0].argsort(kind="stable")]
        clients, starts = np.unique(owners.astype(int), return_index=True)
        with np.errstate(invalid="ignore", divide="ignore"):
            if reduction not in ("mean", COMPUTED):
                own = REDUCTIONS[reduction].reduceat(values, starts)
                return Column(clients, own, higher, float(REDUCTIONS[reduction].reduce(own)), 0, reduction)
            sums, counts = np.add.reduceat(values * weights, starts), np.add.reduceat(weights, starts)
            own, pooled = sums / counts, float(sums.sum() / counts.sum())
        if reduction == "mean":  # NaN stays in sight: it comes from a model that has diverged.
            return Column(clients, own, higher, pooled, 0, reduction, counts.sum())
        defined, whole = ~np.isnan(own), None if math.isnan(self.pooled.get(name, math.nan)) else self.pooled[name]
        undefined = int((~defined).sum())
        return Column(clients[defined], own[defined], higher, whole, undefined, COMPUTED, *self.means.get(name, ()))
