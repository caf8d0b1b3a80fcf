"""A digest of who holds which samples, the same on every machine."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from plfed.data.clients import tensor_rows

_CHUNK_ROWS = 4096


def fingerprint(*splits: Mapping[str, Any]) -> str:
    """Digest the client ids and datasets of each split.

    Tensors and lists count by content. A lazy dataset is not read: it counts by its length, by the indices of any
    ``Subset`` around it, and by its own ``fingerprint`` attribute if it has one.
    """
    digest = hashlib.sha256()
    for datasets in splits:
        for client, dataset in datasets.items():
            digest.update(f"{client!r}:{len(dataset)};".encode())
            for piece in _dataset_bytes(dataset):
                digest.update(piece)
        digest.update(b"|")
    return digest.hexdigest()[:16]


def _dataset_bytes(dataset: Any) -> Iterator[Any]:
    if (rows := tensor_rows(dataset)) is not None:
        for column in rows.columns:
            if rows.index is None:
                yield raw_bytes(column)
            elif rows.index.numel() <= _CHUNK_ROWS and column.is_cpu:  # Much quicker, for many small clients.
                yield raw_bytes(column.index_select(0, rows.index))
            else:
                yield from (raw_bytes(column[index]) for index in rows.index.split(_CHUNK_ROWS))
    elif isinstance(dataset, list | tuple):
        yield from value_bytes(dataset)
    elif isinstance(dataset, Subset) and isinstance(dataset.dataset, list | tuple):
        yield from value_bytes([dataset.dataset[row] for row in dataset.indices])
    elif isinstance(dataset, Subset):
        yield raw_bytes(torch.as_tensor(dataset.indices, dtype=torch.long))
        yield from _dataset_bytes(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _dataset_bytes(part)
    elif isinstance(own := getattr(dataset, "fingerprint", None), str):
        yield own.encode()


def value_bytes(value: Any) -> Iterator[Any]:
    """The contents of a tensor, a number or a text, or of those in a container."""
    if isinstance(value, Tensor):
        yield raw_bytes(value)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield f"{value!r},".encode()
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from value_bytes(item)


def raw_bytes(tensor: Tensor) -> Any:
    """A tensor's values as a buffer, copied only if they are not laid out in order on the CPU."""
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return np.ascontiguousarray(tensor.numpy(force=True))
