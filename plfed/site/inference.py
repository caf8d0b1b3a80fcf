"""What algorithms learn from a model without training it: features, logits, losses and statistics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.client import ClientModule, Fallback, loss_is_cross_entropy, overrides
from plfed.core.batches import Batch
from plfed.core.weights import Weights
from plfed.site.forward import forward_pass
from plfed.training.dense import DenseExecutor
from plfed.training.executors import stacked
from plfed.training.loader import Samples, TensorSamples
from plfed.training.module.heads import HeadWatcher
from plfed.training.objective import Evaluation, evaluation, stacked_evaluation
from plfed.training.runtime import Runtime
from plfed.utils.internals import tree_map

Reading = Callable[[Any, Any], Any]
"""``fn(module, data)``, for one client's batch. Returns tensors."""


def head_reading(module: ClientModule) -> Reading:
    """Gives a batch's :class:`Evaluation` through ``forward``, or through ``training_step`` if scoring avoids that."""
    by_step = bool(overrides(module, "validation_step", "test_step")) and bool(overrides(module, "training_step"))

    def read(module: ClientModule, data: Any) -> Evaluation:
        inputs, target = module.split_batch(data)
        with HeadWatcher(module) as head:
            module.training_step(data, 0) if by_step else module(inputs)
        head.require_one_call()
        return evaluation(head, target)

    return read


class Inference:
    """Passes in eval mode and without gradients, for the clients ``ids``. One model stands for that of every client."""

    def __init__(self, runtime: Runtime, ids: Iterable[str]) -> None:
        self._runtime, self._model, self._ids = runtime, runtime.model, list(ids)
        self._samplewise = runtime.selector.shares_batches("training_step")
        self._read = head_reading(runtime.model.module)

    def on_batch(self, weights: Weights, batch: Batch, fn: Reading | None) -> Any:
        """``fn`` for each client of ``batch``, stacked."""
        model, shared = self._model, weights.params.dim() == 1
        if shared and fn is None and self._samplewise and batch.data is not None:
            with model.evaluating(weights) as run:
                joined = self._runtime.selector.loop.arrange(tree_map(lambda leaf: leaf.flatten(0, 1), batch.data))
                found = run(self._read, model.module, joined)
            return tree_map(lambda leaf: leaf.unflatten(0, (len(batch), -1)), found)
        executor = self._runtime.selector.executor(batch)
        if fn is None and not shared and isinstance(executor, DenseExecutor):
            inputs, target = model.module.split_batch(batch.data)
            activations = executor.activations(weights.part.split(weights.params), inputs)
            return stacked_evaluation(activations[executor.head_start], activations[-1], target, len(batch))
        if len(batch) > 1 and executor is not self._runtime.selector.loop:
            with suppress(Fallback):  # What vmap cannot run, the loop does, or reports.
                return self._stacked(weights, batch, fn or self._read)
        results = []
        for position in range(len(batch)):
            self._begin(batch.rows.start + position, batch.seed(position, "evaluate"))
            with model.evaluating(weights if shared else weights[position]) as run:
                data = self._runtime.selector.loop.arrange(batch.piece(position))
                results.append(run(fn or self._read, model.module, data))
            self._model.reset_metrics()
        return tree_map(lambda *rows: torch.stack(rows), *results)

    def on_samples(self, weights: Weights, samples: Samples, seeds: list[int]) -> list[Evaluation]:
        """Each client's evaluation on all of its samples, in their order."""
        if weights.params.dim() == 1 and self._samplewise:
            joined = _joined(chunk for _, chunk in self._pass(weights, samples, slice(0, len(seeds)), self._read))
            return [Evaluation(*own) for own in zip(*(leaf.split(samples.sizes) for leaf in joined), strict=True)]
        if self._samplewise and isinstance(samples, TensorSamples) and not self._runtime.selector.loops:
            return self._side_by_side(weights, samples, seeds)
        return [_joined(chunk for _, chunk in own) for own in self._each(weights, samples, seeds, self._read)]

    def losses(self, weights: Weights, samples: Samples, seeds: list[int]) -> Tensor:
        """Each client's mean ``training_step`` loss on all of its samples."""
        if self._samplewise:
            found = []
            for row, seen in enumerate(self.on_samples(weights, samples, seeds)):
                found.append(self._loss(weights if weights.params.dim() == 1 else weights[row], seen, row, seeds[row]))
        else:
            found = [_mean(own) for own in self._each(weights, samples, seeds, _training_loss)]
        return torch.stack(found).to(weights.params.dtype)

    def refresh_statistics(self, weights: Weights, batches: Iterable[Batch]) -> None:
        """Replace each row's running statistics by their mean over its batches, weighted by size."""
        slots, module = self._model.layout.slots, self._model.module
        layers: set[Any] = {slots[name].layer for name in weights.buffers}
        norms = {layer for layer in layers if getattr(layer, "track_running_stats", False)}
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
                self._model.reset_metrics()

    def _loss(self, weights: Weights, seen: Evaluation, row: int, seed: int) -> Tensor:
        if loss_is_cross_entropy(self._model.module) and seen.target.shape == seen.logits.shape[:1]:
            return F.cross_entropy(seen.logits, seen.labels)
        self._begin(row, seed)
        with self._model.evaluating(weights):  # The loss may read the weights.
            return self._model.module.loss(seen.logits, seen.target)

    def _side_by_side(self, weights: Weights, samples: TensorSamples, seeds: list[int]) -> list[Evaluation]:
        """All clients at once. One that runs out within a batch repeats its last sample, which changes no other."""
        sizes, step = torch.tensor(samples.sizes).unsqueeze(1), self._runtime.selector.inference_batch_size
        starts, pieces = sizes.cumsum(0) - sizes, [[] for _ in seeds]  # type: ignore[var-annotated]
        ((_, everything),) = samples.in_order(slice(0, len(seeds)), sum(samples.sizes))
        for start in range(0, samples.sizes[0], step):
            rows = slice(0, sum(size > start for size in samples.sizes))
            index = starts[rows] + torch.arange(start, min(start + step, samples.sizes[0])).minimum(sizes[rows] - 1)
            data = tree_map(itemgetter(self._runtime.loader.upload(index)), everything)
            seen = self.on_batch(weights[rows], Batch(rows, index.shape[1], 0, start, seeds, data), None)
            for own, size, *leaves in zip(pieces, samples.sizes, *seen, strict=False):
                own.append(Evaluation(*(leaf[: size - start] for leaf in leaves)))
        return [own[0] if len(own) == 1 else _joined(own) for own in pieces]

    def _stacked(self, weights: Weights, batch: Batch, fn: Reading) -> Any:
        model, shared = self._model, weights.params.dim() == 1

        def step(tensors: dict[str, Tensor], data: Any) -> Any:
            model.bind(tensors)
            return run(fn, model.module, data)

        with model.evaluating(weights if shared else weights[0]) as run, stacked(model, batch):
            return torch.vmap(step)({} if shared else weights.named(), batch.data)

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
        self._model.reset_metrics()
        return found

    def _begin(self, row: int, seed: int) -> None:
        self._model.turn_to(self._ids[row])
        self._model.seed(seed)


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
