"""Finds a dataset's targets while reading as little of it as possible."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from plfed.data.batches import Collate, split_batch, take
from plfed.data.tensors import tensor_rows

_CHUNK = 256


def class_indices(labels: Iterable[str], class_names: Sequence[str], source: object) -> np.ndarray:
    """The position of each label in ``class_names``."""
    indices = {name: index for index, name in enumerate(class_names)}
    try:
        return np.array([indices[label] for label in labels], dtype=np.int64)
    except KeyError as error:
        raise ValueError(
            f"{source} has the class {error}, which the trained model lacks. Its classes begin {class_names[:10]}."
        ) from None


class TargetReader:
    """Gives the targets of datasets, flattened. A dataset that many clients share is consulted once."""

    def __init__(self, collate_fn: Collate | None = None) -> None:
        self._collate_fn = collate_fn
        self._listings: dict[int, tuple[Any, Tensor | None]] = {}

    def __call__(self, dataset: Any) -> Tensor:
        if (listed := self._listed(dataset)) is not None:
            return listed.flatten()
        rows = range(len(dataset))
        chunks = [self._read(dataset, rows[start : start + _CHUNK]) for start in rows[::_CHUNK]]
        return torch.cat(chunks) if chunks else torch.empty(0, dtype=torch.long)

    def _read(self, dataset: Any, rows: range) -> Tensor:
        return torch.as_tensor(split_batch(take(dataset, rows, self._collate_fn))[1]).flatten()

    def _listed(self, dataset: Any) -> Tensor | None:
        """One target a sample, if they can be had without loading the inputs."""
        if self._collate_fn is None and (rows := tensor_rows(dataset)) is not None:
            targets = split_batch(rows.sample(list(rows.columns)))[1]
            return targets if rows.index is None else targets[rows.index]
        if type(dataset) is Subset:
            whole = self._listed(dataset.dataset)
            return None if whole is None else whole[torch.as_tensor(dataset.indices, dtype=torch.long)]
        if type(dataset) is ConcatDataset:
            parts = [listed for part in dataset.datasets if (listed := self._listed(part)) is not None]
            return torch.cat(parts) if len(parts) == len(dataset.datasets) else None
        if id(dataset) not in self._listings:
            self._listings[id(dataset)] = dataset, self._attribute(dataset)
        return self._listings[id(dataset)][1]

    def _attribute(self, dataset: Any) -> Tensor | None:
        """The ``targets`` or ``labels`` that torchvision's datasets and their like keep, if the samples agree."""
        try:
            values = np.asarray(getattr(dataset, "targets", getattr(dataset, "labels", ())))
        except (ValueError, TypeError):  # Ragged, or on an accelerator.
            return None
        changed = getattr(dataset, "target_transform", None) is not None
        if changed or values.shape != (len(dataset),) or values.dtype.kind not in "iu" or not values.size:
            return None
        largest = int(values.argmax())
        agrees = self._read(dataset, range(largest, largest + 1)).tolist() == [values[largest]]
        return torch.from_numpy(values.astype(np.int64)) if agrees else None
