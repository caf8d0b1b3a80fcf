"""Scores one client at a time as Lightning's loop would, and ends one more epoch over everyone's outputs."""

import re
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import MaxMetric, Metric, MetricCollection, MinMetric

from plfed.client import overrides
from plfed.cluster.ranks import Ranks
from plfed.core.weights import Weights
from plfed.metrics.outputs import tensors_in
from plfed.scoring.accumulation import REDUCTIONS, ScoreTable
from plfed.scoring.metrics import BorrowedMetrics, was_updated
from plfed.training.module.binding import BoundModule
from plfed.training.module.snapshot import GONE, WHOLE, Changes, Snapshot, label
from plfed.utils.devices import HOST

Batches = Callable[[], Iterator[tuple[int, Any]]]  # Starts a client's batches anew, each with its size.
Step = Callable[[Any, int], Any]

_EVENTS = ("model_eval", "model_train", "start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
# What torchmetrics' functions and scikit-learn's say where a class is missing, and the names of the scores concerned.
_LACKS_A_CLASS = re.compile("No (positive|negative) (samples|class)|Only one class")
_CURVE_SCORE = re.compile(r"auc|roc(?![a-z])|auprc|(?<![a-z])m?ap(?![a-z])|av\w*_?prec", re.IGNORECASE)


def score_name(logged: str) -> str:
    return logged.removeprefix("val/").removeprefix("test/")


def read_logged(name: str, value: Any, reduce_fx: Any) -> tuple[str, Tensor]:
    """A call of ``self.log`` as its reduction, and a tensor of its own with one element."""
    reduction = getattr(reduce_fx, "__name__", reduce_fx).lower().replace("avg", "mean")
    if reduction not in REDUCTIONS:
        choices = ", ".join(REDUCTIONS)
        raise ValueError(f"`reduce_fx` is {reduction}. Choose one of: {choices}. Or log a torchmetrics Metric.")
    number = value.detach().clone() if isinstance(value, Tensor) else torch.tensor(float(value), dtype=torch.float64)
    if number.numel() != 1:
        raise ValueError(f"`self.log({name!r}, ...)` was given {number.numel()} values. Log one, such as their mean.")
    return reduction, number.reshape(1)


class EpochLog:
    """The log of one ``client``, or of the pool if that is ``None``.

    Attributes:
        metrics: The metric objects that were logged and are yet to be computed.
        size: The size of the current batch, or 0 outside the steps.
        names: The names that the current batch has logged.
        withheld: What is logged while this is set counts as undefined.
        left_out: The names that were withheld.
    """

    def __init__(self, table: ScoreTable, client: int | None, borrowed: BorrowedMetrics) -> None:
        self._table, self._client, self._borrowed = table, client, borrowed
        self.size, self.withheld = 0, False
        self.left_out: list[str] = []
        self.metrics: dict[str, Metric] = {}
        self.names: set[str] = set()
        self._at_end: dict[str, list[tuple[float, str, int]]] = defaultdict(list)

    def __call__(self, name: str, value: Any, reduce_fx: Any = "mean", batch_size: int | None = None) -> None:
        self.names.add(name := score_name(name))
        if self.withheld:
            self.left_out.append(name)
        if isinstance(value, Metric):
            self.metrics[name] = value
            return
        reduction, number = read_logged(name, torch.nan if self.withheld else value, reduce_fx)
        if self.size and self._client is not None:
            if any(value is rough for rough in self._borrowed.batch_values):
                self._table.averaged.add(name)
            weight = self.size if batch_size is None else float(batch_size)
            self._table.add(name, (self._client,), number, reduction, weight)
        else:
            self._at_end[name].append((float(number), reduction, 1 if batch_size is None else batch_size))

    def compute_metrics(self) -> list[Metric]:
        """Record the metric objects that were logged since the last call, and return them."""
        metrics, self.metrics = self.metrics, {}
        for name, metric in metrics.items():
            result = metric.compute() if was_updated(metric) and not self.withheld else torch.nan
            self._table.add_result(name, self._client, result, metric.higher_is_better)
        return list(metrics.values())

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Record what is logged up to the end of the block, which runs the hooks that end an epoch.

        A function such as ``binary_auroc`` returns 0 where a class is missing, and says so only in a warning.
        """
        self.size = 0
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", _LACKS_A_CLASS.pattern)
            yield
        lacks_class = any(_LACKS_A_CLASS.match(str(warning.message)) for warning in caught)
        for warning in caught:
            if not _LACKS_A_CLASS.match(text := str(warning.message)) and text not in self._table.warnings:
                self._table.warnings.add(text)
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        for name, entries in self._at_end.items():
            values, (reduction, *_), sizes = zip(*entries, strict=True)
            is_mean = reduction == "mean" and len(values) > 1
            result = np.average(values, weights=sizes) if is_mean else REDUCTIONS[reduction].reduce(values)
            self._table.add_result(name, self._client, np.nan if lacks_class and _CURVE_SCORE.search(name) else result)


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

    def _pool(self, shared: Weights | None, state: "PooledState | None") -> None:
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
            log.size, log.names = size, set()
            self.borrowed.batch_values.clear()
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
            list(self._steps(unheard, run, batches, step))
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
            if kept := {p: m for p, m in idle.items() if m.update_called and not any(m is other for other in logged)}:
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


class PooledState:
    """The pool's lists hold what every client's steps appended.

    Steps that change anything else, such as a counter, are run a second time, on the pool's values. The pool does not
    train, so it lacks whatever training changes. That shows in an attribute's total, which a client's epoch then finds
    otherwise than its last epoch left it.
    """

    def __init__(self, model: BoundModule) -> None:
        self._model = model
        self._appended: dict[tuple[str, Any], list[Any]] = defaultdict(list)
        self._carried: Changes = {}
        self._trained: set[str] = set()  # The attributes that the current client's training has changed.
        # Those that clients have `changed` or `emptied`; those that are wrong at the pool's `start` or `end`; and the
        # `tensors` that clients have made their own.
        self._names: dict[str, set[str]] = defaultdict(set)

    def arrive(self) -> dict[str, float]:
        """Before a client's epoch. Returns the total of each attribute that it has changed."""
        left, changed = self._model.own.get("totals", {}), self._model.changed_attributes(empty=True)
        found = {name: getattr(*self._place(name), None) for name in left} | changed
        emptied = {name for name, value in found.items() if type(value) is list and not value}
        brought = {name: _total(value) for name, value in found.items() if name not in emptied}
        self._trained = {name for name, total in brought.items() if total != left.get(name, 0)}
        self._names["emptied"] |= emptied
        self._names["changed"] |= brought.keys()
        self._names["start"] |= {name for name in self._trained if brought[name]}
        return brought

    @contextmanager
    def adding(self, brought: dict[str, float], run_again: Callable[[], None]) -> Iterator[None]:
        """Add what a client's steps do within the block."""
        started, begun = self._model.snapshot(), self._totals(brought)
        yield
        if not self._carried and (gained := started.appended()) is not None:
            for place, items in gained.items():
                self._appended[place] += items
        else:
            stepped = self._model.snapshot()
            started.restore()
            self.load(started)
            run_again()
            self._carried = deepcopy(started.changes(), {id(own): own for own in (GONE, *started.objects.values())})
            self._appended.clear()
            stepped.restore()
        ended = self._totals(brought) if self._carried else begun
        for name, total in brought.items():
            # What is carried starts from the first client's value, which is the pool's only if that is zero.
            is_wrong = total != 0 if ended[name] != total else name in self._trained
            if is_wrong and begun[name] == total:  # Or else a hook has reset it.
                self._names["end"].add(name)

    def leave(self) -> None:
        """After a client's epoch. What training has changed gets no total, so that it still shows in later epochs."""
        model = self._model
        names = sorted(model.changed_attributes().keys() - self._trained)
        totals = {name: total for name, total in self._totals(names).items() if total}
        if totals != model.own.get("totals", {}):
            model.own["totals"] = totals
        self._names["tensors"] |= {path for path, _ in tensor_changes(model)}

    def gather(self, ranks: Ranks) -> bool:
        """Join what all ranks have found. Returns whether that can be done."""
        if ranks.size == 1:
            return True
        own = move_data_to_device(list(self._appended.items()), HOST)
        shares = ranks.gather((own, dict(self._names), [label(*place) for place in self._carried]))
        self._appended.clear()
        for gained, names, _ in shares:
            for place, items in move_data_to_device(gained, self._model.device):
                self._appended[place] += items
            for kind, found in names.items():
                self._names[kind] |= found
        if apart := [name for *_, carried in shares for name in carried]:
            warnings.warn(
                f"The steps change `{min(apart)}`, which cannot be joined across ranks, so what the hooks log has "
                "no pooled score. Append to a list, or use a torchmetrics Metric.",
                stacklevel=1,
            )
        return not apart

    def load(self, started: Snapshot) -> None:
        """Make the attributes what the steps of all clients so far, in a row, would have made them."""
        started.apply(self._carried)
        started.extend(self._appended)

    def call_hooks(self, when: str, hooks: Callable[[EpochLog], None], log: EpochLog, is_shared: bool) -> None:
        """Call the pool's hooks, and withhold what they log after reading something that is each client's own."""
        model, names = self._model, self._names
        for name in names["emptied"] - names["changed"] if when == "start" else ():
            holder, key = self._place(name)
            vars(holder).setdefault(key, []).clear()
        places = [self._place(name) for name in names["changed"] - model.changed_attributes().keys() | names[when]]
        watched = {(id(holder), key) for holder, key in places}
        varying = [] if is_shared else [name for name, slot in model.layout.slots.items() if slot.kind != "constant"]
        personal = [model.originals[name] for name in (model.originals if names["tensors"] else varying)]

        def read(owner: Any, key: str) -> Any:
            log.withheld |= (id(owner), key) in watched
            return object.__getattribute__(owner, key)

        with ExitStack() as stack:
            for kind in {type(holder) for holder, _ in places}:
                stack.enter_context(patch.object(kind, "__getattribute__", read))
            try:
                with _Withholding(log, personal):
                    hooks(log)
            except Exception:  # As when it stacks a list that training fills.
                if not log.withheld:
                    raise
                model.given.restore()

    def _totals(self, names: Iterable[str]) -> dict[str, float]:
        return {name: _total(getattr(*self._place(name), None)) for name in names}

    def _place(self, name: str) -> tuple[Any, str]:
        path, _, key = name.rpartition(".")
        return self._model.holders[path], key


def _total(value: Any, depth: int = 3) -> float:
    """The sum of the numbers in an attribute, such as a meter or a list. A text in a list counts as one."""
    if isinstance(value, Tensor):
        return float(value.nan_to_num().sum())
    if isinstance(value, int | float | np.number | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
        return float(np.nan_to_num(value).sum())
    if not depth or isinstance(value, nn.Module):
        return 0
    if isinstance(value, list | tuple | deque):
        return sum(isinstance(item, str) + _total(item, depth - 1) for item in value)
    held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_total(item, depth - 1) for item in held.values())


def tensor_changes(model: BoundModule) -> list[tuple[str, Any]]:
    """The places where a client has changed a tensor of its module."""
    own = (("own", "buffers"), ("own", "weights"))
    changes = model.given.changes().items()
    return [place for place, value in changes if place in own or (place[1] is WHOLE and isinstance(value, Tensor))]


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
