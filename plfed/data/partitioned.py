"""The base of data that is read as a whole and then dealt to clients."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from plfed.data.clients import Clients
from plfed.data.datamodule import FederatedDataModule
from plfed.data.io.files import natural_key
from plfed.data.partitions import Natural, Partition, Samples, write_partition
from plfed.data.splits import HoldOut, Rows
from plfed.utils.checks import check_count, check_range
from plfed.utils.seeding import numpy_generator

MAX_CLASSES = 100_000


class PartitionedDataModule(FederatedDataModule):
    """Samples that a :class:`Partition` deals to clients. A subclass implements :meth:`load_samples`.

    Args:
        partition: Who holds which samples: IID, Shards, Dirichlet, Natural or Saved.
        test_fraction: The share of each client's samples to test on, where the source has no test set of its own.
        merge_splits: Pool the source's training and test sets before dealing, and then hold out ``test_fraction``.
        label_groups: Concept shift: the clients fall into this many groups, and all but one permute the labels.

    Attributes:
        samples: The source's training and test samples, after :meth:`setup`.
        rows: Each client's training rows and test rows in them, before validation data and newcomers are set aside.
        clusters: The label group of each client, if there are several.
    """

    samples: tuple[Samples, Samples | None]
    rows: tuple[Rows, Rows]
    _val: Samples | None = None  # The source's own validation samples, which `load_samples` may set.

    def __init__(
        self,
        partition: Partition = Natural(),
        test_fraction: float = 0.2,
        merge_splits: bool = False,
        label_groups: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(partition, Partition):
            raise TypeError(f"`partition` is {partition!r}. Give a partition, such as `Dirichlet(alpha=0.3)`.")
        self.partition = partition
        self.test_fraction = check_range("test_fraction", test_fraction, 0, 1)
        self.merge_splits = merge_splits
        self.label_groups = check_count("label_groups", label_groups)
        self.clusters: dict[str, int] = {}

    def load_samples(self) -> tuple[Samples, Samples | None]:
        """Read the training samples and, if the source has its own, the test samples."""
        raise NotImplementedError(f"{type(self).__name__} has no data. Implement `load_samples` in a subclass.")

    def load_clients(self) -> Clients:
        train, test = self.load_samples()
        if test is not None and self.merge_splits:
            train, test = train + test, None
        if not len(train):
            raise ValueError(f"{type(self).__name__} found no training samples. Check its files and options.")
        if (classes := len(self.class_names or ())) > MAX_CLASSES:
            raise ValueError(f"The labels are {classes:,} classes, and the limit is {MAX_CLASSES:,}. Check the labels.")
        if train.labels is not None and self.class_names is None:
            largest = max(part.labels.max(initial=1) for part in (train, test) if part and part.labels is not None)
            if largest >= MAX_CLASSES:
                raise ValueError(f"A label is {largest:,}. Number the classes from 0; the limit is {MAX_CLASSES:,}.")
            self.num_classes = max(int(largest) + 1, self.num_classes or 0)
        hold_out = HoldOut(self.test_fraction, self.seed, "test", self.window_gap, self.stratify)
        self.samples, self.rows = (train, test), self._split(train, test, hold_out)
        relabel = self._draw_labellings(train)
        clients = Clients(_subsets(train, self.rows[0], relabel))
        clients.test = _subsets(train if test is None else test, self.rows[1], relabel)
        if (val := self._val) is not None:
            rows = self.partition.assign_test(train, self.rows[0], val, numpy_generator(self.seed, "val"))
            clients.val = _subsets(val, rows, relabel)
        return clients

    def save_partition(self, path: str | Path) -> None:
        """Write who holds which training and test samples to a file that the partition :class:`Saved` reads."""
        self._ensure_setup()
        write_partition(Path(path), self.samples, self.rows)

    def _split(self, train: Samples, test: Samples | None, hold_out: HoldOut) -> tuple[Rows, Rows]:
        return self.partition.split(train, test, hold_out, self.seed)

    def _draw_labellings(self, train: Samples) -> dict[str, np.ndarray]:
        """For each client, what it calls each class. Empty without concept shift."""
        if self.label_groups == 1:
            return {}
        ids = sorted(self.rows[0], key=natural_key)
        classes = len(self.class_names) if self.class_names else self.num_classes
        if train.labels is None or classes is None:
            raise ValueError("`label_groups` permutes classes, and this data has none. Leave it at 1.")
        if self.label_groups > len(ids):
            raise ValueError(f"`label_groups` is {self.label_groups}. Give at most {len(ids)}, the number of clients.")
        rng = numpy_generator(self.seed, "labels")
        orders = [np.arange(classes)]
        while len(orders) < self.label_groups:
            order = rng.permutation(classes)
            # The first group's labelling is not drawn again, or two groups of a binary task might well agree.
            if classes < 2 or len(orders) > 1 or (order != orders[0]).any():
                orders.append(order)
        self.clusters = dict(zip(ids, (rng.permutation(len(ids)) % self.label_groups).tolist(), strict=True))
        return {client: orders[group] for client, group in self.clusters.items()}


class _Relabelled(Dataset):
    def __init__(self, dataset: Any, targets: np.ndarray) -> None:
        self.dataset, self.targets = dataset, targets
        self.fingerprint = f"{getattr(dataset, 'fingerprint', '')}{zlib.crc32(targets.tobytes())}"

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return *self.dataset[index][:-1], int(self.targets[index])


def _subsets(samples: Samples, held: Rows, relabel: Mapping[str, np.ndarray]) -> dict[str, Subset]:
    dataset = samples.dataset
    if relabel and samples.labels is not None:
        labels = samples.labels.astype(np.int64)
        for client, rows in held.items():
            labels[rows] = relabel[client][labels[rows]]
        if type(dataset) is TensorDataset:
            dataset = TensorDataset(*dataset.tensors[:-1], torch.from_numpy(labels))
        else:
            dataset = _Relabelled(dataset, labels)
    return {client: Subset(dataset, rows.tolist()) for client, rows in held.items() if len(rows)}
