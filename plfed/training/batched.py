"""The batched learner, an optimisation: one step for all the clients of a batch, with stacked optimizers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from plfed.client import Fallback, LocalProgress, StepContext
from plfed.core.batches import Batch
from plfed.training.deferred_metrics import deferring
from plfed.training.dense import DenseExecutor
from plfed.training.executors import Fit, LossScale, Request, Result, TrainingLog, as_fallback
from plfed.training.optimization.client_optimizers import StepSchedule
from plfed.training.optimization.steppers import Gradient, as_tensor
from plfed.training.runtime import Runtime
from plfed.utils.internals import tree_map

LARGEST_DENSE = 20_000  # Trainable values. A larger stack of linear layers takes longer to copy than to call again.


class Differentiator:
    """Computes scaled and clipped gradients for the clients of one cohort, and keeps what their steps logged."""

    def __init__(self, runtime: Runtime, ids: Sequence[str]) -> None:
        self._model, self._selector, self._clip_norm = runtime.model, runtime.selector, runtime.clip_norm
        self._scale = LossScale(runtime.model, len(ids)) if runtime.model.precision.scales_loss else None
        self.ids, self.log = ids, TrainingLog(runtime.model.device)

    def groups(self, batch: Batch) -> Iterator[Batch]:
        """``batch`` in the pieces that its executor can take."""
        is_whole = len(batch) == 1 or self._selector.executor(batch) is not self._selector.loop
        return iter([batch]) if is_whole else batch.in_turn()

    def __call__(self, request: Request, clip: bool = True) -> Result:
        """The batch must be one of :meth:`groups`."""
        result = self._run(request) if self._scale is None else self._run_scaled(request, self._scale)
        self.conclude(result, [request.batch], clip)
        request.batch.outputs = result.outputs
        return result

    def conclude(self, result: Result, batches: list[Batch], clip: bool = True) -> None:
        """Limit each client's gradient to the norm ``gradient_clip_val``, and note what ``batches`` logged."""
        if clip and self._clip_norm and result.gradients:
            gradients = {name: as_tensor(gradient) for name, gradient in result.gradients.items()}
            norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients.values()]).norm(dim=0)
            factors = (self._clip_norm / (norms + 1e-6)).clamp(max=1)
            result.gradients = {name: g * _by_row(factors, g) for name, g in gradients.items()}
        for name, values in result.logged.items():
            self.log.record(name, values, [batch.rows for batch in batches], batches[0].size)
        if self._model.deferred:
            owners = [(row, batch.epoch) for batch in batches for row in range(batch.rows.start, batch.rows.stop)]
            self._model.deferred.add(result.outputs, owners, batches[0].size)

    def totals(self, kept: Sequence[bool]) -> dict[str, tuple[float, int]]:
        return self.log.totals(kept)

    def _run(self, request: Request) -> Result:
        selector, batch, model = self._selector, request.batch, self._model
        if (executor := selector.executor(batch)) is not selector.loop:
            try:
                return executor.differentiate(request)
            except Exception as error:
                raise as_fallback(error) from error
        model.turn_to(self.ids[batch.rows.start])
        if selector.one_at_a_time:  # Without an optimizer, steps are counted as if every round had one epoch.
            steps = model.trainer.steps_an_epoch
            done = model.trainer.steps_in(model.trainer.current_epoch, steps)
            model.context.progress = LocalProgress(steps, steps, step=done + batch.index)
        self.log.begin(batch.rows, batch.epoch)
        result = executor.differentiate(request)
        self.log.hold(model.context, batch.size)
        return result

    def _run_scaled(self, request: Request, scale: LossScale) -> Result:
        """Where a client's float16 gradients overflow, lower its scale and repeat the step, so that none is skipped."""
        buffers = {name: buffer.clone() for name, buffer in request.weights.buffers.items()}
        while True:
            result = self._run(replace(request, scale=(scales := scale.values[request.batch.rows])))
            gradients = {name: as_tensor(gradient) for name, gradient in result.gradients.items()}
            if not scale.lower(request.batch.rows, gradients.values()):
                result.gradients = {name: g / _by_row(scales, g) for name, g in gradients.items()}
                return result
            for name, buffer in buffers.items():
                request.weights.buffers[name].copy_(buffer)


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))


class BatchedLearner:
    """Trains all rows of ``fit``, while it is :meth:`active`."""

    def __init__(self, runtime: Runtime, fit: Fit, differentiate: Differentiator) -> None:
        self._runtime, self._fit, self._differentiate = runtime, fit, differentiate
        self._stepper = runtime.optimizers.stepper(fit.weights, fit.part)
        self._taken = np.zeros(len(fit.steps), np.int64)
        self._schedule: StepSchedule | None = None
        self._requests: dict[tuple[int, int], Request] = {}

    @contextmanager
    def active(self, plan: Callable[[], list[Batch] | None]) -> Iterator["BatchedLearner"]:
        """Take up what the clients have kept, and keep it again afterwards. ``plan`` gives the batches, if known."""
        model, optimizers, fit, log = self._runtime.model, self._runtime.optimizers, self._fit, self._differentiate.log
        kept = optimizers.keep_state and fit.kept
        for row, states in enumerate(kept or ()):
            if fit.slot in states:
                self._stepper.load_state_dict(row, states[fit.slot])
        if optimizers.stacks_schedule:
            if (batches := plan()) is None:
                raise Fallback("it uses a scheduler of steps")
            before = [steps.get(fit.slot, 0) for steps in fit.steps]
            self._schedule = StepSchedule(optimizers, fit.slot, batches, fit.kept, before)
        defers = model.metrics and type(self._differentiate) is Differentiator
        with deferring(model) if defers else nullcontext() as metrics:
            yield self
        if metrics is not None:
            metrics.settle(log, fit.kept)
        for row, states in enumerate(kept or ()):
            states[fit.slot] = self._stepper.state_dict(row)
        for steps, taken in zip(fit.steps, self._taken.tolist(), strict=True):
            steps[fit.slot] = steps.get(fit.slot, 0) + taken
        log.end_epoch()

    def take(self, batch: Batch) -> None:
        self._fit.check(batch)
        for group in self._differentiate.groups(batch):
            self._step(group.rows, self._differentiate(self._request(group)).gradients, self._term(group))

    def take_all(self, batches: Iterable[Batch]) -> None:
        """Steps of different clients commute, so a short batch can wait until one of its clients has another."""
        full, rows, waiting = 0, set[int](), list[Batch]()
        for batch in batches:
            own = range(batch.rows.start, batch.rows.stop)
            if not rows.isdisjoint(own):
                self._take_together(waiting)
                rows, waiting = set(), []
            if batch.size < (full := max(full, batch.size)) and self._can_wait(batch):
                waiting.append(batch)
                rows.update(own)
            else:
                self.take(batch)
        self._take_together(waiting)

    def _step(self, rows: slice, gradients: Mapping[str, Gradient], correction: Tensor | None) -> None:
        self._stepper.step(rows, gradients, correction, self._schedule and self._schedule.at(rows, self._taken))
        self._taken[rows] += 1

    def _term(self, batch: Batch) -> Tensor | None:
        """The correction for the clients of ``batch``, at their present weights."""
        if self._fit.correction is None:
            return None
        return self._fit.correction(self._request(batch).weights.select(self._fit.part), batch).expand(len(batch), -1)

    def _request(self, batch: Batch) -> Request:
        if (span := (batch.rows.start, batch.rows.stop)) not in self._requests:
            self._requests[span] = Request(self._fit.weights[batch.rows], batch, self._fit.part, self._fit.loss)
        self._requests[span].batch = batch
        return self._requests[span]

    def _can_wait(self, batch: Batch) -> bool:
        selector = self._runtime.selector
        if not selector.merges or batch.data is None or self._runtime.model.precision.scales_loss:
            return False
        executor = selector.executor_of_many(batch.holds_features)
        is_large = isinstance(executor, DenseExecutor) and self._fit.weights.part.size > LARGEST_DENSE
        return executor is not selector.loop and not is_large

    def _take_together(self, waiting: list[Batch]) -> None:
        """Differentiate short batches in one pass for each size, and step neighbouring clients at once."""
        params, part = self._fit.weights.params, self._fit.part
        gradients, done = dict[str, Tensor](), list[tuple[Batch, tuple[str, ...]]]()
        for size in dict.fromkeys(batch.size for batch in waiting):
            if len(batches := [batch for batch in waiting if batch.size == size]) == 1:
                self.take(batches[0])
                continue
            index = torch.tensor([row for batch in batches for row in range(batch.rows.start, batch.rows.stop)])
            result = self._differentiate_merged(batches, index := self._runtime.loader.upload(index))
            gradients = gradients or part.split(params.new_empty(len(params), part.size))
            for name, gradient in result.gradients.items():
                gradients[name][index] = as_tensor(gradient)
            done += [(batch, tuple(result.gradients)) for batch in batches]
        for batches, names in _neighbours(done):
            rows = slice(batches[0].rows.start, batches[-1].rows.stop)
            terms = [term for batch in batches if (term := self._term(batch)) is not None]
            self._step(rows, {name: gradients[name][rows] for name in names}, torch.cat(terms) if terms else None)

    def _differentiate_merged(self, batches: list[Batch], index: Tensor) -> Result:
        model, fit, first = self._runtime.model, self._fit, batches[0]
        fit.check(first)
        weights = fit.weights.map(lambda tensor: tensor.index_select(0, index))
        merged = _Merged(slice(0, len(index)), first.size, first.epoch, _UnknownIndex(model.context), ())  # type: ignore[arg-type]
        merged.owners = [(batch, position) for batch in batches for position in range(len(batch))]
        merged.holds_features = first.holds_features
        try:
            merged.data = tree_map(lambda *leaves: torch.cat(leaves), *(batch.data for batch in batches))
            executor = self._runtime.selector.executor_of_many(first.holds_features)
            result = executor.differentiate(Request(weights, merged, fit.part, fit.loss))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise Fallback(str(error), "merging") from error
        for name, buffer in weights.buffers.items():
            fit.weights.buffers[name][index] = buffer
        if model.has_own_code:  # Its step may have changed a weight in place.
            fit.weights.params[index] = weights.params
        self._differentiate.conclude(result, batches)
        return result


@dataclass(eq=False, repr=False)
class _UnknownIndex:
    """The ``batch_idx`` of merged batches, which falls back at any use."""

    context: StepContext

    def _refuse(self, *_: Any) -> NoReturn:
        self.context.fall_back("it reads `batch_idx`", "merging")

    __bool__ = __eq__ = __ne__ = __hash__ = __index__ = __str__ = __repr__ = __format__ = _refuse  # type: ignore[assignment]


@dataclass
class _Merged(Batch):
    owners: list[tuple[Batch, int]] = field(default_factory=list)

    def seed(self, position: int, purpose: str) -> int:
        batch, own = self.owners[position]
        return batch.seed(own, purpose)


def _neighbours(done: list[tuple[Batch, tuple[str, ...]]]) -> list[tuple[list[Batch], tuple[str, ...]]]:
    """The batches in runs of consecutive clients that have gradients of the same names."""
    runs: list[tuple[list[Batch], tuple[str, ...]]] = []
    for batch, names in sorted(done, key=lambda pair: pair[0].rows.start):
        if runs and runs[-1][1] == names and runs[-1][0][-1].rows.stop == batch.rows.start:
            runs[-1][0].append(batch)
        else:
            runs.append(([batch], names))
    return runs
