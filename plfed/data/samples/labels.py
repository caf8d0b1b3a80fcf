"""Finds a dataset's targets while reading as little of it as possible, and gives each class one number."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from plfed.data.clients import Clients, Collate, Split, split_batch, take, tensor_rows
from plfed.data.samples.contents import fingerprint
from plfed.data.samples.loaders import OwnSample, OwnSamples
from plfed.utils.seeding import preserved_rng

log = logging.getLogger("plfed")

_CHUNK = 256


def check_class_names(names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names is not None and (isinstance(names, str) or not 2 <= len(set(map(str, names))) == len(names)):
        raise ValueError(f"`class_names` is {names!r}. Give a list of two or more different names.")
    return None if names is None else tuple(map(str, names))


def class_indices(labels: Iterable[str], class_names: Sequence[str], source: object) -> np.ndarray:
    """The position of each label in ``class_names``."""
    indices = {name: index for index, name in enumerate(class_names)}
    try:
        return np.array([indices[label] for label in labels], dtype=np.int64)
    except KeyError as error:
        known = f"Its classes begin {class_names[:10]}."
        raise ValueError(f"{source} has the class {error}, which the trained model lacks. {known}") from None


class TargetReader:
    """Gives the targets of datasets, flattened. A dataset that many clients share is consulted once."""

    def __init__(self, collate_fn: Collate | None = None, split: Split = split_batch) -> None:
        self._collate_fn, self._split = collate_fn, split
        self._listings: dict[int, tuple[Any, Tensor | None]] = {}

    def __call__(self, dataset: Any) -> Tensor:
        if (targets := self._listed(dataset)) is None:
            rows = range(len(dataset))
            chunks = [self._read(dataset, rows[start : start + _CHUNK]) for start in rows[::_CHUNK]]
            targets = torch.cat(chunks) if chunks else torch.empty(0, dtype=torch.long)
        return targets.flatten() if targets.is_floating_point() else targets.flatten().long()

    def _read(self, dataset: Any, rows: range) -> Tensor:
        return torch.as_tensor(self._split(take(dataset, rows, self._collate_fn))[1]).flatten()

    def _listed(self, dataset: Any) -> Tensor | None:
        """One target a sample, if they can be had without loading the inputs."""
        if self._split is not split_batch:  # A model's own rule may compute its targets, so it is given real batches.
            return None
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


class TrainingTargets:
    """What the training targets of all clients show. They are read only if a model asks.

    Attributes:
        shape: The shape of one target.
        counted: Whether a model has asked for counts, which privacy forbids.
    """

    counted = False

    def __init__(self, datasets: Collection[Any], read: TargetReader, shape: Sequence[int]) -> None:
        self._datasets, self._read, self.shape = datasets, read, tuple(shape)
        self.width = int(np.prod(self.shape))

    @cached_property
    def indicators(self) -> Literal["binary", "one_hot", "multilabel"] | None:
        """What the targets are if they hold nothing but 0 and 1: a single label, one-hot rows or several labels."""
        one_hot = True
        for rows in self._rows():
            if not ((rows == 0) | (rows == 1)).all():
                return None
            if not (one_hot := one_hot and bool((rows.sum(1) == 1).all())) and self.width > 1:
                return "multilabel"
        return "binary" if self.width == 1 else "one_hot"

    def class_counts(self, classes: int) -> Tensor:
        """The samples of each class, or its pixels or tokens."""
        self.counted = True
        counts = torch.zeros(classes, dtype=torch.long)
        one_hot = classes > 1 and self.shape == (classes,) and self.indicators
        for rows in self._rows():
            labels = rows.argmax(1) if one_hot else rows.flatten().long()
            counts += labels[(labels >= 0) & (labels < classes)].bincount(minlength=classes)
        return counts

    def label_counts(self) -> Tensor:
        """``[2, labels]``: the samples in which each label of a multi-label target is 0, and in which it is 1."""
        self.counted = True
        return torch.stack([torch.stack([(rows == 0).sum(0), (rows == 1).sum(0)]) for rows in self._rows()]).sum(0)

    def holders(self, label: int) -> list[int]:
        """For each client, the number of its samples that have ``label``."""
        return [int((rows == label).any(1).sum()) for rows in self._rows()]

    def _rows(self) -> Iterator[Tensor]:
        with preserved_rng():  # A lazy dataset may augment from the global generators.
            for dataset in self._datasets:
                yield self._read(dataset).view(-1, self.width)

    def __deepcopy__(self, memo: Any) -> Self:
        """A model that keeps its ``DataInfo`` is copied, and saved, without the data."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ((), TargetReader(), self.shape)


def match_classes(clients: Clients) -> tuple[Clients, tuple[str, ...]] | None:
    """``clients`` with labels by the sorted names of all classes, and those names, if their ``class_to_idx`` clash."""
    splits = vars(clients).values()
    found = {id(own): tables for split in splits for own in split.values() if (tables := list(_numberings(own)))}
    pairs = {pair for tables in found.values() for table in tables for pair in table.items()}
    names = sorted({name for name, _ in pairs}, key=str)
    distinct = {frozenset(table.items()) for tables in found.values() for table in tables}
    if len(distinct) < 2 or len(pairs) == len(names) == len({number for _, number in pairs}):
        return None

    def renumbered(client: str, dataset: Any) -> Any:
        tables = found.get(id(dataset))
        if not tables or any(table != tables[0] for table in tables) or len(set(tables[0].values())) < len(tables[0]):
            cause = f"those of client {client!r} cannot be matched by name. Give all the same `class_to_idx`"
            raise ValueError(f"The datasets number their classes differently, and {cause}.")
        return _Renumbered(dataset, {number: names.index(name) for name, number in tables[0].items()})

    log.info("The datasets number their classes differently. They are matched by name, in the order %s.", names[:10])
    matched = Clients(*({client: renumbered(client, own) for client, own in split.items()} for split in splits))
    return matched, tuple(map(str, names))


def _numberings(dataset: Any) -> Iterator[dict[str, int]]:
    """A dataset with a ``target_transform`` has labels of its own making."""
    if isinstance(dataset, Subset | OwnSamples):
        yield from _numberings(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        yield from (table for part in dataset.datasets for table in _numberings(part))
    elif hasattr(dataset, "class_to_idx") and getattr(dataset, "target_transform", None) is None:
        yield dict(dataset.class_to_idx)


@dataclass(eq=False)
class _Renumbered:
    dataset: Any
    numbers: dict[int, int]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        found = self.dataset[row]
        sample = found.sample if isinstance(found, OwnSample) else found
        try:
            sample = sample[0], self.numbers[int(sample[1])], *sample[2:]
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError("The classes cannot be matched by name: a sample is not `(input, class)`.") from error
        return found._replace(sample=sample) if isinstance(found, OwnSample) else sample

    @property
    def fingerprint(self) -> str:
        return fingerprint({str(self.numbers): self.dataset})
