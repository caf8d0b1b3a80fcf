"""Makes metrics exact for each client and for the pool: those of ``configure_metrics``, and a module's own objects."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from plfed.cluster.ranks import Ranks
from plfed.metrics.outputs import OutputFormat, Predictions, widened, widest_float
from plfed.metrics.own import CohortMetric, CollectedMetric, SummedMetric, sum_by
from plfed.metrics.stock import arguments_for, as_cohort_metric, depends_on_batches, exact_value, format_for
from plfed.scoring.accumulation import ScoreTable
from plfed.utils.devices import HOST, download
from plfed.utils.internals import keep_on_rank, merge_states, tree_map_only, ungroup

MEASURED_AT_ONCE = 2**21  # Bytes of outputs.
_NOT_STATE = frozenset(vars(nn.Module())) | {"update", "compute", "forward"}


class BorrowedMetrics:
    """The metrics within ``roots``, with fresh states in float64 while they are :meth:`lent`.

    Each update also goes to a twin, which so sees every client's samples. Merging the clients' states instead would
    miscount means, and many metrics refuse it.

    Attributes:
        pooling: Whether updates reach the twins.
        batch_values: What ``forward`` has returned, for metrics whose mean over batches is not their score.
    """

    def __init__(self, roots: Iterable[nn.Module], device: torch.device) -> None:
        layers = list({id(layer): layer for root in roots for layer in root.modules()}.values())
        self.metrics = [layer for layer in layers if isinstance(layer, Metric)]
        self._collections = [layer for layer in layers if isinstance(layer, MetricCollection)]
        self._device, self.pooling = device, False
        self.batch_values: list[Any] = []
        self._twins = [_fresh(metric, device) for metric in self.metrics]

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Afterwards the metrics are as they were found."""
        with ExitStack() as restore:
            for layer in (*self.metrics, *self._collections):
                restore.enter_context(patch.dict(vars(layer)))
            for collection in self._collections:
                ungroup(collection)  # Or it would update one metric of a group, and hide the others from their twins.
            for metric, twin in zip(self.metrics, self._twins, strict=True):
                _load_state(metric, _fresh(twin, self._device))
                self._intercept(metric, twin)
            yield

    def _intercept(self, metric: Metric, twin: Metric) -> None:
        """Give ``metric`` its borrowed methods. Within ``forward`` it works as torchmetrics wrote it."""
        update, compute, forward, widens = metric.update, metric.compute, metric.forward, _can_widen(metric)
        only_wraps = not metric.metric_state and any(isinstance(child, Metric) for child in metric.children())
        in_forward = False

        def feed(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            nonlocal in_forward
            if in_forward or method not in (update, forward):  # Another method is that of a clone.
                return method(*arguments, **keywords)
            if widens:
                arguments, keywords = tree_map_only(Tensor, widened, (arguments, keywords))
            with torch.autocast(metric.device.type, enabled=False):
                in_forward = method is forward
                try:
                    result = method(*arguments, **keywords)
                finally:
                    in_forward = False
                if self.pooling and not only_wraps:
                    twin.update(*arguments, **keywords)
            if method is forward and depends_on_batches(metric):
                self.batch_values.append(result)
            return result

        def score() -> Any:
            if in_forward:
                return compute()
            try:
                return compute() if (exact := exact_value(metric)) is None else exact
            except ValueError:  # How torchmetrics says that there are too few samples.
                return torch.tensor(torch.nan, device=metric.device)

        vars(metric).update(update=partial(feed, update), forward=partial(feed, forward), compute=score)

    def reset(self) -> None:
        self.batch_values.clear()
        for metric in self.metrics:
            metric.reset()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Whatever the block does to the metrics is undone, and is not pooled."""
        saved = [_fresh(metric, self._device, reset=False) for metric in self.metrics]
        pooling, self.pooling = self.pooling, False
        try:
            yield
        finally:
            self.pooling = pooling
            for metric, before in zip(self.metrics, saved, strict=True):
                _load_state(metric, before)

    def gather(self, ranks: Ranks) -> None:
        """Combine the twins of all ranks, some of which may have scored nothing."""
        if ranks.size == 1 or not self.metrics:
            return
        own = [move_data_to_device(twin.metric_state, HOST) if twin.update_called else None for twin in self._twins]
        for twin, states in zip(self._twins, zip(*ranks.gather(own), strict=True), strict=True):
            if updated := [move_data_to_device(state, self._device) for state in states if state is not None]:
                merge_states(twin, updated)

    def load_pooled(self) -> None:
        """Make every metric that was updated hold all clients' samples."""
        for metric, twin in zip(self.metrics, self._twins, strict=True):
            if twin.update_called:
                _load_state(metric, twin)

    def keep(self, named: Mapping[str, Metric], pools: dict[str, Any] | None) -> None:
        """Put copies of the ``named`` metrics, as they are now, in ``pools``, if there are any."""
        if pools is not None:
            pools |= {name: (_fresh(own, self._device, reset=False), None) for name, own in named.items()}


class ConfiguredMetrics:
    """One pass's metrics. Those that score a cohort take :meth:`add`; the ``others`` see one client at a time."""

    def __init__(self, metrics: Mapping[str, Metric], table: ScoreTable, device: torch.device) -> None:
        self._metrics, self._table, self._device = metrics, table, device
        self._cohort: dict[str, tuple[CohortMetric, OutputFormat]] = {}
        self.others: dict[str, Metric] = {}
        self.is_reading = False
        self.unreadable: list[str] = []  # plfed's own metrics for which the outputs gave nothing to score.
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

    def end_client(self, client: int | None) -> None:
        """Compute the ``others`` for a client, or for the pool."""
        for name, metric in self.others.items():
            if was_updated(metric):
                self._table.add_result(name, client, metric.compute(), metric.higher_is_better)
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
        self._borrowed.keep(self.others, self._table.pools)
        self.end_client(None)


def score_members(pools: Sequence[tuple[Metric, list[Tensor] | None]]) -> Any:
    """One metric's score over several members' samples, from their tables' ``pools``."""
    metrics, pieces = zip(*pools, strict=True)
    if pieces[0] is not None:
        return _score_pieces(metrics[0], list(chain(*pieces)))
    for layers in zip(*(metric.modules() for metric in metrics), strict=True):
        if states := [own.metric_state for own in layers if isinstance(own, Metric) and own.update_called]:
            merge_states(layers[0], states)
    return type(metrics[0]).compute(metrics[0]) if (exact := exact_value(metrics[0])) is None else exact


def _score_pieces(metric: Any, pieces: list[Tensor]) -> Any:
    """The score of all that a cohort metric has measured."""
    if isinstance(metric, CollectedMetric):
        return metric.score_together(torch.cat(pieces))
    return metric.score(torch.stack(pieces).sum(0, keepdim=True))[0]


def was_updated(metric: Metric) -> bool:
    return any(inner.update_called for inner in metric.modules() if isinstance(inner, Metric))


def _load_state(metric: Metric, source: Metric) -> None:
    """Hand the states and plain attributes of ``source`` over to ``metric``."""
    vars(metric).update({name: value for name, value in vars(source).items() if name not in _NOT_STATE})


def _can_widen(metric: Metric) -> bool:
    """False for a metric that holds a network, or floats of its own that its inputs may have to match."""
    if next(metric.parameters(), None) is not None:
        return False
    held = [value for name, value in vars(metric).items() if name not in metric.metric_state and name[0] != "_"]
    own_floats = any(isinstance(value, Tensor) and value.is_floating_point() for value in (*held, *metric.buffers()))
    return not own_floats or type(metric).__module__.startswith("torchmetrics.")


def _fresh(metric: Metric, device: torch.device, reset: bool = True) -> Metric:
    """A copy that shares the tensors of any network inside ``metric``."""
    shared: dict[int, Any] = {id(parameter): parameter for parameter in metric.parameters()}
    shared |= {id(vars(inner)["forward"]): inner.forward for inner in metric.modules() if "forward" in vars(inner)}
    copy = deepcopy(metric, shared)
    if not reset:
        return copy
    for inner in copy.modules():
        if isinstance(inner, Metric):
            keep_on_rank(inner)
            inner.reset()
    return copy.to(device, widest_float(device)) if _can_widen(metric) else copy.to(device)
