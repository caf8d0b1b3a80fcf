"""Scores one client at a time as Lightning's loop would, and ends one more epoch over everyone's outputs."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import MaxMetric, Metric, MetricCollection, MinMetric

from plfed.client import overrides
from plfed.cluster.ranks import Ranks
from plfed.core.weights import Weights
from plfed.metrics.outputs import tensors_in
from plfed.scoring.accumulation import ScoreTable
from plfed.scoring.borrowed_metrics import BorrowedMetrics
from plfed.scoring.epoch_log import EpochLog
from plfed.scoring.pooled_state import PooledState
from plfed.training.module.binding import BoundModule
from plfed.training.module.snapshot import WHOLE

Batches = Callable[[], Iterator[tuple[int, Any]]]
"""Starts a client's batches anew, each with its size."""
Step = Callable[[Any, int], Any]

_EVENTS = ("model_eval", "model_train", "start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")


def scoring_hooks(model: BoundModule, step: str) -> dict[str, Callable[..., Any]]:
    """The hooks around ``validation_step`` or ``test_step`` that the module or a callback defines, by their event.

    Where one of a wrapped module's two steps stands in for the other, so do its hooks.
    """
    adopted = getattr(getattr(model.module, step), "args", ())[:1]
    stage = (adopted[0] if adopted in (("validation_step",), ("test_step",)) else step).removesuffix("_step")
    return {event: partial(model.hooks, name) for event in _EVENTS if (name := f"on_{stage}_{event}") in model.hooks}


class Epochs:
    """The epochs of one kind of model: one for each client, and one for the pool, which has no steps of its own.

    A client that is ``alone`` is its own pool. The model must be attached.
    """

    def __init__(self, model: BoundModule, step: str, table: ScoreTable, alone: bool) -> None:
        self._model, self._table, self._alone = model, table, alone
        self.hooks = scoring_hooks(model, step)
        self.is_custom = bool(self.hooks or overrides(model.module, step))
        loose = [own for own in model.given.objects.values() if isinstance(own, Metric | MetricCollection)]
        self.borrowed = BorrowedMetrics([model.module, *loose], model.device)
        self._state = PooledState(model) if self.hooks.keys() & {"epoch_end", "end"} and not alone else None
        self._logged: dict[str, int] = {}
        self._unreset: set[str] = set()
        self._is_changed, self._brought = False, set[str]()
        self._adds_forward = bool(getattr(model.module, "metric_names", None))

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self.borrowed.lent():
                yield
        finally:
            self._model.context.on_log = None

    def run(self, client: int, weights: Weights, batches: Batches, step: Step) -> Iterator[tuple[Any, Any]]:
        """One client's epoch. Yields each output that the step returns, with its target."""
        model, log = self._model, EpochLog(self._table, client, self.borrowed)
        self._brought |= model.changed_attributes().keys() if self._state else set()
        with model.evaluating(weights) as run, model.keeping_changes() if model.has_own_code else nullcontext():
            brought = self._counts()
            self._begin(log)
            started, unreset = self._state and model.snapshot(), brought.items() & self._counts().items()
            self.borrowed.pooling = not self._alone
            yield from self._steps(log, run, batches, step)
            self.borrowed.pooling = False
            if self._state and started:
                self._unreset |= {name for name, _ in unreset - self._counts().items()}
                self._state.add(started, lambda: self._run_again(weights, batches, step))
            if log.metrics:
                positions = {id(metric): position for position, metric in enumerate(self.borrowed.metrics)}
                self._logged |= {name: positions[id(m)] for name, m in log.metrics.items() if id(m) in positions}
            self._end(log)
        self._is_changed |= bool(self._state) and any(map(is_tensor_change, model.given.changes().items()))

    def _counts(self) -> dict[str, float]:
        """The numbers that the client has changed, by the attribute that holds each, where they are not zero."""
        found = self._model.changed_attributes() if self._state else {}
        totals = {name: _total(value) for name, value in found.items()}
        return {name: total for name, total in totals.items() if total}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Whatever the block does to the module, in the middle of an epoch, is undone."""
        with self.borrowed.set_aside(), self._model.rehearsal():
            yield

    def pool(self, ranks: Ranks, shared: Weights | None, as_pool: AbstractContextManager[None]) -> None:
        """The epoch of everyone's samples, on every rank. ``shared`` is the model of all clients, if they have one."""
        if self._alone or not (self.borrowed.metrics or self._state):
            return
        self.borrowed.gather(ranks)
        for logged, is_changed, brought, unreset in ranks.gather(
            (self._logged, self._is_changed, self._brought, self._unreset)
        ):
            self._brought, self._unreset = self._brought | brought, self._unreset | unreset
            self._logged, self._is_changed = self._logged | logged, self._is_changed or is_changed
        apart = [] if self._state is None else self._state.gather(ranks)
        if apart:
            warnings.warn(
                f"The steps change `{apart[0]}`, which cannot be joined across ranks, so what the hooks log has "
                "no pooled score. Append to a list, or use a torchmetrics Metric.",
                stacklevel=1,
            )
        with as_pool:
            ranks.on_each(lambda: self._pool(None if self._is_changed else shared, None if apart else self._state))

    def _pool(self, shared: Weights | None, state: PooledState | None) -> None:
        model, (log, by_steps) = self._model, (EpochLog(self._table, None, self.borrowed) for _ in range(2))
        weights = (model.layout.initial if shared is None else shared).clone()
        model.context.client = None

        def is_personal(name: str) -> bool:
            return self._is_changed or model.layout.slots[name].kind != "constant"

        with model.evaluating(weights):
            personal = [model.originals[name] for name in model.originals if shared is None and is_personal(name)]
            if state is not None:
                with self._without_clients(log), _Withholding(log, personal):
                    self._begin(log)
            self.borrowed.load_pooled()
            by_steps.metrics = {name: self.borrowed.metrics[position] for name, position in self._logged.items()}
            self.borrowed.keep(by_steps.metrics, self._table.pools)
            by_steps.compute_metrics()
            if state is not None:
                state.load(model.snapshot())
                with self._without_clients(log), _Withholding(log, personal):
                    self._end(log)
        if log.left_out:
            warnings.warn(
                f"{', '.join(log.left_out)} has no pooled score, since a hook reads tensors or attributes before it "
                "logs that, and each client has its own. The clients' scores and their mean are reported.",
                stacklevel=1,
            )

    @contextmanager
    def _without_clients(self, log: EpochLog) -> Iterator[None]:
        """Withhold what is logged once an attribute is read that clients have changed, and the pool has not.

        So does a count that each client's steps carry on from an earlier epoch.
        """
        model = self._model
        places = (name.rpartition(".") for name in self._brought - model.changed_attributes().keys() | self._unreset)
        watched = {(id(model.holders[path]), key): type(model.holders[path]) for path, _, key in places}

        def read(owner: Any, key: str) -> Any:
            log.withheld |= (id(owner), key) in watched
            return object.__getattribute__(owner, key)

        with ExitStack() as stack:
            for kind in set(watched.values()):
                stack.enter_context(patch.object(kind, "__getattribute__", read))
            try:
                yield
            except Exception:  # As when it stacks a list that training fills.
                if not log.withheld:
                    raise
                model.given.restore()

    def _begin(self, log: EpochLog) -> None:
        self._model.context.on_log = log
        self.borrowed.reset()
        if "model_eval" in self.hooks:
            self._model.modes.eval_by(self.hooks["model_eval"])
        self._call("start")
        self._call("epoch_start")

    def _steps(self, log: EpochLog, run: Callable[..., Any], batches: Batches, step: Step) -> Iterator[tuple[Any, Any]]:
        for index, (size, batch) in enumerate(batches()):
            log.begin_batch(size)
            self._call("batch_start", batch, index)
            returned = run(step, batch, index)
            self._call("batch_end", returned, batch, index)
            if "loss" not in log.names and (loss := returned_loss(returned, size)) is not None:
                log("loss", loss)
            if isinstance(returned, Mapping) and "output" in returned and "target" in returned:
                yield returned["output"], returned["target"]
            elif self._adds_forward:  # Metrics that were asked for by name need an output.
                inputs, target = self._model.module.split_batch(batch)
                yield run(self._model.module, inputs), target

    def _run_again(self, weights: Weights, batches: Batches, step: Step) -> None:
        model = self._model
        model.collect()
        log, loaded = model.context.on_log, dict(model.loaded)
        model.context.on_log = unheard = EpochLog(ScoreTable(), None, self.borrowed)
        with self.borrowed.set_aside(), model.evaluating(weights.clone()) as run:
            for _ in self._steps(unheard, run, batches, step):
                pass
        model.context.on_log = log
        model.load(loaded)

    def _end(self, log: EpochLog) -> None:
        """Metrics that the steps logged are computed before the hooks, which may reset them, as in Lightning."""
        logged = log.compute_metrics()
        if self.hooks:
            idle = {
                position: metric
                for position, metric in enumerate(self.borrowed.metrics)
                if isinstance(metric, MaxMetric | MinMetric) and not metric.update_called
            }
            for position, value in self._model.own.get("extremes", {}).items():
                if position in idle:
                    idle[position].update(value)
            with log.ending():
                self._call("epoch_end")
                logged += log.compute_metrics()
                self._call("end")
            kept = {p: m for p, m in idle.items() if m.update_called and not any(m is other for other in logged)}
            if kept:
                self._model.own["extremes"] = {p: float(m.compute()) for p, m in kept.items()}
        for metric in logged:
            metric.reset()
        self._call("model_train")

    def _call(self, event: str, *arguments: Any) -> None:
        if event in self.hooks:
            self.hooks[event](*arguments)


def returned_loss(returned: Any, size: int) -> Tensor | None:
    """A step's loss. A bare tensor with a row for its one sample is an output."""
    if isinstance(returned, Tensor):
        return returned if returned.numel() == 1 and (not returned.ndim or size > 1) else None
    loss = returned.get("loss") if isinstance(returned, Mapping) else None
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def _total(value: Any) -> float:
    """The sum of a number, a tensor, or those that a meter holds."""
    if isinstance(value, Tensor | int | float):
        return float(torch.as_tensor(value).nan_to_num().sum())
    held = value if isinstance(value, dict) else {} if isinstance(value, nn.Module) else getattr(value, "__dict__", {})
    return sum(_total(own) for own in held.values() if isinstance(own, Tensor | int | float))


def is_tensor_change(change: tuple[tuple[str, Any], Any]) -> bool:
    (path, key), value = change
    return (key is WHOLE and isinstance(value, Tensor)) or (path == "own" and key in ("buffers", "weights"))


class _Withholding(TorchFunctionMode):
    """Withholds whatever is logged once the values of any of ``tensors`` have been read."""

    def __init__(self, log: EpochLog, tensors: Collection[Tensor]) -> None:
        super().__init__()
        self._log, self._watched = log, {id(tensor) for tensor in tensors}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        asks_about_form = getattr(func, "__name__", "") in ("__get__", "size", "dim", "numel")
        if self._watched and (isinstance(result, Tensor) or not asks_about_form):
            self._log.withheld |= any(id(tensor) in self._watched for tensor in tensors_in((args, kwargs)))
        return result
