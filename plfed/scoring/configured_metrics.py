"""Scores outputs with the metrics of ``configure_metrics``, for a cohort at once wherever a metric allows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from plfed.cluster.ranks import Ranks
from plfed.metrics.base import CohortMetric, CollectedMetric, SummedMetric, sum_by
from plfed.metrics.outputs import OutputFormat, Predictions, widened
from plfed.metrics.stock import arguments_for, as_cohort_metric, format_for
from plfed.scoring.accumulation import ScoreTable
from plfed.scoring.borrowed_metrics import BorrowedMetrics, compute_together, was_updated
from plfed.utils.devices import download

MEASURED_AT_ONCE = 2**21  # Bytes of outputs.


class ConfiguredMetrics:
    """One pass's metrics. Those that score a cohort take :meth:`add`; the ``others`` see one client at a time.

    Attributes:
        unreadable: plfed's own metrics for which the outputs gave nothing to score.
    """

    def __init__(self, metrics: Mapping[str, Metric], table: ScoreTable, device: torch.device) -> None:
        self._metrics, self._table, self._device = metrics, table, device
        self._cohort: dict[str, tuple[CohortMetric, OutputFormat]] = {}
        self.others: dict[str, Metric] = {}
        self.is_reading = False
        self.unreadable: list[str] = []
        self._borrowed = BorrowedMetrics((), device)
        self._form: OutputFormat | None = None
        self._waiting: dict[Any, list[tuple[Sequence[int], Tensor, Tensor]]] = defaultdict(list)
        self._waiting_bytes = 0
        self._measured: dict[str, list[tuple[Sequence[int], Tensor]]] = defaultdict(list)
        self._pooled: dict[str, list[Tensor]] = defaultdict(list)

    @contextmanager
    def reading(self, form: OutputFormat | None, example: tuple[Any, Any]) -> Iterator[None]:
        """Score outputs of this format, of which ``example`` is one with its target."""
        self._form, self.is_reading = form, True
        for name, metric in self._metrics.items():
            takes_numbers = isinstance(metric, CohortMetric) and not metric.for_classes
            own = format_for(metric, form) if form else OutputFormat.by_shapes(*example) if takes_numbers else None
            fast = own and as_cohort_metric(metric, Predictions(*example, own))
            if own and fast and not (own.task == "regression" and fast.for_classes):
                self._cohort[name] = fast, own
            elif not isinstance(metric, CohortMetric):
                self.others[name] = deepcopy(metric).to(self._device)
            elif not (form and name == "accuracy" and example[1].is_floating_point()):  # The default, in a regression.
                self.unreadable.append(name)
        self._borrowed = BorrowedMetrics(self.others.values(), self._device)
        self._borrowed.pooling = True
        with self._borrowed.lent():
            yield

    def add(self, clients: Sequence[int], output: Any, target: Any) -> None:
        """A batch of one size for each of ``clients``, joined along the first dimension."""
        if not self._cohort:
            return
        values = next(iter(self._cohort.values()))[1].pick(output)
        shapes = len(values) // len(clients), values.shape[1:], target.shape[1:], values.dtype, target.dtype
        self._waiting[shapes].append((clients, values, target))
        self._waiting_bytes += values.nbytes
        if self._waiting_bytes > MEASURED_AT_ONCE:
            self._measure()

    def _measure(self) -> None:
        """Batches of one shape are measured together, as each call costs more than a small batch's arithmetic."""
        for batches in self._waiting.values():
            owners, outputs, targets = zip(*batches, strict=True)
            clients, output, target = list(chain(*owners)), torch.cat(outputs), torch.cat(targets)
            forms = {form for _, form in self._cohort.values()}
            read = {form: Predictions(output, target, replace(form, position=0), len(clients)) for form in forms}
            for name, (metric, form) in self._cohort.items():
                self._measured[name].append((clients, metric.measure(read[form])))
        self._waiting.clear()
        self._waiting_bytes = 0

    def update_others(self, output: Any, target: Any) -> None:
        """One batch of the current client."""
        for metric in self.others.values():
            metric.update(*arguments_for(metric, output, target, self._form))

    def end_client(self, client: int) -> None:
        self._compute_others(client)
        self._borrowed.reset()

    def end_cohort(self) -> None:
        """Score the clients that were added, on the host, for one wait."""
        self._measure()
        measured, self._measured = self._measured, defaultdict(list)
        copies = iter(download([values for entries in measured.values() for _, values in entries]))
        for name, entries in measured.items():
            metric, pieces = self._cohort[name][0], [widened(next(copies)) for _ in entries]
            clients, rows = np.unique(np.concatenate([own for own, _ in entries]), return_inverse=True)
            owners = torch.from_numpy(rows)
            if isinstance(metric, SummedMetric):
                totals = sum_by(owners, torch.cat(pieces), len(clients))
                scores, self._pooled[name] = metric.score(totals), [sum(self._pooled[name], totals.sum(0))]
            else:
                assert isinstance(metric, CollectedMetric)
                samples = torch.cat([piece.flatten(0, 1) for piece in pieces])
                lengths = torch.tensor([piece.shape[1] for piece in pieces for _ in range(len(piece))])
                scores = metric.score(samples, owners.repeat_interleave(lengths), len(clients))
                self._pooled[name].append(samples)
            self._table.add_results(name, clients.tolist(), scores, self._metrics[name].higher_is_better)

    def pool(self, ranks: Ranks) -> None:
        """Score all samples of all ranks. Every rank must be :meth:`reading`."""
        shares = ranks.gather(dict(self._pooled))
        for name, (metric, _) in self._cohort.items():
            if pieces := [piece for share in shares for piece in share.get(name, ())]:
                self._table.add_result(name, None, _score_pieces(metric, pieces))
                if isinstance(metric, SummedMetric) and metric.power:
                    self._table.means[name] = float(sum(totals[1] for totals in pieces)), metric.power
                if self._table.pools is not None:
                    self._table.pools[name] = metric, pieces
        self._borrowed.gather(ranks)
        self._borrowed.load_pooled()
        self._compute_others(None)
        self._borrowed.keep(self.others, self._table.pools)

    def _compute_others(self, client: int | None) -> None:
        for name, metric in self.others.items():
            if was_updated(metric):
                self._table.add_result(name, client, metric.compute(), metric.higher_is_better)


def score_members(pools: Sequence[tuple[Metric, list[Tensor] | None]]) -> Any:
    """One metric's score over several members' samples, from their tables' ``pools``."""
    metrics, pieces = zip(*pools, strict=True)
    return compute_together(metrics) if pieces[0] is None else _score_pieces(metrics[0], list(chain(*pieces)))


def _score_pieces(metric: Any, pieces: list[Tensor]) -> Any:
    """The score of all that a cohort metric has measured."""
    if isinstance(metric, CollectedMetric):
        return metric.score_together(torch.cat(pieces))
    return metric.score(torch.stack(pieces).sum(0, keepdim=True))[0]
