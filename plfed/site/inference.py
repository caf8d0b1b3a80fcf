"""Passes without gradients, in eval mode: predictions, features, losses, statistics and what the model's task is."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import is_not, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plfed.client import ClientModule, Fallback, overrides
from plfed.core.batches import Batch
from plfed.core.lora import lora_layers
from plfed.core.messages import Task
from plfed.core.weights import Weights, rows_equal
from plfed.data.clients import first_tensor, with_blank_target
from plfed.training.dense import DenseExecutor
from plfed.training.executors import stacked
from plfed.training.loader import Samples, TensorSamples
from plfed.training.module.binding import BoundModule
from plfed.training.module.heads import HeadWatcher, head_layers
from plfed.training.module.snapshot import has_own_code
from plfed.training.objective import Evaluation, evaluation, stacked_evaluation
from plfed.training.runtime import Runtime
from plfed.utils.internals import tree_flatten, tree_map, tree_map_only
from plfed.utils.seeding import preserved_rng

Reading = Callable[[Any, Any], Any]
"""``fn(module, data)``, for one client's batch. Returns tensors."""
Chunk = tuple[int, Any]  # A batch's size, and what came of it.


def forward_pass(
    runtime: Runtime, weights: Weights | None, samples: Samples, rows: slice, step: Callable[..., Any], most: int = 0
) -> Iterator[Chunk]:
    """Run ``step(batch, index)`` with one model on the samples of ``rows``, at ``most`` so many at a time."""
    with runtime.model.evaluating(weights) as run:
        for index, (size, data) in enumerate(samples.in_order(rows, most or runtime.loader.data.eval_batch_size)):
            yield size, run(step, data if samples.holds_features else runtime.selector.loop.arrange(data), index)


def predict(runtime: Runtime, dataset: Any) -> Any:
    """The loaded model's outputs of ``predict_step`` for all of ``dataset``, joined on the host.

    Samples with fewer items than the training data's lack their target, so all that they hold are inputs.
    """
    module, loader, labelled = runtime.model.module, runtime.loader, None
    if not overrides(module, "predict_step"):
        first = next(iter(loader.data.clients.train.values()))
        with preserved_rng(runtime.model.device):
            _, labelled = next(loader.samples([first]).in_order(slice(0, 1), 1))

    def step(batch: Any, index: int) -> Any:
        size = len(tensor) if (tensor := first_tensor(batch)) is not None and tensor.ndim else 1
        return module.predict_step(with_blank_target(batch, labelled, size), index)

    runtime.model.context.stage = "predict"
    with runtime.model.evaluating(None), runtime.model.hooks.predicting(step) as hooked:
        sizes, outputs = zip(*forward_pass(runtime, None, loader.samples([dataset]), slice(0, 1), hooked), strict=True)
    return tree_map_only(Tensor, lambda tensor: loader.cast(tensor).cpu(), _joined(outputs, sizes))


def _joined(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    """The batches' outputs as one. A list with an item for each sample, as a detector gives, stays such a list."""
    first = outputs[0]
    if isinstance(first, Tensor):
        return torch.cat([torch.atleast_1d(output) for output in outputs])
    if isinstance(first, list) and list(map(len, outputs)) == list(sizes):
        are_batches = all(isinstance(item, Tensor) and item.shape[:1] == (sizes[0],) for item in first)
        if not are_batches or len(set(sizes)) > 1:
            return [item for output in outputs for item in output]
    flat = [tree_flatten(output, partial(is_not, output)) for output in outputs]
    children, structure = flat[0]
    if len(children) == 1 and children[0] is first:
        return None if first is None else list(outputs)
    return structure.unflatten([_joined(same, sizes) for same in zip(*(own for own, _ in flat), strict=True)])


def extract_features(runtime: Runtime, weights: Weights, samples: Samples) -> TensorSamples | None:
    """Each of ``samples`` as ``(features, target)``, or ``None`` if their shapes differ.

    Clients that have the same body share batches. If it has code of the user's own, which might mix them, small clients
    run side by side instead.
    """
    if (kept := runtime.frozen_features(samples, "forward")) is not None:
        return kept
    module, count, body = runtime.model.module, len(samples.sizes), weights.select("body")

    def step(data: Any, index: int) -> Any:
        inputs, target = module.split_batch(data)
        return module.body(inputs), target

    chunks, size, is_shared = [], runtime.selector.inference_batch_size, rows_equal(body, body[0])
    together = is_shared and not has_own_code(module.body)
    are_small = count > 1 and max(samples.sizes) <= min(size, 4 * (runtime.loader.data.batch_size or size))
    if is_shared and not together and are_small and isinstance(samples, TensorSamples) and not runtime.selector.loops:
        with suppress(Fallback):  # What vmap cannot run, the loop does, or reports.
            chunks = list(_stacked_chunks(runtime.model, weights[0], samples, step))
    if not chunks:
        for rows in [slice(0, count)] if together else [slice(row, row + 1) for row in range(count)]:
            chunks += [chunk for _, chunk in forward_pass(runtime, weights[rows.start], samples, rows, step, size)]
    chunks = list(map(tree_flatten, chunks))
    if len({tuple(leaf.shape[1:] for leaf in leaves) for leaves, _ in chunks}) > 1:
        return None
    pieces = zip(*(map(runtime.loader.cast, leaves) for leaves, _ in chunks), strict=True)
    return TensorSamples([torch.cat(own).contiguous() for own in pieces], None, samples.sizes, chunks[0][1].unflatten)


def _stacked_chunks(model: BoundModule, weights: Weights, samples: TensorSamples, step: Any) -> Iterator[Any]:
    """What ``step`` gives for each run of clients of one size. Each client's samples are a batch of their own."""
    for size, rows in groupby(range(len(samples.sizes)), samples.sizes.__getitem__):
        data = samples.stacked(list(rows), 0, size)
        with model.evaluating(weights) as run, stacked(model):
            found = torch.vmap(partial(run, step), (0, None))(data, 0)
        yield tree_map(lambda leaf: leaf.flatten(0, 1), found)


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
            joined = _concatenated(chunk for _, chunk in self._pass(weights, samples, slice(0, len(seeds)), self._read))
            return [Evaluation(*own) for own in zip(*(leaf.split(samples.sizes) for leaf in joined), strict=True)]
        if self._samplewise and isinstance(samples, TensorSamples) and not self._runtime.selector.loops:
            return self._side_by_side(weights, samples, seeds)
        return [_concatenated(chunk for _, chunk in own) for own in self._each(weights, samples, seeds, self._read)]

    def losses(self, weights: Weights, samples: Samples, seeds: list[int]) -> Tensor:
        """Each client's mean ``training_step`` loss on all of its samples."""
        if self._samplewise:
            evaluations = enumerate(self.on_samples(weights, samples, seeds))
            found = [self._loss(weights, seen, row, seeds[row]) for row, seen in evaluations]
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
        if self._model.module._loss_is_cross_entropy and seen.target.shape == seen.logits.shape[:1]:
            return F.cross_entropy(seen.logits, seen.labels)
        self._begin(row, seed)
        with self._model.evaluating(weights if weights.params.dim() == 1 else weights[row]):  # The loss may read them.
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
        return [own[0] if len(own) == 1 else _concatenated(own) for own in pieces]

    def _stacked(self, weights: Weights, batch: Batch, fn: Reading) -> Any:
        model, shared = self._model, weights.params.dim() == 1

        def step(tensors: dict[str, Tensor], data: Any) -> Any:
            model.bind(tensors)
            return run(fn, model.module, data)

        with model.evaluating(weights if shared else weights[0]) as run, stacked(model, batch):
            return torch.vmap(step)({} if shared else weights.named(), batch.data)

    def _each(self, weights: Weights, samples: Samples, seeds: list[int], fn: Reading) -> Iterator[list[Chunk]]:
        for row, seed in enumerate(seeds):
            self._begin(row, seed)
            yield self._pass(weights if weights.params.dim() == 1 else weights[row], samples, slice(row, row + 1), fn)

    def _pass(self, weights: Weights, samples: Samples, rows: slice, fn: Reading) -> list[Chunk]:
        module, size = self._model.module, self._runtime.selector.inference_batch_size
        found = list(forward_pass(self._runtime, weights, samples, rows, lambda data, _: fn(module, data), size))
        self._model.reset_metrics()
        return found

    def _begin(self, row: int, seed: int) -> None:
        self._model.turn_to(self._ids[row])
        self._model.seed(seed)


def _training_loss(module: ClientModule, data: Any) -> Tensor | None:
    returned = module.training_step(data, 0)
    return returned.get("loss") if isinstance(returned, Mapping) else returned


def _mean(losses: list[Chunk]) -> Tensor:
    counted = [(size, loss.reshape(())) for size, loss in losses if loss is not None]
    if not counted:
        raise ValueError("This algorithm compares models by their loss, and `training_step` returned none. Return it.")
    return sum(size * loss for size, loss in counted) / sum(size for size, _ in counted)  # type: ignore[return-value]


def _concatenated(chunks: Iterable[Evaluation]) -> Evaluation:
    return Evaluation(*map(torch.cat, zip(*chunks, strict=True)))


def task_of(runtime: Runtime) -> Task:
    if runtime.task is not None:
        return runtime.task
    module, data = runtime.model.module, runtime.loader.data
    samples, read = runtime.loader.samples([next(iter(data.clients.train.values()))]), head_reading(module)
    passes = forward_pass(runtime, runtime.layout.initial, samples, slice(0, 1), lambda b, _: read(module, b), 2)
    with HeadWatcher(module) as head:
        features, logits, target = next(passes)[1]
    by_sample = isinstance(target, Tensor) and target.shape[:1] == logits.shape[:1] == features.shape[:1]
    classifies = by_sample and not target.is_floating_point() and target[0].numel() == 1 and logits.dim() == 2
    layers = [layer for head in head_layers(module) for layer in head.modules() if type(layer) is not nn.Sequential]
    classifies = classifies and logits.shape[1] > 1 and not isinstance(layers[-1], nn.Softmax | nn.LogSoftmax)
    linear = len(layers) == 1 and type(layers[0]) is nn.Linear
    shape = tuple(head.features.shape[1:]) if by_sample and features.numel() else (0,)
    in_head = runtime.layout.whole.resolve("head").names
    if (module.reads_text and len(shape) > 1) or any(lora.b in in_head for lora in lora_layers(runtime.layout.whole)):
        shape = (0,)  # What enters is a sequence of any length, or an adapter's own activations.
    runtime.task = Task(logits.shape[1] if classifies else 0, math.prod(shape), shape, linear)
    return runtime.task


def count_classes(runtime: Runtime, dataset: Any, client: str | None) -> Tensor:
    """A dataset's samples of each class. They are counted once for a ``client``'s whole training data."""
    if client in (known := runtime.class_counts):
        return known[client]
    batches = runtime.loader.samples([dataset]).in_order(slice(0, 1), runtime.loader.data.eval_batch_size)
    labels = torch.cat([runtime.model.module.split_batch(data)[1].flatten() for _, data in batches]).cpu().long()
    classes = task_of(runtime).classes
    if not 0 <= labels.min() <= labels.max() < classes:
        raise ValueError(
            f"The labels run from {int(labels.min())} to {int(labels.max())}, and the head has {classes} classes. This "
            "algorithm needs every sample to have one of them."
        )
    counts = F.one_hot(labels, classes).sum(0)
    if client is not None:
        known[client] = counts
    return counts
