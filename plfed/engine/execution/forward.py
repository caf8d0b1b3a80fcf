"""The pass without gradients, in eval mode, which scoring, prediction and cached features all use."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from plfed.engine.execution.loader import Samples, TensorSamples
from plfed.engine.execution.runtime import Runtime
from plfed.engine.model.weights import Weights, rows_equal
from plfed.internals import tree_flatten


def forward_pass(
    runtime: Runtime,
    weights: Weights,
    samples: Samples,
    rows: slice,
    step: Callable[[Any, int], Any],
    batch_size: int | None = None,
) -> Iterator[tuple[int, Any]]:
    """Run ``step(batch, index)`` with one model on the samples of ``rows``. Yields each batch's size and result."""
    with runtime.model.evaluating(weights) as run:
        for index, (size, data) in enumerate(samples.in_order(rows, batch_size or runtime.loader.data.eval_batch_size)):
            yield size, run(step, data if samples.holds_features else runtime.selector.loop.arrange(data), index)


def extract_features(runtime: Runtime, weights: Weights, samples: Samples) -> TensorSamples | None:
    """Each of ``samples`` as ``(features, target)``, or ``None`` if their shapes differ.

    Clients that have the same body are run together, in batches that span them.
    """
    module, count, body = runtime.model.module, len(samples.sizes), weights.select("body")

    def step(data: Any, index: int) -> Any:
        inputs, target = module.split_batch(data)
        return tree_flatten((module.body(inputs), target))

    chunks, size = [], runtime.selector.inference_batch_size
    for rows in [slice(0, count)] if rows_equal(body, body[0]) else [slice(row, row + 1) for row in range(count)]:
        chunks += [chunk for _, chunk in forward_pass(runtime, weights[rows.start], samples, rows, step, size)]
    if len({tuple(leaf.shape[1:] for leaf in leaves) for leaves, _ in chunks}) > 1:
        return None
    pieces = zip(*(map(runtime.loader.cast, leaves) for leaves, _ in chunks), strict=True)
    return TensorSamples([torch.cat(own).contiguous() for own in pieces], None, samples.sizes, chunks[0][1].unflatten)
