"""Scores one client at a time as Lightning's loop would, and ends one more epoch over everyone's outputs."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor
from torchmetrics import MaxMetric, Metric, MetricCollection, MinMetric

from plfed.client import overrides
from plfed.cluster.ranks import Ranks
from plfed.core.weights import Weights
from plfed.scoring.accumulation import ScoreTable
from plfed.scoring.borrowed_metrics import BorrowedMetrics
from plfed.scoring.epoch_log import EpochLog
from plfed.scoring.pooled_state import PooledState
from plfed.training.module.binding import BoundModule

Batches = Callable[[], Iterator[tuple[int, Any]]]  # Starts a client's batches anew, each with its size.
Step = Callable[[Any, int], Any]

_EVENTS = ("model_eval", "model_train", "start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")


class Epochs:
    """The epochs of one kind of model: one for each client, and one for the pool, which has no steps of its own.

    A client that is ``alone`` is its own pool. The model must be attached.
    """

    def __init__(self, model: BoundModule, step: str, table: ScoreTable, alone: bool) -> None:
        self._model, self._table, self._alone = model, table, alone
        # Where one of a wrapped module's two steps stands in for the other, so do its hooks.
        adopted = getattr(getattr(model.module, step), "args", ())[:1]
        stage = (adopted[0] if adopted in (("validation_step",), ("test_step",)) else step).removesuffix("_step")
        self._hooks = {event: name for event in _EVENTS if (name := f"on_{stage}_{event}") in model.hooks}
        self.is_custom = bool(self._hooks or overrides(model.module, step))
        loose = [own for own in model.given.objects.values() if isinstance(own, Metric | MetricCollection)]
        self.borrowed = BorrowedMetrics([model.module, *loose], model.device)
        self._state = PooledState(model) if self._hooks.keys() & {"epoch_end", "end"} and not alone else None
        self._logged: dict[str, int] = {}

    def run(self, client: int, weights: Weights, batches: Batches, step: Step) -> Iterator[tuple[Any, Any]]:
        """One client's epoch. Yields each output that the step returns, with its target."""
        model, state, log = self._model, self._state, EpochLog(self._table, client, self.borrowed)
        with model.evaluating(weights) as run, model.keeping_changes() if model.has_own_code else nullcontext():
            brought = state.arrive() if state else {}
            self._begin(log)
            with state.adding(brought, partial(self._run_again, weights, batches, step)) if state else nullcontext():
                self.borrowed.pooling = not self._alone
                yield from self._steps(log, run, batches, step)
                self.borrowed.pooling = False
            positions = {id(metric): position for position, metric in enumerate(self.borrowed.metrics)}
            self._logged |= {name: positions[id(m)] for name, m in log.metrics.items() if id(m) in positions}
            self._end(log)
        if state:
            state.leave()

    def pool(self, ranks: Ranks, shared: Weights | None, as_pool: AbstractContextManager[None]) -> None:
        """The epoch of everyone's samples, on every rank. ``shared`` is the model of all clients, if they have one."""
        if self._alone or not (self.borrowed.metrics or self._state):
            return
        self.borrowed.gather(ranks)
        for logged in ranks.gather(dict(self._logged)):
            self._logged |= logged
        state = self._state if self._state and self._state.gather(ranks) else None
        with as_pool:
            ranks.on_each(lambda: self._pool(shared, state))

    def _pool(self, shared: Weights | None, state: PooledState | None) -> None:
        model, (log, by_steps) = self._model, (EpochLog(self._table, None, self.borrowed) for _ in range(2))
        model.context.client = None
        with model.evaluating((model.layout.initial if shared is None else shared).clone()):
            if state:
                state.call_hooks("start", self._begin, log, shared is not None)
            self.borrowed.load_pooled()
            by_steps.metrics = {name: self.borrowed.metrics[position] for name, position in self._logged.items()}
            self.borrowed.keep(by_steps.metrics, self._table.pools)
            by_steps.compute_metrics()
            if state:
                state.load(model.snapshot())
                state.call_hooks("end", self._end, log, shared is not None)
        if log.left_out:
            warnings.warn(
                f"{', '.join(log.left_out)} has no pooled score, since a hook reads tensors or attributes before it "
                "logs that, and each client has its own. The clients' scores and their mean are reported.",
                stacklevel=1,
            )

    def _begin(self, log: EpochLog) -> None:
        self._model.context.on_log = log
        self.borrowed.reset()
        if "model_eval" in self._hooks:
            self._model.modes.eval_by(partial(self._call, "model_eval"))
        self._call("start")
        self._call("epoch_start")

    def _steps(self, log: EpochLog, run: Callable[..., Any], batches: Batches, step: Step) -> Iterator[tuple[Any, Any]]:
        for index, (size, batch) in enumerate(batches()):
            log.begin_batch(size)
            self._call("batch_start", batch, index)
            returned = run(step, batch, index)
            self._call("batch_end", returned, batch, index)
            if "loss" not in log.names and (loss := _returned_loss(returned, size)) is not None:
                log("loss", loss)
            if isinstance(returned, Mapping) and "output" in returned and "target" in returned:
                yield returned["output"], returned["target"]
            elif getattr(self._model.module, "metric_names", None):  # Metrics asked for by name need an output.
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
        if self._hooks:
            extremes = {p: m for p, m in enumerate(self.borrowed.metrics) if isinstance(m, MaxMetric | MinMetric)}
            idle = {position: metric for position, metric in extremes.items() if not metric.update_called}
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
        if event in self._hooks:
            self._model.hooks(self._hooks[event], *arguments)


def _returned_loss(returned: Any, size: int) -> Tensor | None:
    """A step's loss. A bare tensor with a row for its one sample is an output."""
    if isinstance(returned, Tensor):
        return returned if returned.numel() == 1 and (not returned.ndim or size > 1) else None
    loss = returned.get("loss") if isinstance(returned, Mapping) else None
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None
