"""Looks into datasets and batches of any arrangement."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from plfed.data.tensors import tensor_rows

TARGET_KEYS = ("target", "targets", "label", "labels", "y")
INPUT_KEYS = ("x", "input", "inputs", "image", "features")

Collate = Callable[[list[Any]], Any]


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Take a batch apart into ``(inputs, target)``, as :meth:`plfed.ClientModule.split_batch` describes."""
    if isinstance(batch, tuple | list) and len(batch) >= 2:
        return (batch[0] if len(batch) == 2 else tuple(batch[:-1])), batch[-1]
    if isinstance(batch, Mapping) and (key := next((key for key in TARGET_KEYS if key in batch), None)):
        rest = {name: value for name, value in batch.items() if name != key}
        names = [name for name in INPUT_KEYS if name in rest] or list(rest)
        return (rest[names[0]] if len(names) == 1 else rest), batch[key]
    raise TypeError(
        f"Cannot tell the inputs from the target in a batch of type {type(batch).__name__}. Return "
        f"`(inputs, target)` from the dataset, or a dict with one of the keys {', '.join(TARGET_KEYS)}, or "
        "override `split_batch`."
    )


def take(dataset: Any, rows: Sequence[int], collate_fn: Collate | None = None) -> Any:
    """The samples ``rows`` of ``dataset`` as one batch, before any transform."""
    if collate_fn is None and (tensors := tensor_rows(dataset)) is not None:
        index = torch.as_tensor(rows, dtype=torch.long)
        index = index if tensors.index is None else tensors.index[index]
        return tensors.sample([column[index] for column in tensors.columns])
    return (collate_fn or default_collate)([dataset[row] for row in rows])


def first_tensor(inputs: Any) -> Tensor | None:
    """``inputs`` if it is a tensor, or else the first tensor inside it."""
    if isinstance(inputs, Mapping):
        inputs = list(inputs.values())
    if isinstance(inputs, tuple | list):
        return next((found for item in inputs if (found := first_tensor(item)) is not None), None)
    return inputs if isinstance(inputs, Tensor) else None
