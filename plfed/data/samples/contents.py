"""Looks inside users' datasets, samplers and transforms: for their fingerprint, random generators and any change."""

import gc
import hashlib
import logging
import random
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Sampler, Subset

from plfed.data.clients import tensor_rows
from plfed.utils.internals import version_of
from plfed.utils.seeding import derive_seed

_CHUNK_ROWS = 4096
DEPTH, WIDTH = 10, 64  # A longer list holds samples, not settings.
COMPARED_BYTES = 16 * 2**20

_PLAIN = (int, float, str, bytes, type(None))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_CLOSED = (*_GENERATORS, torch.Tensor, type, ModuleType, logging.Logger, LightningModule, LightningDataModule)
_WITHOUT_GENERATORS = {*sys.stdlib_module_names, "plfed", "torch", "torchvision", "numpy", "PIL", "lightning"}


def fingerprint(*splits: Mapping[str, Any]) -> str:
    """A digest of each split's client ids and datasets, the same on every machine.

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
    return np.ascontiguousarray((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True))


def contents(*owners: Any) -> Iterator[Any]:
    """The ``owners``, what they hold and what their code refers to, in an order that is the same in every process."""
    level, seen = list(owners), set[int]()
    for depth in range(DEPTH):
        deeper: list[Any] = []
        for value in level:
            if isinstance(value, _PLAIN):
                yield value
            elif id(value) not in seen:
                seen.add(id(value))
                yield value
                deeper += () if depth and isinstance(value, _CLOSED) else _inside(value, depth == 0)
        level = deeper


def _inside(value: Any, is_owner: bool) -> Iterable[Any]:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return items if len(items) <= WIDTH or isinstance(next(iter(items)), Dataset) else ()
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, FunctionType):
        names = value.__code__.co_names if _is_users(value) else ()
        return [*(value.__closure__ or ()), *(value.__globals__.get(name) for name in names)]
    if isinstance(value, CellType):
        return gc.get_referents(value)
    runs = is_owner or callable(value) or isinstance(value, Dataset | Sampler)
    tables = [getattr(value, "__dict__", {}), *(vars(kind) for kind in type(value).__mro__ if runs and _is_users(kind))]
    return [item for table in tables for name, item in table.items() if name != "trainer"]


def _is_users(code: Any) -> bool:
    module = str(code.__module__).partition(".")[0]
    return module == "__main__" or module not in _WITHOUT_GENERATORS


def generators_of(*owners: Any) -> list[Any]:
    return [value for value in contents(*owners) if isinstance(value, _GENERATORS)]


def reseed(generators: Iterable[Any], seed: int) -> None:
    """Make what they draw next depend on ``seed`` alone, and not on the process or on what they drew before."""
    for position, generator in enumerate(generators):
        own = derive_seed(seed, position)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own % 2**32)


def state_of(*owners: Any) -> list[Any]:
    """Something that differs once a setting or a list of the ``owners`` has been changed."""
    return [_summary(value) for value in contents(*owners)]


def _summary(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return len(items) > WIDTH and hash(tuple(item if isinstance(item, _PLAIN) else id(item) for item in items))
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes()) if value.nbytes <= COMPARED_BYTES else id(value)
    if isinstance(value, torch.Tensor):
        return id(value), version_of(value)
    return value if isinstance(value, _PLAIN) else type(value)
