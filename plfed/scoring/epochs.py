"""Scores one client at a time as Lightning's loop would, and ends one more epoch over everyone's outputs."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import MaxMetric, MinMetric

from plfed.client import overrides
from plfed.cluster.ranks import Ranks
from plfed.core.weights import Weights
from plfed.metrics.outputs import tensors_in
from plfed.scoring.accumulation import ScoreTable
from plfed.scoring.borrowed_metrics import BorrowedMetrics
from plfed.scoring.epoch_log import EpochLog
from plfed.scoring.module_state import ModuleState
from plfed.scoring.pooled_state import Memory, PooledState
from plfed.training.module.binding import BoundModule
from plfed.utils.internals import version_of

Batches = Callable[[], Iterator[tuple[int, Any]]]
"""Starts a client's batches anew, each with its size."""
Step = Callable[[Any, int], Any]

_EVENTS = ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")


def scoring_hooks(module: nn.Module, step: str) -> dict[str, Callable[..., Any]]:
    """The hooks around ``validation_step`` or ``test_step`` that the module defines, by their event.

    Where one of a wrapped module's two steps stands in for the other, so do its hooks.
    """
    adopted = getattr(getattr(module, step), "args", ())[:1]
    stage = (adopted[0] if adopted in (("validation_step",), ("test_step",)) else step).removesuffix("_step")
    return {event: getattr(module, name) for event in _EVENTS if overrides(module, name := f"on_{stage}_{event}")}


class Epochs:
    """The epochs of one ``kind`` of model: one for each client, and one for the pool, which has no steps of its own.

    A client that is ``alone`` is its own pool. The model must be attached.
    """

    def __init__(
        self, model: BoundModule, step: str, kind: str, table: ScoreTable, memory: Memory, alone: bool
    ) -> None:
        self._model, self._kind, self._table, self._memory, self._alone = model, kind, table, memory, alone
        self.hooks = scoring_hooks(model.module, step)
        self.is_custom = bool(self.hooks or overrides(model.module, step))
        loose = _loose_layers(model.module) if self.is_custom else []
        self.borrowed = BorrowedMetrics([model.module, *loose], model.device)
        isolates = self.hooks.keys() & {"epoch_end", "end"} and not (alone and kind == "personal")
        self._state = PooledState(model.module, kind, memory) if isolates else None
        self._logged: dict[str, int] = {}
        self._extremes: dict[tuple[str, int | None], dict[int, float]] = {}
        self._changes_buffers = False
        self._adds_forward = bool(getattr(model.module, "metric_names", None))

    @contextmanager
    def running(self) -> Iterator[None]:
        keep = False
        try:
            with self.borrowed.lent():
                yield
            keep = self._kind == "personal"
        finally:
            self._model.context.on_log = None
            if self._state is not None:
                self._state.close(keep)

    def run(self, client: int, weights: Weights, batches: Batches, step: Step) -> Iterator[tuple[Any, Any]]:
        """One client's epoch. Yields each output that the step returns, with its target."""
        log = EpochLog(self._table, client, self.borrowed)
        own = weights.clone() if self.is_custom else weights
        versions = [(name, buffer, version_of(buffer)) for name, buffer in own.buffers.items() if self.is_custom]
        with self._model.evaluating(own) if self.hooks else nullcontext():
            self._begin(log)
        self.borrowed.pooling = not self._alone
        yield from self._steps(log, own, batches, step)
        self.borrowed.pooling = False
        bound = self._model.bound(own.buffers) if versions else {}
        self._changes_buffers |= any(bound[n] is not b or version_of(b) != version for n, b, version in versions)
        if self._state is not None:
            self._state.after_steps(None if self._alone else lambda: self._run_again(weights, batches, step))
        if log.metrics:
            positions = {id(metric): position for position, metric in enumerate(self.borrowed.metrics)}
            self._logged |= {name: positions[id(m)] for name, m in log.metrics.items() if id(m) in positions}
        self._end(log)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Whatever the block does to the module, in the middle of an epoch, is undone."""
        bound, state = self._model.bound(self._model.layout.slots), ModuleState(self._model.module)
        before = state.read() if self.is_custom else None
        with self.borrowed.set_aside():
            yield
        self._model.bind(bound)
        if before is not None:
            state.restore(before)

    def pool(self, ranks: Ranks, shared: Weights | None) -> None:
        """The epoch of everyone's samples, on every rank. ``shared`` is the model of all clients, if they have one."""
        if self._alone or not (self.borrowed.metrics or self._state):
            return
        self.borrowed.gather(ranks)
        for logged, extremes, changes_buffers in ranks.gather((self._logged, self._extremes, self._changes_buffers)):
            self._logged, shared = self._logged | logged, None if changes_buffers else shared
            self._memory.extremes |= extremes
        apart = [] if self._state is None else self._state.gather(ranks, self._model.device)
        if apart:
            warnings.warn(
                f"The steps change `self.{apart[0]}`, which cannot be joined across ranks, so what the hooks log has "
                "no pooled score. Append to a list, or use a torchmetrics Metric.",
                stacklevel=1,
            )
        ranks.on_each(lambda: self._pool(shared, with_hooks=self._state is not None and not apart))

    def _pool(self, shared: Weights | None, with_hooks: bool) -> None:
        log, by_steps = (EpochLog(self._table, None, self.borrowed) for _ in range(2))
        weights = (self._model.layout.initial if shared is None else shared).clone()
        self._model.context.client = None
        with self._model.evaluating(weights):
            personal = self._model.bound(weights.named()).values() if shared is None else ()
            with _Withholding(log, personal):
                if with_hooks:
                    self._begin(log)
            self.borrowed.load_pooled()
            by_steps.metrics = {name: self.borrowed.metrics[position] for name, position in self._logged.items()}
            by_steps.compute_metrics()
            if self._state is not None and with_hooks:
                self._state.load_pooled()
                self._state.after_steps(None)
                with _Withholding(log, personal):
                    self._end(log)
        if log.left_out:
            warnings.warn(
                f"{', '.join(log.left_out)} has no pooled score, since a hook reads the model's tensors before it logs "
                "that, and each client has its own. The clients' scores and their mean are reported.",
                stacklevel=1,
            )

    def _begin(self, log: EpochLog) -> None:
        self._model.context.on_log = log
        self.borrowed.reset()
        if self._state is not None:
            self._state.begin(log.client)
        self._call("start")
        self._call("epoch_start")
        if self._state is not None:
            self._state.before_steps()

    def _steps(self, log: EpochLog, weights: Weights, batches: Batches, step: Step) -> Iterator[tuple[Any, Any]]:
        with self._model.evaluating(weights) as run:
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
        context, bound = self._model.context, self._model.bound(weights.named())
        log, context.on_log = context.on_log, (unheard := EpochLog(ScoreTable(), None, self.borrowed))
        with self.borrowed.set_aside():
            for _ in self._steps(unheard, weights.clone(), batches, step):
                pass
        context.on_log = log
        self._model.bind(bound)

    def _end(self, log: EpochLog) -> None:
        """Metrics that the steps logged are computed before the hooks, which may reset them, as in Lightning."""
        logged = log.compute_metrics()
        if self.hooks:
            idle = {
                position: metric
                for position, metric in enumerate(self.borrowed.metrics)
                if isinstance(metric, MaxMetric | MinMetric) and not metric.update_called
            }
            for position, value in self._memory.extremes.get(key := (self._kind, log.client), {}).items():
                if position in idle:
                    idle[position].update(value)
            with log.ending():
                self._call("epoch_end")
                logged += log.compute_metrics()
                self._call("end")
            kept = {p: m for p, m in idle.items() if m.update_called and not any(m is other for other in logged)}
            if kept:
                self._memory.extremes[key] = self._extremes[key] = {p: float(m.compute()) for p, m in kept.items()}
        for metric in logged:
            metric.reset()
        if self._state is not None:
            self._state.end(log.client)

    def _call(self, event: str, *arguments: Any) -> None:
        if event in self.hooks:
            self.hooks[event](*arguments)


def returned_loss(returned: Any, size: int) -> Tensor | None:
    """A step's loss. A bare tensor with a row for its one sample is an output."""
    if isinstance(returned, Tensor):
        return returned if returned.numel() == 1 and (not returned.ndim or size > 1) else None
    loss = returned.get("loss") if isinstance(returned, Mapping) else None
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def _loose_layers(module: nn.Module) -> list[nn.Module]:
    """What the module keeps in plain lists and dicts, where metrics are often found."""
    values = [entry.value for entry in ModuleState(module).read().values()]
    values += [item for value in values if isinstance(value, list | tuple) for item in value]
    return [value for value in values if isinstance(value, nn.Module)]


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
