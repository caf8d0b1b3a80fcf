"""What algorithms learn from a model without training it: features, logits, losses and statistics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from plfed.client import ClientModule
from plfed.engine.execution.batches import Batch
from plfed.engine.execution.forward import forward_pass
from plfed.engine.execution.loader import Samples
from plfed.engine.execution.objective import Evaluation, evaluation
from plfed.engine.execution.runtime import Runtime
from plfed.engine.model.heads import HeadWatcher
from plfed.engine.model.weights import Weights
from plfed.internals import BatchNorm, tree_map

Reading = Callable[[Any, Any], Any]
"""``fn(module, data)``, for one client's batch. Returns tensors."""


def read_head(module: ClientModule, data: Any) -> Evaluation:
    """The default reading. It goes through the module's own ``training_step``, which knows how to feed the model."""
    with HeadWatcher(module) as head:
        module.training_step(data, 0)
    head.require_one_call()
    return evaluation(head, module.split_batch(data)[1])


def _read_plainly(module: ClientModule, data: Any) -> Evaluation:
    inputs, target = module.split_batch(data)
    with HeadWatcher(module) as head:
        module(inputs)
    return evaluation(head, target)


class Inference:
    """Passes in eval mode and without gradients, for the clients ``ids``. One model stands for that of every client."""

    def __init__(self, runtime: Runtime, ids: Iterable[str]) -> None:
        self._runtime, self._model, self._ids = runtime, runtime.model, list(ids)
        self._samplewise = runtime.selector.splits("training_step")
        self._read = _read_plainly if self._samplewise else read_head

    def on_batch(self, weights: Weights, batch: Batch, fn: Reading | None) -> Any:
        """``fn`` for each client of ``batch``, stacked."""
        model, shared = self._model, weights.params.dim() == 1
        if shared and fn is None and self._samplewise and batch.data is not None:
            with model.evaluating(weights) as run:
                joined = self._runtime.selector.loop.arrange(tree_map(lambda leaf: leaf.flatten(0, 1), batch.data))
                found = run(self._read, model.module, joined)
            return tree_map(lambda leaf: leaf.unflatten(0, (len(batch), -1)), found)
        if len(batch) > 1 and batch.data is not None and not self._runtime.selector.loops:
            with suppress(RuntimeError):  # What vmap cannot run, the loop does, or reports.
                return self._stacked(weights, batch, fn or self._read)
        results = []
        for position in range(len(batch)):
            self._begin(batch.rows.start + position, batch.seed(position, "evaluate"))
            with model.evaluating(weights if shared else weights[position]) as run:
                data = self._runtime.selector.loop.arrange(batch.piece(position))
                results.append(run(fn or self._read, model.module, data))
            self._discard_logged()
        return tree_map(lambda *rows: torch.stack(rows), *results)

    def on_samples(self, weights: Weights, samples: Samples, seeds: list[int]) -> list[Evaluation]:
        """Each client's evaluation on all of its samples, in their order."""
        if weights.params.dim() == 1 and self._samplewise:
            joined = _joined(chunk for _, chunk in self._pass(weights, samples, slice(0, len(seeds)), self._read))
            return [Evaluation(*own) for own in zip(*(leaf.split(samples.sizes) for leaf in joined), strict=True)]
        return [_joined(chunk for _, chunk in own) for own in self._each(weights, samples, seeds, self._read)]

    def losses(self, weights: Weights, samples: Samples, seeds: list[int]) -> Tensor:
        """Each client's mean ``training_step`` loss on all of its samples."""
        if self._samplewise and not self._runtime.loader.data.collate_fn and weights.params.dim() == 1:
            found = []
            for row, seen in enumerate(self.on_samples(weights, samples, seeds)):
                self._begin(row, seeds[row])
                found.append(self._model.module.loss(seen.logits, seen.target))
        else:
            found = [_mean(own) for own in self._each(weights, samples, seeds, _training_loss)]
        return torch.stack(found).to(weights.params.dtype)

    def refresh_statistics(self, weights: Weights, batches: Iterable[Batch]) -> None:
        """Replace each row's BatchNorm statistics by their mean over its batches, weighted by size."""
        slots, module = weights.part.slots, self._model.module
        norms = {slots[name].layer for name in weights.buffers if isinstance(slots[name].layer, BatchNorm)}
        momenta, seen = {layer: layer.momentum for layer in norms}, [0] * len(self._ids)
        for batch in batches if norms else ():
            for single in batch.singles() if batch.size > 1 else ():  # One sample has no variance.
                seen[row := single.rows.start] += batch.size
                self._begin(row, single.seed(0, "evaluate"))
                with self._model.evaluating(weights[row]) as run:
                    try:
                        for layer in norms:
                            layer.training, layer.momentum = True, batch.size / seen[row]
                        run(_training_loss, module, self._runtime.selector.loop.arrange(single.piece(0)))
                    finally:
                        for layer, momentum in momenta.items():
                            layer.training, layer.momentum = False, momentum
                self._discard_logged()

    def _stacked(self, weights: Weights, batch: Batch, fn: Reading) -> Any:
        model, shared = self._model, weights.params.dim() == 1

        def step(tensors: dict[str, Tensor], data: Any) -> Any:
            model.bind(tensors)
            return run(fn, model.module, data)

        with model.evaluating(weights if shared else weights[0]) as run, model.precision.under_vmap():
            model.context.stacked = True
            try:
                return torch.vmap(step)({} if shared else weights.named(), batch.data)
            finally:
                model.context.stacked = False

    def _each(
        self, weights: Weights, samples: Samples, seeds: list[int], fn: Reading
    ) -> Iterator[list[tuple[int, Any]]]:
        for row, seed in enumerate(seeds):
            self._begin(row, seed)
            yield self._pass(weights if weights.params.dim() == 1 else weights[row], samples, slice(row, row + 1), fn)

    def _pass(self, weights: Weights, samples: Samples, rows: slice, fn: Reading) -> list[tuple[int, Any]]:
        runtime, module = self._runtime, self._model.module
        size = runtime.selector.inference_batch_size
        found = list(forward_pass(runtime, weights, samples, rows, lambda data, _: fn(module, data), size))
        self._discard_logged()
        return found

    def _begin(self, row: int, seed: int) -> None:
        self._model.context.client = self._ids[row]
        self._model.seed(seed)

    def _discard_logged(self) -> None:
        for value in self._model.context.logged.values():
            if isinstance(value, Metric):
                value.reset()


def _training_loss(module: ClientModule, data: Any) -> Tensor | None:
    returned = module.training_step(data, 0)
    return returned.get("loss") if isinstance(returned, Mapping) else returned


def _mean(losses: list[tuple[int, Tensor | None]]) -> Tensor:
    counted = [(size, loss.reshape(())) for size, loss in losses if loss is not None]
    if not counted:
        raise ValueError("This algorithm compares models by their loss, and `training_step` returned none. Return it.")
    return sum(size * loss for size, loss in counted) / sum(size for size, _ in counted)  # type: ignore[return-value]


def _joined(chunks: Iterable[Evaluation]) -> Evaluation:
    return Evaluation(*map(torch.cat, zip(*chunks, strict=True)))
