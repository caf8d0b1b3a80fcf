"""Runs the default scoring step for many clients at once, under ``vmap``. Each keeps its own batches."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from plfed.core.weights import Weights, rows_equal
from plfed.scoring.epoch_log import reduction_of, score_name
from plfed.training.executors import stacked
from plfed.training.loader import TensorSamples
from plfed.training.runtime import Runtime
from plfed.utils.devices import is_host, total_memory, upload
from plfed.utils.internals import tree_map

CACHE_BYTES = 16 * 2**20  # Of activations, for one call on a CPU.
FEWEST_WORTH_STACKING = 4


class StackedBatch(NamedTuple):
    """One batch of ``size`` for each of ``rows``, and what its step gave.

    Attributes:
        output: The clients' outputs, with a row a client. ``target`` is the same.
        logged: For each value its name, its reduction, its weight and a number for each client.
    """

    rows: list[int]
    size: int
    output: Any
    target: Any
    logged: Sequence[tuple[str, str, float, Tensor]]


def clients_at_once(runtime: Runtime, size: int, sample_bytes: int) -> int:
    """How many clients' batches of ``size`` one call takes."""
    device = runtime.model.device
    return (CACHE_BYTES if is_host(device) else total_memory(device) // 16) // max(size * sample_bytes, 1)


def stacked_steps(
    runtime: Runtime, weights: Weights, samples: TensorSamples, step: Callable[[Any, int], Any], sample_bytes: int
) -> list[StackedBatch]:
    """Every batch of every client. It raises if the step cannot be stacked, as when it draws random numbers.

    ``weights`` is a row for each client, or one model for all. A body that they all share is never repeated.
    """
    model, logged = runtime.model, []
    own, one = _own_tensors(weights)

    def note(name: str, value: Any, reduce_fx: Any = "mean", batch_size: int | None = None) -> None:
        if isinstance(value, Metric):
            raise RuntimeError("it logs a metric object")
        number = value if isinstance(value, Tensor) else torch.tensor(float(value), dtype=torch.float64)
        logged.append((score_name(name), reduction_of(reduce_fx), batch_size, number.reshape(())))

    def run_client(tensors: dict[str, Tensor], data: Any, index: int) -> Any:
        logged.clear()
        model.bind(tensors)
        returned = run(step, data, index)
        if returned["loss"].numel() == 1 and not any(name == "loss" for name, *_ in logged):
            note("loss", returned["loss"])
        return returned["output"], returned["target"], [number for *_, number in logged]

    results = []
    model.context.on_log = note
    with model.evaluating(one) as run:
        for index, start, size, rows in _groups(runtime, samples.sizes, sample_bytes):
            together = rows[-1] - rows[0] == len(rows) - 1
            chosen = slice(rows[0], rows[-1] + 1) if together else upload(torch.tensor(rows), model.device)
            tensors = {name: tensor[chosen] for name, tensor in own.items()}
            data = samples.stacked(rows, start, size)
            with stacked(model):
                output, target, numbers = torch.vmap(run_client)(tensors, data, index=index)
            values = [
                (name, how, size if n is None else n, v) for (name, how, n, _), v in zip(logged, numbers, strict=True)
            ]
            results.append(StackedBatch(rows, size, output, target, values))
    return results


def joined(tree: Any) -> Any:
    """Tensors with a row a client as one batch of all their samples."""
    return tree_map(lambda leaf: leaf.flatten(0, 1) if leaf.ndim > 1 else leaf, tree)


def _own_tensors(weights: Weights) -> tuple[dict[str, Tensor], Weights]:
    """The tensors that have a row a client, and a model to take the others from."""
    if weights.params.dim() == 1:
        return {}, weights
    body = weights.select("body")
    shared = body.part.names if rows_equal(body[-1:], body[0]) and rows_equal(body, body[0]) else ()
    return {name: tensor for name, tensor in weights.named().items() if name not in shared}, weights[0]


def _groups(runtime: Runtime, sizes: Sequence[int], sample_bytes: int) -> Iterator[tuple[int, int, int, list[int]]]:
    """Each batch's index, first position and size, with clients that have such a batch."""
    most, remaining = runtime.loader.data.eval_batch_size, list(range(len(sizes)))
    for index, start in enumerate(range(0, max(sizes), most)):
        by_size = defaultdict(list)
        for row in (remaining := [row for row in remaining if sizes[row] > start]):
            by_size[min(sizes[row] - start, most)].append(row)
        for size, rows in by_size.items():
            count = max(clients_at_once(runtime, size, sample_bytes), 1)
            yield from ((index, start, size, rows[first : first + count]) for first in range(0, len(rows), count))
