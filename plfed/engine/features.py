"""Runs a frozen body once over a cohort's samples."""

import torch
from torch.utils._pytree import tree_flatten

from plfed.engine.feed import Pool, TensorPool
from plfed.engine.plan import Plan
from plfed.engine.weights import Weights


def rows_equal(weights: Weights, other: Weights) -> bool:
    """Whether every row of ``weights`` equals the one model ``other``."""
    pairs = [(weights.params, other.params), *((weights.buffers[name], b) for name, b in other.buffers.items())]
    return all(torch.equal(rows, one.expand_as(rows)) for rows, one in pairs)


def extract_features(plan: Plan, weights: Weights, pool: Pool) -> TensorPool | None:
    """Each sample of ``pool`` as ``(features, target)``, or ``None`` if their shapes differ.

    Clients that have the same body are run together, in batches that span them.
    """
    model, count = plan.model, len(pool.sizes)
    body = weights.select("body")
    groups = [slice(0, count)] if rows_equal(body, body[0]) else [slice(row, row + 1) for row in range(count)]
    model.eval()
    chunks = []
    for rows in groups:
        model.bind(weights[rows.start].named())
        for _, data in pool.in_order(rows, plan.inference_batch_size):
            inputs, target = model.module.split_batch(plan.loop.arrange(data))
            with model.precision.autocast(model.device):
                leaves, structure = tree_flatten((model.module.body(inputs), target))
            chunks.append([plan.feed.cast(leaf) for leaf in leaves])
    if len({tuple(leaf.shape[1:] for leaf in chunk) for chunk in chunks}) > 1:
        return None
    columns = [torch.cat(pieces).contiguous() for pieces in zip(*chunks, strict=True)]
    return TensorPool(columns, None, pool.sizes, structure.unflatten)
