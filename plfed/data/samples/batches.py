"""Looks into datasets and batches of any arrangement."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from plfed.data.samples.tensors import tensor_rows
from plfed.utils.internals import tree_map_only

TARGET_KEYS = ("target", "targets", "label", "labels", "y")
INPUT_KEYS = ("x", "input", "inputs", "image", "features")

Collate = Callable[[list[Any]], Any]
Split = Callable[[Any], tuple[Any, Any]]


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


def as_class_target(target: Any, output: Any) -> Any:
    """Labels of any type, as a column or one-hot, in the form that cross-entropy takes beside ``output``."""
    if not isinstance(target, Tensor) or not isinstance(output, Tensor) or output.ndim < 2:
        return target
    if target.shape == output.shape and (output.shape[1] > 1 or target.is_floating_point()):
        return target if target.is_floating_point() else target.to(torch.promote_types(output.dtype, torch.float32))
    if target.ndim == output.ndim and target.shape[1] == 1:
        target = target.squeeze(1)
    if target.is_floating_point():  # A number that is no class becomes -1, which cross-entropy refuses.
        target = target.where(target == target.round(), -1)
    return target.long()


def as_class_indices(target: Tensor) -> Tensor:
    """One batch's labels as ``[N]`` in int64, from labels of any type, a column of them or one-hot rows.

    >>> as_class_indices(torch.tensor([[False, True], [True, False]])), as_class_indices(torch.tensor([[2.0], [0.0]]))
    (tensor([1, 0]), tensor([2, 0]))
    """
    if target.ndim == 2 and target.shape[1] > 1:
        return (target if target.is_floating_point() else target.long()).argmax(1)
    return target.flatten().long()


def with_blank_target(batch: Any, labelled: Any, size: int) -> Any:
    """A batch of ``size`` inputs, completed with zeros for whatever else a ``labelled`` batch of one sample holds."""

    def blank(missing: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.new_zeros(size, *tensor.shape[1:]), missing)

    if isinstance(batch, tuple | list) and isinstance(labelled, tuple | list) and 1 < len(batch) < len(labelled):
        return *batch, *blank(list(labelled[len(batch) :]))
    if isinstance(batch, Mapping) and isinstance(labelled, Mapping):
        return {**batch, **{key: blank(labelled[key]) for key in TARGET_KEYS if key in labelled and key not in batch}}
    return batch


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
