"""The arithmetic of dividing rows: among clients, and each client's into splits and folds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import RandomState
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from plfed.data.clients import Clients, Datasets, tensor_rows
from plfed.data.samples.labels import TargetReader
from plfed.utils.seeding import derive_seed, numpy_generator

Rows = dict[str, np.ndarray]
Sides = tuple[np.ndarray, np.ndarray]  # The positions that are kept and those set aside, each in rising order.
GroupsOf = Callable[[Any], np.ndarray] | None  # Gives the group of each sample of a dataset.
Halves = list[dict[str, Subset]]


def group_rows(keys: Sequence[str] | np.ndarray) -> Rows:
    """The rows of each distinct key, in rising order. Whole-number keys come sorted, others as first met."""
    if isinstance(keys, np.ndarray) and keys.dtype.kind in "iu":
        distinct, codes = np.unique(keys, return_inverse=True)
        names = distinct.tolist()
    else:
        seen: dict[str, int] = {}
        codes = np.fromiter((seen.setdefault(key, len(seen)) for key in keys), np.int64, len(keys))
        names = list(seen)
    order, ends = np.argsort(codes, kind="stable"), np.bincount(codes).cumsum().tolist()
    return {str(name): order[start:end] for name, start, end in zip(names, [0, *ends], ends, strict=False)}


def positions_of(rows: np.ndarray, size: int) -> np.ndarray:
    """For each of ``size`` rows, where it stands in ``rows``, or -1."""
    positions = np.full(size, -1)
    positions[rows] = np.arange(len(rows))
    return positions


def apportion(total: int, weights: np.ndarray, owed: np.ndarray | None = None) -> np.ndarray:
    """Whole numbers that sum to ``total``, each its exact share rounded up or down.

    The largest remainders are rounded up. ``owed`` carries each party's rounding from call to call, and is updated.
    """
    shares = total * weights / weights.sum()
    counts = np.floor(shares).astype(np.int64)
    claims = np.where(shares > counts, shares - counts + (0 if owed is None else owed), -np.inf)
    counts[np.argsort(-claims, kind="stable")[: total - counts.sum()]] += 1
    if owed is not None:
        owed += shares - counts
    return counts


def deal(groups: list[np.ndarray], counts: np.ndarray, rng: RandomState) -> Rows:
    """Give client ``c`` a random ``counts[g, c]`` of the rows of each group ``g``. The groups cover all rows."""
    owners = np.empty(sum(map(len, groups)), dtype=np.int64)
    for rows, shares in zip(groups, counts, strict=True):
        owners[rng.permutation(rows)] = np.repeat(np.arange(len(shares)), shares)
    return group_rows(owners)


class HoldOut:
    """Splits clients' rows in two. A client's split depends on the seed, its id and the purpose, and on nothing else.

    With a ``gap`` the rows are overlapping windows: the last ones are set aside, and ``gap`` before them are dropped.
    With ``stratify``, each class gives its share of the rows that are set aside.
    """

    def __init__(self, fraction: float, seed: int, purpose: str, gap: int | None, stratify: bool) -> None:
        if stratify and gap is not None:
            raise ValueError("`stratify` cannot be combined with splits in order of time or text. Leave it out.")
        self.stratify = stratify
        self._fraction, self._seed, self._purpose, self._gap = fraction, seed, purpose, gap
        self._rng = numpy_generator(seed)  # Seeding a generator again is far cheaper than making one.

    def __call__(self, client: str, size: int, labels: np.ndarray | None) -> Sides:
        """Divide ``size`` positions. At least one is kept."""
        usable = size - (self._gap or 0)
        if not self._fraction or usable < 2:
            return np.arange(size), np.arange(0)
        held = min(max(round(self._fraction * usable), 1), usable - 1)
        if self._gap is not None:
            return np.arange(usable - held), np.arange(size - held, size)
        self._rng.seed(derive_seed(self._seed, client, self._purpose) % 2**32)
        order = self._rng.permutation(size)
        if self.stratify:
            if labels is None or labels.dtype.kind not in "iub":
                raise ValueError("`stratify` needs one class for each sample, and this data has none. Leave it out.")
            turns = np.empty(size)  # Sorted by these, every beginning holds the classes in proportion.
            for rows in group_rows(labels[order].astype(np.int64)).values():
                turns[rows] = (np.arange(len(rows)) + 0.5) / len(rows)
                turns[rows[-1]] += 1  # Each class's last sample comes at the end.
            order = order[np.argsort(turns, kind="stable")]
        return np.sort(order[held:]), np.sort(order[:held])


def divide(held: Rows, split: Callable[[str, np.ndarray], Sides], groups: Rows | None) -> list[Rows]:
    """The rows that each client keeps and those that it sets aside, as ``split(client, rows)`` divides some of them.

    With each row's group, ``split`` is given a group's first row, and the others follow it. A group that several
    clients share is decided by the smallest of them. Each client keeps a group.
    """
    if groups:
        decided, aside = np.zeros((2, 1 + max(own.max(initial=0) for own in groups.values())), bool)
        for client, own in sorted(groups.items(), key=lambda item: (len(item[1]), item[0])):
            first = np.sort(np.unique(own, return_index=True)[1])
            first = first[~decided[own[first]]]
            aside[own[first[split(client, held[client][first])[1]]]], decided[own] = True, True
            aside[own[:1]] &= not aside[own].all()
        sides = {client: (~aside[own], aside[own]) for client, own in groups.items()}
    else:
        sides = {client: split(client, rows) for client, rows in held.items()}
    return [{client: rows[sides[client][side]] for client, rows in held.items()} for side in (0, 1)]


def split_validation(train: Datasets, hold_out: HoldOut, read: TargetReader, groups_of: GroupsOf) -> Halves:
    """Divide each client's training samples into those that remain so and those for validation."""

    def split(client: str, rows: np.ndarray) -> Sides:
        labels = read(train[client]).numpy() if hold_out.stratify else np.arange(0)
        return hold_out(client, len(rows), labels[rows] if len(labels) == len(train[client]) else None)

    return _halves(train, split, groups_of)


def split_fold(own: Clients, folds: int, fold: int, seed: int, read: TargetReader, groups_of: GroupsOf) -> Halves:
    """Divide each client's training and test samples anew, so that ``fold`` is its test data.

    Over the folds, each sample is tested on once. A client with a single sample or group always trains on it.
    """
    joined = {c: join([train, own.test[c]]) if len(own.test.get(c, ())) else train for c, train in own.train.items()}

    def split(client: str, rows: np.ndarray) -> Sides:
        order, targets = numpy_generator(seed, client, "folds").permutation(len(rows)), read(joined[client])
        if len(targets) == len(joined[client]):  # Sorted by class or amount, every k-th sample is a stratified fold.
            order = order[np.argsort(targets.double().numpy()[rows[order]], kind="stable")]
        first = (fold + numpy_generator(seed, client, "first fold").randint(folds)) % folds
        tested = np.sort(order[first::folds] if len(joined[client]) > 1 else order[:0])
        return np.setdiff1d(order, tested), tested

    return _halves(joined, split, groups_of)


def _halves(datasets: Datasets, split: Callable[[str, np.ndarray], Sides], groups_of: GroupsOf) -> Halves:
    groups = None if groups_of is None else {client: groups_of(own) for client, own in datasets.items()}
    halves = divide({client: np.arange(len(own)) for client, own in datasets.items()}, split, groups)
    return [{c: Subset(datasets[c], rows.tolist()) for c, rows in half.items() if len(rows)} for half in halves]


def join(datasets: Sequence[Any]) -> Any:
    """The datasets in a row. Rows of tensors stay so, as those are served by slicing."""
    first = datasets[0]
    if all(type(own) is Subset and own.dataset is first.dataset for own in datasets):
        return Subset(first.dataset, [int(row) for own in datasets for row in own.indices])
    tensors = [rows for rows in map(tensor_rows, datasets) if rows is not None]
    forms = {(rows.keys, *((column.shape[1:], column.dtype) for column in rows.columns)) for rows in tensors}
    if len(tensors) < len(datasets) or len(forms) > 1:
        return ConcatDataset(datasets)
    parts = [[column if rows.index is None else column[rows.index] for column in rows.columns] for rows in tensors]
    columns = tensors[0].sample([torch.cat(pieces) for pieces in zip(*parts, strict=True)])
    return StackDataset(**columns) if tensors[0].keys else TensorDataset(*columns)
