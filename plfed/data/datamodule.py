"""The base of every data source: datasets by client and split."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import Subset

from plfed.checks import check_count, check_range
from plfed.data.info import DataInfo
from plfed.data.tensors import tensor_rows
from plfed.seeding import numpy_generator

Datasets = Mapping[str, Any]
Augment = Callable[[Tensor, torch.Generator], Tensor]


@dataclass
class Clients:
    """Map-style datasets by client id. A client may lack validation or test data."""

    train: Datasets
    val: Datasets = field(default_factory=dict)
    test: Datasets = field(default_factory=dict)


class FederatedDataModule(LightningDataModule):
    """Each client's training, validation and test data.

    Use :meth:`from_clients` for datasets that exist already, or subclass and implement :meth:`load_clients`.

    Args:
        batch_size: The samples in a training batch; ``None`` takes all of a client's.
        eval_batch_size: The samples in a batch that needs no gradient.
        val_fraction: The share of each client's training data to set aside for validation.

    Attributes:
        seed: The trainer's seed, set before :meth:`setup`. It governs the partition and the splits.
        clients: The datasets of the clients that train, after :meth:`setup`, in natural order of their ids.
        newcomers: The datasets of the clients that are held out of training, if any.
        augment: Random changes to a training batch's inputs, as ``augment(inputs, generator)``.
        transform: What is then done to the inputs of every batch, such as normalisation.
        collate_fn: Joins the samples of a dataset into a batch, as in a ``DataLoader``.
    """

    clients: Clients
    newcomers: Clients | None = None
    augment: Augment | None = None
    transform: Callable[[Tensor], Tensor] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None

    def __init__(self, batch_size: int | None = 32, eval_batch_size: int = 128, val_fraction: float = 0.0) -> None:
        super().__init__()
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.eval_batch_size = check_count("eval_batch_size", eval_batch_size)
        self.val_fraction = check_range("val_fraction", val_fraction, 0, 1)
        self.seed = 0
        self._seed_in_use: int | None = None
        self._given: Clients | None = None

    @staticmethod
    def from_clients(
        train: Datasets,
        val: Datasets | None = None,
        test: Datasets | None = None,
        batch_size: int | None = 32,
        *,
        augment: Augment | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> "FederatedDataModule":
        """Wrap map-style datasets by client id. ``options`` are the arguments of the class."""
        data = FederatedDataModule(batch_size, **options)
        data._given = _checked(Clients(train, val or {}, test or {}))
        data.augment, data.transform, data.collate_fn = augment, transform, collate_fn
        return data

    def load_clients(self) -> Clients:
        """Read or make the clients' datasets. Runs on every rank, after ``prepare_data`` has run on one."""
        if self._given is None:
            raise NotImplementedError(
                f"{type(self).__name__} has no data. Use `FederatedDataModule.from_clients`, or implement "
                "`load_clients` in a subclass."
            )
        return self._given

    def setup(self, stage: str = "fit") -> None:
        """Load the clients and carve out validation data. Does nothing if that was done for the same seed."""
        if self._seed_in_use == self.seed:
            return
        for cached in ("info", "fingerprint"):
            self.__dict__.pop(cached, None)
        loaded = _checked(self.load_clients())
        train, val = {client: loaded.train[client] for client in sorted(loaded.train, key=_natural)}, dict(loaded.val)
        if self.val_fraction and not val:
            for client, dataset in train.items():
                order = torch.from_numpy(numpy_generator(self.seed, client, "val").permutation(len(dataset)))
                held = min(max(round(self.val_fraction * len(dataset)), 1), len(dataset) - 1)
                train[client], val[client] = (
                    Subset(dataset, order[held:].tolist()),
                    Subset(dataset, order[:held].tolist()),
                )
        self.clients = Clients(train, val, loaded.test)
        self._seed_in_use = self.seed

    @cached_property
    def info(self) -> DataInfo:
        """The shape of the task, for models that build themselves."""
        raise NotImplementedError

    @cached_property
    def fingerprint(self) -> str:
        """A digest of who holds which training and validation samples. Test data is not touched."""
        digest = hashlib.sha256()
        for datasets in (self.clients.train, self.clients.val):
            for client, dataset in datasets.items():
                digest.update(f"{client}:{len(dataset)};".encode())
                if (rows := tensor_rows(dataset)) is not None and rows.index is not None:
                    digest.update(rows.index.numpy().tobytes())
        return digest.hexdigest()[:16]

    def diagnose(self, global_state: Mapping[str, Tensor]) -> dict[str, float]:
        """Figures to log each round that compare the server's tensors with a truth that the data knows."""
        return {}


def _natural(client: str) -> tuple[list[Any], str]:
    return [int(piece) if position % 2 else piece for position, piece in enumerate(re.split(r"(\d+)", client))], client


def _checked(clients: Clients) -> Clients:
    if not isinstance(clients.train, Mapping) or not clients.train:
        raise ValueError("There are no clients. Give `train` as a dict from client id to dataset.")
    for client, dataset in clients.train.items():
        if not isinstance(client, str):
            raise TypeError(f"The client id {client!r} is not a string. Use `str({client!r})`.")
        if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
            raise TypeError(f"Client {client!r} has a {type(dataset).__name__}. Give a map-style dataset.")
        if len(dataset) == 0:
            raise ValueError(f"Client {client!r} has no training samples. Leave it out.")
    for split in ("val", "test"):
        if unknown := [client for client in getattr(clients, split) if client not in clients.train]:
            raise ValueError(f"`{split}` has clients that `train` lacks: {unknown[:5]}. Use the same ids in both.")
    return clients
