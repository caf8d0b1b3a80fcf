"""Metric objects in a batched step: their calls are noted, and made afterwards for each client on its own state."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor
from torchmetrics import MaxMetric, MeanMetric, Metric, MetricCollection, MinMetric, SumMetric
from torchmetrics.classification import MulticlassStatScores

from plfed.client import Fallback
from plfed.training.executors import TrainingLog, logged_means
from plfed.training.module.binding import BoundModule
from plfed.utils.internals import tree_flatten

_AGGREGATES = (MeanMetric, SumMetric, MaxMetric, MinMetric)
_SUMS_OVER_SAMPLES = ("torchmetrics.classification.", "torchmetrics.regression.")


class _Call(NamedTuple):
    """``leaves`` are the flat arguments. Within a step, each tensor among them is a ``_Row``."""

    metric: Any
    method: str
    structure: Any
    leaves: list[Any]


class _Row(str):
    """The name of one of a step's outputs, which have a row a client."""


class _BatchValue:
    """What a call of a metric will return. It can be logged, and nothing else."""

    def __init__(self, call: int, key: str | None = None) -> None:
        self.call, self.key = call, key

    def __bool__(self) -> NoReturn:
        raise Fallback("it computes with what a metric returns")

    def among(self, returned: list[Any]) -> Any:
        return returned[self.call] if self.key is None else returned[self.call][self.key]


class _Step(NamedTuple):
    epoch: int
    size: int
    calls: list[_Call]
    logged: dict[str, Any]


class DeferredMetrics:
    def __init__(self, model: BoundModule) -> None:
        self._model, self._calls, self._logged = model, list[_Call](), dict[str, Any]()
        self._targets = [*model.metrics, *(o for o in model.given.objects.values() if isinstance(o, MetricCollection))]
        self._steps: dict[int, list[_Step]] = defaultdict(list)

    @contextmanager
    def noting(self) -> Iterator[dict[str, Tensor]]:
        """Around a step. Gives the tensors that it must hand out beside its other outputs."""
        context, tensors = self._model.context, dict[str, Tensor]()
        self._calls = []

        def note(metric: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
            if method in ("compute", "reset"):
                context.fall_back(f"it calls `{method}` on a metric object")
            leaves, structure = tree_flatten((arguments, keywords))
            for position, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor):
                    leaves[position] = _Row(f"_metric {len(tensors)}")
                    tensors[leaves[position]] = leaf.detach().clone()
            self._calls.append(_Call(metric, method, structure, leaves))
            value = partial(_BatchValue, len(self._calls) - 1)
            if method == "forward":
                return value() if isinstance(metric, Metric) else {key: value(key) for key in metric.keys()}  # noqa: SIM118

        with ExitStack() as restore:
            for metric in self._targets:
                methods = {name: partial(note, metric, name) for name in ("update", "forward", "compute", "reset")}
                restore.enter_context(patch.dict(vars(metric), methods))
            yield tensors
        names = [name for name, value in context.logged.items() if isinstance(value, Metric | _BatchValue)]
        self._logged = {name: context.logged.pop(name) for name in names}

    def add(self, outputs: dict[str, Tensor], owners: Sequence[tuple[int, int]], size: int) -> None:
        """Take the last step's tensors out of its ``outputs``. ``owners`` are each row's client and epoch."""
        calls, self._calls, logged, self._logged = self._calls, [], self._logged, {}
        rows = {own: outputs.pop(own).unbind() for call in calls for own in call.leaves if isinstance(own, _Row)}
        for position, (client, epoch) in enumerate(owners if calls or logged else ()):
            made = [
                call._replace(leaves=[rows[own][position] if isinstance(own, _Row) else own for own in call.leaves])
                for call in calls
            ]
            self._steps[client].append(_Step(epoch, size, made, logged))

    def settle(self, log: TrainingLog, kept: Sequence[dict[str, Any]] | None) -> None:
        """Make each client's calls, and log what they come to. ``kept`` has the state of metrics that are not reset."""
        model, steps, self._steps = self._model, self._steps, defaultdict(list)
        for client, own in steps.items():
            model.load_metrics(state := {} if kept is None else kept[client])
            for epoch, same in groupby(own, lambda step: step.epoch):
                log.begin(rows := slice(client, client + 1), epoch)
                self._replay(list(same), log, rows)
                log.end_epoch()
            model.save_metrics(state)

    def _replay(self, steps: list[_Step], log: TrainingLog, rows: slice) -> None:
        context = self._model.context
        needs_values = any(isinstance(value, _BatchValue) for step in steps for value in step.logged.values())
        if not needs_values:
            _update_at_once([call for step in steps for call in step.calls])
        for step in steps:
            values = [_make(call) for call in step.calls if needs_values]
            context.logged = {n: v.among(values) if isinstance(v, _BatchValue) else v for n, v in step.logged.items()}
            for name, value in logged_means(self._model, step.size).items():
                log.record(name, value, [rows], step.size)
            log.hold(context, step.size)


@contextmanager
def deferring(model: BoundModule) -> Iterator[DeferredMetrics | None]:
    """Within the block, the module's steps leave its metric objects alone."""
    earlier, model.deferred = model.deferred, DeferredMetrics(model) if model.metrics else None
    try:
        yield model.deferred
    finally:
        model.deferred = earlier


def _make(call: _Call) -> Any:
    arguments, keywords = call.structure.unflatten(call.leaves)
    return (call.metric.update if call.method == "update" else call.metric)(*arguments, **keywords)


def _update_at_once(calls: list[_Call]) -> None:
    """Make calls whose values nobody needs, as one update for each run of them where that is the same."""
    for metric in {id(call.metric): call.metric for call in calls}.values():
        for _, like in groupby((call for call in calls if call.metric is metric), _form):
            same = [call._replace(method="update") for call in like]
            for call in [_joined(same)] if _adds_up(metric, same) else same:
                _make(call)


def _joined(calls: list[_Call]) -> _Call:
    columns = zip(*(call.leaves for call in calls), strict=True)
    leaves = [torch.cat(torch.atleast_1d(own)) if isinstance(own[0], Tensor) else own[0] for own in columns]
    return calls[0]._replace(leaves=leaves)


def _form(call: _Call) -> Any:
    return call.structure, [(own.dim(), own.shape[1:]) if isinstance(own, Tensor) else own for own in call.leaves]


def _adds_up(metric: Any, calls: list[_Call]) -> bool:
    """Whether one update with all the samples is the same as these."""
    if isinstance(metric, MetricCollection):
        return all(_adds_up(own, calls) for own in metric.children())
    lengths = [{own.shape[:1] for own in call.leaves if isinstance(own, Tensor)} for call in calls]
    if any(len(own) != 1 for own in lengths) or not isinstance(calls[0].leaves[0], Tensor):
        return False
    if type(metric) in _AGGREGATES or () in lengths[0] or not type(metric).__module__.startswith(_SUMS_OVER_SAMPLES):
        return type(metric) in _AGGREGATES
    if isinstance(metric, MulticlassStatScores) or ".regression." in type(metric).__module__:
        return True
    # A classification metric takes a batch for probabilities if all of it lies between 0 and 1.
    scores = [own for call in calls for own in call.leaves if isinstance(own, Tensor) and own.is_floating_point()]
    return len({bool(((own >= 0) & (own <= 1)).all()) for own in scores}) <= 1
