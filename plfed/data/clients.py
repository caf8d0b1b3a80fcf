"""The clients' datasets by split, and how to get at their samples: as rows of tensors, batches, inputs and targets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import StackDataset, Subset, TensorDataset, default_collate

from plfed.data.io.files import tidy_name
from plfed.utils.internals import tree_map_only

TARGET_KEYS = ("target", "targets", "label", "labels", "y")
INPUT_KEYS = ("x", "input", "inputs", "image", "features")

Datasets = Mapping[str, Any]
Collate = Callable[[list[Any]], Any]
Split = Callable[[Any], tuple[Any, Any]]


@dataclass
class Clients:
    """Map-style datasets by client id. A client may lack validation or test data, or have test data alone."""

    train: Datasets
    val: Datasets = field(default_factory=dict)
    test: Datasets = field(default_factory=dict)


def only(clients: Clients, ids: list[str]) -> Clients:
    """The datasets of these clients, in this order."""
    return Clients(*({client: split[client] for client in ids if client in split} for split in vars(clients).values()))


def check_clients(clients: Clients) -> Clients:
    """Return ``clients`` if each has a text as its id and some training samples."""
    if not isinstance(clients.train, Mapping) or not clients.train:
        raise ValueError("There are no clients. Give `train` as a dict from client id to dataset.")
    for client, dataset in clients.train.items():
        if not isinstance(client, str):
            raise TypeError(f"The client id {client!r} is not a string. Use `str({client!r})`.")
        if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
            raise TypeError(f"Client {client!r} has a {type(dataset).__name__}. Give a map-style dataset.")
        if len(dataset) == 0:
            raise ValueError(f"Client {client!r} has no training samples. Leave it out.")
    for split, datasets in vars(clients).items():
        if not isinstance(datasets, Mapping):
            raise TypeError(f"`{split}` is a {type(datasets).__name__}. Give a dict from client id to dataset.")
    if unknown := [client for client in clients.val if client not in clients.train]:
        raise ValueError(f"`val` has clients that `train` lacks: {unknown[:5]}. Such a site can only test.")
    if outside := outside_sites(clients):
        spelt = {tidy_name(client).casefold() for client in clients.train}
        if wrong := [c for c in outside if not isinstance(c, str) or tidy_name(c).casefold() in spelt]:
            raise ValueError(f"`test` has clients that `train` spells otherwise: {wrong[:5]}. Use the same ids.")
    return clients


def outside_sites(clients: Clients) -> list[str]:
    """The clients that only test."""
    return [client for client in clients.test if client not in clients.train]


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


def take(dataset: Any, rows: Sequence[int], collate_fn: Collate | None = None) -> Any:
    """The samples ``rows`` of ``dataset`` as one batch, before any transform."""
    if collate_fn is None and (tensors := tensor_rows(dataset)) is not None:
        index = torch.as_tensor(rows, dtype=torch.long)
        index = index if tensors.index is None else tensors.index[index]
        return tensors.sample([column[index] for column in tensors.columns])
    return (collate_fn or default_collate)([dataset[row] for row in rows])


@contextmanager
def naming_shapes(data: Any) -> Iterator[None]:
    """Add to torch's error the clients whose tensors differ in shape, which some models allow and others do not."""
    try:
        yield
    except RuntimeError as error:
        holders: dict[str, str] = {}
        for split, datasets in vars(data.clients).items() if hasattr(data, "clients") else ():
            for client, dataset in datasets.items():
                if rows := tensor_rows(dataset):
                    holders.setdefault(str([tuple(own.shape[1:]) for own in rows.columns]), f"`{split}` of {client!r}")
        if type(error) is not RuntimeError or len(holders) < 2:
            raise
        found = ", ".join(f"{shapes} in {holder}" for shapes, holder in list(holders.items())[:4])
        raise ValueError(f"{error}. The clients' samples differ in shape: {found}. Give all the same shape.") from error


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


def with_blank_target(batch: Any, labelled: Any, size: int) -> Any:
    """A batch of ``size`` inputs, completed with zeros for whatever else a ``labelled`` batch of one sample holds."""

    def blank(missing: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.new_zeros(size, *tensor.shape[1:]), missing)

    if isinstance(batch, tuple | list) and isinstance(labelled, tuple | list) and 1 < len(batch) < len(labelled):
        return *batch, *blank(list(labelled[len(batch) :]))
    if isinstance(batch, Mapping) and isinstance(labelled, Mapping):
        return {**batch, **{key: blank(labelled[key]) for key in TARGET_KEYS if key in labelled and key not in batch}}
    return batch


def first_tensor(inputs: Any) -> Tensor | None:
    """``inputs`` if it is a tensor, or else the first tensor inside it."""
    if isinstance(inputs, Mapping):
        inputs = list(inputs.values())
    if isinstance(inputs, tuple | list):
        return next((found for item in inputs if (found := first_tensor(item)) is not None), None)
    return inputs if isinstance(inputs, Tensor) else None
