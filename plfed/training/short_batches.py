"""Takes the short batches that end unequal clients' epochs together, wherever in the epoch each one falls."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from plfed.client import Fallback, StepContext
from plfed.core.batches import Batch
from plfed.training.batched import BatchedLearner, check_part
from plfed.training.batching.gradients import as_tensor
from plfed.training.dense import DenseExecutor
from plfed.training.executors import Request, Result
from plfed.training.runtime import Runtime
from plfed.utils.internals import tree_map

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
