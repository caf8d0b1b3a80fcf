"""The batched learner, an optimisation: one step for all the clients of a batch, with stacked optimizers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from plfed.client import Fallback, LocalProgress, StepContext
from plfed.core.batches import Batch
from plfed.core.weights import Part, Weights
from plfed.training.dense import DenseExecutor
from plfed.training.executors import Loss, Request, Result, as_fallback
from plfed.training.log import TrainingLog
from plfed.training.optimization.loss_scale import LossScale
from plfed.training.optimization.steppers import AdaptiveStepper, Gradient, SgdStepper, TorchStepper, as_tensor
from plfed.training.runtime import Runtime
from plfed.utils.internals import tree_map


class Differentiator:
    """Computes gradients for the clients of one cohort, and keeps what their steps logged."""

    def __init__(self, runtime: Runtime, ids: Sequence[str]) -> None:
        self._model, self._selector = runtime.model, runtime.selector
        self.ids, self._clip_norm = ids, runtime.clip_norm
        zeros = runtime.layout.initial.params.new_zeros(len(ids))
        self._scale = LossScale(runtime.model, zeros)
        self._scales = self._scale.values
        self.log = TrainingLog(zeros)

    def groups(self, batch: Batch) -> Iterator[Batch]:
        """``batch`` in the pieces that its executor can take."""
        if len(batch) == 1 or self._selector.executor(batch) is not self._selector.loop:
            yield batch
            return
        singles = list(batch.singles())
        yield from singles
        batch.outputs = {name: torch.cat([single.outputs[name] for single in singles]) for name in singles[0].outputs}

    def __call__(self, request: Request, clip: bool = True) -> Result:
        batch = request.batch
        result = self._run(request) if self._scales is None else self._run_scaled(request, self._scales[batch.rows])
        if clip:
            self.clip(result)
        for name, values in result.logged.items():
            self.record(name, values, batch)
        if self._model.deferred:
            owners = [(row, batch.epoch) for row in range(batch.rows.start, batch.rows.stop)]
            self._model.deferred.add(result.outputs, owners, batch.size)
        batch.outputs = result.outputs
        return result

    def clip(self, result: Result) -> None:
        """Limit the norm of each client's gradient to the trainer's ``gradient_clip_val``."""
        if self._clip_norm and result.gradients:
            gradients = {name: as_tensor(gradient) for name, gradient in result.gradients.items()}
            norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients.values()]).norm(dim=0)
            factors = (self._clip_norm / (norms + 1e-6)).clamp(max=1)
            result.gradients = {name: g * _by_row(factors, g) for name, g in gradients.items()}

    def record(self, name: str, values: Tensor, batch: Batch) -> None:
        self.log.record(name, values, batch.rows, batch.size)

    def totals(self, kept: Sequence[bool]) -> dict[str, tuple[float, int]]:
        return self.log.totals(kept)

    def _run(self, request: Request) -> Result:
        selector, batch, model = self._selector, request.batch, self._model
        if (executor := selector.executor(batch)) is not selector.loop:
            try:
                return executor.differentiate(request)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise as_fallback(error) from error
        if len(batch) == 1:
            model.turn_to(self.ids[batch.rows.start])
            if selector.one_at_a_time:  # Without an optimizer, steps are counted as if every round had one epoch.
                steps = model.trainer.steps_an_epoch
                done = model.trainer.steps_in(model.trainer.current_epoch, steps)
                model.context.progress = LocalProgress(steps, steps, step=done + batch.index)
            self.log.begin(batch.rows, batch.epoch)
            result = executor.differentiate(request)
            self.log.hold(model.context, batch.size)
            return result
        results = []
        for row, single in enumerate(batch.singles()):
            scale = None if request.scale is None else request.scale[row : row + 1]
            results.append(
                self._run(replace(request, weights=request.weights[row : row + 1], batch=single, scale=scale))
            )
        fields = zip(*((result.gradients, result.logged, result.outputs) for result in results), strict=True)
        gradients, logged, outputs = map(_join_rows, fields)
        return Result(gradients, logged, outputs, [set(result.gradients) for result in results])

    def _run_scaled(self, request: Request, scales: Tensor) -> Result:
        """Where a client's float16 gradients overflow, lower its scale and repeat the step, so that none is skipped."""
        buffers = {name: buffer.clone() for name, buffer in request.weights.buffers.items()}
        while True:
            result = self._run(replace(request, scale=scales))
            gradients = {name: as_tensor(gradient) for name, gradient in result.gradients.items()}
            if not self._scale.lower(request.batch.rows, gradients.values()):
                result.gradients = {name: g / _by_row(scales, g) for name, g in gradients.items()}
                return result
            for name, buffer in buffers.items():
                request.weights.buffers[name].copy_(buffer)


def _join_rows(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Clients' tensors as one, with zeros for a client that lacks one, as when its step left a parameter unused."""
    like = {name: tensor for row in rows for name, tensor in row.items()}
    return {name: torch.cat([row.get(name, torch.zeros_like(t)) for row in rows]) for name, t in like.items()}


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))


Correction = Callable[[Weights, Batch], Tensor]


@dataclass
class Fit:
    """What a learner is asked to train, in place. See ``Cohort.fit``."""

    weights: Weights
    part: Part
    correction: Correction | None
    loss: Loss | None
    name: str

    @property
    def slot(self) -> str:
        """The key of the optimizer's state in a client's record."""
        return f"{self.name}:{self.part.params[:1]}:{self.part.size}"


class BatchedLearner:
    """Trains all rows of ``fit``.

    Attributes:
        taken: The steps that each has taken.
        schedule: The ``StepSchedule``, if the clients have settings of their own at each step.
    """

    def __init__(
        self, fit: Fit, differentiate: Differentiator, stepper: SgdStepper | AdaptiveStepper | TorchStepper
    ) -> None:
        self.differentiate, self.stepper, self.weights, self.part = differentiate, stepper, fit.weights, fit.part
        self.correction, self.loss, self.taken = fit.correction, fit.loss, np.zeros(len(fit.weights.params), np.int64)
        self.schedule: Any = None
        self._requests: dict[tuple[int, int], Request] = {}

    def take(self, batch: Batch) -> None:
        check_part(batch, self.part)
        for group in self.differentiate.groups(batch):
            result, term = self.differentiate(self._request(group)), self.term(group)
            if result.used is None:
                self.step(group.rows, result.gradients, term)
            for position, names in enumerate(result.used or ()):
                own, row = slice(position, position + 1), group.rows.start + position
                gradients = {name: as_tensor(result.gradients[name])[own] for name in names}
                self.step(slice(row, row + 1), gradients, None if term is None else term[own])

    def step(self, rows: slice, gradients: Mapping[str, Gradient], correction: Tensor | None) -> None:
        self.stepper.step(rows, gradients, correction, self.schedule and self.schedule.at(rows, self.taken))
        self.taken[rows] += 1

    def term(self, batch: Batch) -> Tensor | None:
        """The correction for the clients of ``batch``, at their present weights."""
        if self.correction is None:
            return None
        return self.correction(self._request(batch).weights.select(self.part), batch).expand(len(batch), -1)

    def _request(self, batch: Batch) -> Request:
        if (span := (batch.rows.start, batch.rows.stop)) not in self._requests:
            self._requests[span] = Request(self.weights[batch.rows], batch, self.part, self.loss)
        self._requests[span].batch = batch
        return self._requests[span]


def check_part(batch: Batch, part: Part) -> None:
    if batch.holds_features and part.params != part.resolve("head").params:
        raise ValueError('Feature batches can train the head alone. Pass `part="head"`, or use `cohort.batches`.')


LARGEST_DENSE = 20_000  # Trainable values. A larger stack of linear layers takes longer to copy than to call again.


class _UnknownIndex:
    """The ``batch_idx`` of merged batches, which falls back at any use."""

    def __init__(self, context: StepContext) -> None:
        self._context = context

    def _refuse(self, *_: Any) -> NoReturn:
        self._context.fall_back("it reads `batch_idx`", "merging")

    __bool__ = __eq__ = __ne__ = __hash__ = __index__ = __str__ = __repr__ = __format__ = _refuse  # type: ignore[assignment]


@dataclass
class _Merged(Batch):
    owners: list[tuple[Batch, int]] = field(default_factory=list)

    def seed(self, position: int, purpose: str) -> int:
        batch, own = self.owners[position]
        return batch.seed(own, purpose)


class ShortBatches:
    """Steps of different clients commute, so a short batch can wait until one of its clients has another.

    Those that wait are then differentiated in one pass for each size, and stepped together.
    """

    def __init__(self, runtime: Runtime, steps: BatchedLearner) -> None:
        self._runtime, self._steps = runtime, steps
        self._waiting: list[Batch] = []

    def run(self, batches: Iterable[Batch]) -> None:
        full, rows = 0, set[int]()
        for batch in batches:
            own = range(batch.rows.start, batch.rows.stop)
            if not rows.isdisjoint(own):
                self._flush()
                rows.clear()
            if batch.size < (full := max(full, batch.size)) and self._can_wait(batch):
                self._waiting.append(batch)
                rows.update(own)
            else:
                self._steps.take(batch)
        self._flush()

    def _can_wait(self, batch: Batch) -> bool:
        selector = self._runtime.selector
        if not selector.merges or batch.data is None or self._runtime.model.precision.scales_loss:
            return False
        executor = selector.executor_of_many(batch.holds_features)
        is_large = isinstance(executor, DenseExecutor) and self._steps.weights.part.size > LARGEST_DENSE
        return executor is not selector.loop and not is_large

    def _flush(self) -> None:
        by_size: dict[int, list[Batch]] = defaultdict(list)
        for batch in self._waiting:
            by_size[batch.size].append(batch)
        self._waiting, steps = [], self._steps
        gradients: dict[str, Tensor] = {}
        done: list[tuple[Batch, tuple[str, ...]]] = []
        for batches in by_size.values():
            index = torch.tensor([row for batch in batches for row in range(batch.rows.start, batch.rows.stop)])
            index = self._runtime.loader.upload(index)
            if len(batches) == 1:
                for batch in batches:
                    steps.take(batch)
                continue
            result = self._differentiate(batches, index)
            gradients = gradients or steps.part.split(
                steps.weights.params.new_empty(len(steps.weights.params), steps.part.size)
            )
            for name, gradient in result.gradients.items():
                gradients[name][index] = as_tensor(gradient)
            done += [(batch, tuple(result.gradients)) for batch in batches]
        for batches, names in _neighbours(done):
            rows = slice(batches[0].rows.start, batches[-1].rows.stop)
            terms = [term for batch in batches if (term := steps.term(batch)) is not None]
            steps.step(rows, {name: gradients[name][rows] for name in names}, torch.cat(terms) if terms else None)

    def _differentiate(self, batches: list[Batch], index: Tensor) -> Result:
        selector, steps, first = self._runtime.selector, self._steps, batches[0]
        check_part(first, steps.part)
        weights = steps.weights.map(lambda tensor: tensor.index_select(0, index))
        unknown = _UnknownIndex(self._runtime.model.context)
        merged = _Merged(slice(0, len(index)), first.size, first.epoch, unknown, ())  # type: ignore[arg-type]
        merged.owners = [(batch, position) for batch in batches for position in range(len(batch))]
        merged.holds_features = first.holds_features
        try:
            merged.data = tree_map(lambda *leaves: torch.cat(leaves), *(batch.data for batch in batches))
            executor = selector.executor_of_many(first.holds_features)
            result = executor.differentiate(Request(weights, merged, steps.part, steps.loss))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise Fallback(str(error), "merging") from error
        for name, buffer in weights.buffers.items():
            steps.weights.buffers[name][index] = buffer
        if self._runtime.model.has_own_code:  # Its step may have changed a weight in place.
            steps.weights.params[index] = weights.params
        if deferred := self._runtime.model.deferred:
            deferred.add(result.outputs, [(own.rows.start + row, own.epoch) for own, row in merged.owners], first.size)
        steps.differentiate.clip(result)
        for name, values in result.logged.items():
            steps.differentiate.log.record_scattered(name, values, [b.rows for b in batches], index, first.size)
        return result


def _neighbours(done: list[tuple[Batch, tuple[str, ...]]]) -> list[tuple[list[Batch], tuple[str, ...]]]:
    """The batches in runs of consecutive clients that have gradients of the same names."""
    runs: list[tuple[list[Batch], tuple[str, ...]]] = []
    for batch, names in sorted(done, key=lambda pair: pair[0].rows.start):
        if runs and runs[-1][1] == names and runs[-1][0][-1].rows.stop == batch.rows.start:
            runs[-1][0].append(batch)
        else:
            runs.append(([batch], names))
    return runs
