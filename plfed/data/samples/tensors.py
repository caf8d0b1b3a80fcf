"""Recognises datasets that are rows of tensors, which can be served by slicing."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import StackDataset, Subset, TensorDataset


class TensorRows(NamedTuple):
    """The rows ``index`` (``None``: all) of ``columns``; with ``keys``, a sample is a dict."""

    columns: tuple[Tensor, ...]
    index: Tensor | None  # type: ignore[assignment]
    keys: tuple[str, ...] | None

    def sample(self, columns: list[Tensor]) -> Any:
        """Arrange slices of the columns as the dataset's own samples are arranged."""
        return tuple(columns) if self.keys is None else dict(zip(self.keys, columns, strict=True))


def tensor_rows(dataset: Any) -> TensorRows | None:
    """Describe a ``TensorDataset``, a ``StackDataset`` of tensors or a ``Subset`` of either; otherwise ``None``."""
    getitem = type(dataset).__getitem__
    if getitem is TensorDataset.__getitem__:
        return TensorRows(tuple(dataset.tensors), None, None)
    if getitem is StackDataset.__getitem__:
        keys = tuple(dataset.datasets) if isinstance(dataset.datasets, dict) else None
        columns = tuple(dataset.datasets.values() if keys else dataset.datasets)
        return TensorRows(columns, None, keys) if all(isinstance(column, Tensor) for column in columns) else None
    if getitem is Subset.__getitem__ and (whole := tensor_rows(dataset.dataset)) is not None:
        given = dataset.indices.cpu() if isinstance(dataset.indices, Tensor) else dataset.indices
        index = torch.from_numpy(np.asarray(given, dtype=np.int64) % max(len(dataset.dataset), 1))
        return whole._replace(index=index if whole.index is None else whole.index[index])
    return None
