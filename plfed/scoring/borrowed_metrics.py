"""Makes torchmetrics objects exact for each client and for the pool, whoever updates and computes them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any
from unittest.mock import patch

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from plfed.cluster.ranks import Ranks
from plfed.metrics.outputs import widened, widest_float
from plfed.metrics.stock import depends_on_batches, exact_value
from plfed.utils.devices import HOST
from plfed.utils.internals import keep_on_rank, merge_states, tree_map_only, ungroup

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
                load_state(metric, _fresh(twin, self._device))
                vars(metric).update(_Intercepted(metric, twin, self).methods())
            yield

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
                load_state(metric, before)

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
                load_state(metric, twin)

    def keep(self, named: Mapping[str, Metric], pools: dict[str, Any] | None) -> None:
        """Put copies of the ``named`` metrics, as they are now, in ``pools``, if there are any."""
        if pools is not None:
            pools |= {name: (_fresh(own, self._device, reset=False), None) for name, own in named.items()}


def compute_together(metrics: Sequence[Metric]) -> Any:
    """The score of all the samples that these copies of one metric hold. The first is changed."""
    for layers in zip(*(metric.modules() for metric in metrics), strict=True):
        if states := [own.metric_state for own in layers if isinstance(own, Metric) and own.update_called]:
            merge_states(layers[0], states)  # type: ignore[arg-type]
    exact = exact_value(metrics[0])
    return type(metrics[0]).compute(metrics[0]) if exact is None else exact


def was_updated(metric: Metric) -> bool:
    return any(inner.update_called for inner in metric.modules() if isinstance(inner, Metric))


def load_state(metric: Metric, source: Metric) -> None:
    """Hand the states and plain attributes of ``source`` over to ``metric``."""
    vars(metric).update({name: value for name, value in vars(source).items() if name not in _NOT_STATE})


class _Intercepted:
    """The methods that one borrowed metric answers with. Within ``forward`` it works as torchmetrics wrote it."""

    def __init__(self, metric: Metric, twin: Metric, owner: BorrowedMetrics) -> None:
        self._metric, self._twin, self._owner, self._in_forward = metric, twin, owner, False
        self._update, self._compute, self._forward = metric.update, metric.compute, metric.forward
        self._widens = _can_widen(metric)
        self._only_wraps = not metric.metric_state and any(isinstance(child, Metric) for child in metric.children())

    def methods(self) -> dict[str, Callable[..., Any]]:
        return {"update": self.update, "compute": self.compute, "forward": self.forward}

    def update(self, *arguments: Any, **keywords: Any) -> None:
        self._call(self._update, arguments, keywords)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        value = self._call(self._forward_alone, arguments, keywords)
        if depends_on_batches(self._metric):
            self._owner.batch_values.append(value)
        return value

    def compute(self) -> Any:
        if self._in_forward:
            return self._compute()
        try:
            exact = exact_value(self._metric)
            return self._compute() if exact is None else exact
        except ValueError:  # How torchmetrics says that there are too few samples.
            return torch.tensor(torch.nan, device=self._metric.device)

    def _forward_alone(self, *arguments: Any, **keywords: Any) -> Any:
        self._in_forward = True
        try:
            return self._forward(*arguments, **keywords)
        finally:
            self._in_forward = False

    def _call(self, method: Callable[..., Any], arguments: Any, keywords: Mapping[str, Any]) -> Any:
        if self._in_forward:
            return method(*arguments, **keywords)
        if self._widens:
            arguments, keywords = tree_map_only(Tensor, widened, (arguments, keywords))
        with torch.autocast(self._metric.device.type, enabled=False):
            result = method(*arguments, **keywords)
            if self._owner.pooling and not self._only_wraps:
                self._twin.update(*arguments, **keywords)
        return result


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
