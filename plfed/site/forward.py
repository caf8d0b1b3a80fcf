"""The pass without gradients, in eval mode, which scoring, prediction and cached features all use."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plfed.client import overrides
from plfed.core.weights import Weights, rows_equal
from plfed.data.clients import first_tensor, with_blank_target
from plfed.training.loader import Samples, TensorSamples
from plfed.training.module.snapshot import has_own_code
from plfed.training.runtime import Runtime
from plfed.utils.internals import tree_flatten, tree_map_only
from plfed.utils.seeding import preserved_rng


def forward_pass(
    runtime: Runtime,
    weights: Weights | None,
    samples: Samples,
    rows: slice,
    step: Callable[[Any, int], Any],
    batch_size: int | None = None,
) -> Iterator[tuple[int, Any]]:
    """Run ``step(batch, index)`` with one model on the samples of ``rows``. Yields each batch's size and result."""
    with runtime.model.evaluating(weights) as run:
        for index, (size, data) in enumerate(samples.in_order(rows, batch_size or runtime.loader.data.eval_batch_size)):
            yield size, run(step, data if samples.holds_features else runtime.selector.loop.arrange(data), index)


def predict(runtime: Runtime, dataset: Any) -> Any:
    """The loaded model's outputs of ``predict_step`` for all of ``dataset``, joined on the host.

    Samples with fewer items than the training data's lack their target, so all that they hold are inputs.
    """
    module, loader, labelled = runtime.model.module, runtime.loader, None
    if not overrides(module, "predict_step"):
        with preserved_rng(runtime.model.device):
            _, labelled = next(
                loader.samples([next(iter(loader.data.clients.train.values()))]).in_order(slice(0, 1), 1)
            )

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
    flat = [tree_flatten(output, partial(operator.is_not, output)) for output in outputs]
    children, structure = flat[0]
    if len(children) == 1 and children[0] is first:
        return None if first is None else list(outputs)
    return structure.unflatten([_joined(same, sizes) for same in zip(*(own for own, _ in flat), strict=True)])


def extract_features(runtime: Runtime, weights: Weights, samples: Samples) -> TensorSamples | None:
    """Each of ``samples`` as ``(features, target)``, or ``None`` if their shapes differ.

    Clients that have the same body are run together, unless it has code of the user's own, which might mix them.
    """
    if (kept := runtime.frozen_features(samples, "forward")) is not None:
        return kept
    module, count, body = runtime.model.module, len(samples.sizes), weights.select("body")

    def step(data: Any, index: int) -> Any:
        inputs, target = module.split_batch(data)
        return tree_flatten((module.body(inputs), target))

    chunks, size = [], runtime.selector.inference_batch_size
    together = not has_own_code(module.body) and rows_equal(body, body[0])
    for rows in [slice(0, count)] if together else [slice(row, row + 1) for row in range(count)]:
        chunks += [chunk for _, chunk in forward_pass(runtime, weights[rows.start], samples, rows, step, size)]
    if len({tuple(leaf.shape[1:] for leaf in leaves) for leaves, _ in chunks}) > 1:
        return None
    pieces = zip(*(map(runtime.loader.cast, leaves) for leaves, _ in chunks), strict=True)
    return TensorSamples([torch.cat(own).contiguous() for own in pieces], None, samples.sizes, chunks[0][1].unflatten)
