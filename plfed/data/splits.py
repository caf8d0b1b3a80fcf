"""The arithmetic of dividing rows: among clients, and each client's into splits and folds."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from plfed.data.clients import TensorRows, tensor_rows
from plfed.data.samples.labels import TargetReader
from plfed.utils.checks import check_count
from plfed.utils.seeding import derive_seed, numpy_generator

log = logging.getLogger(__name__)

Rows = dict[str, np.ndarray]
GroupsOf = Callable[[Any], np.ndarray] | None  # Gives the group of each sample of a dataset.
Halves = tuple[dict[str, Subset], dict[str, Subset]]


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


def deal_in_proportion(labels: np.ndarray, held: Rows, test_labels: np.ndarray, rng: RandomState) -> Rows:
    """Give each client the share of every class of ``test_labels`` that it holds of that class in ``labels``."""
    ids = list(held)
    holders, owners = np.full(len(labels), -1), np.full(len(test_labels), -1)
    for position, rows in enumerate(held.values()):
        holders[rows] = position
    classes, owed = group_rows(labels), np.zeros(len(ids))
    for label, rows in group_rows(test_labels).items():
        among = holders[classes.get(label, np.arange(0))]
        if (weights := np.bincount(among[among >= 0], minlength=len(ids))).any():
            owners[rng.permutation(rows)] = np.repeat(np.arange(len(ids)), apportion(len(rows), weights, owed))
    dealt = group_rows(owners)
    if (unwanted := dealt.pop("-1", None)) is not None:
        log.warning("Left out %d test samples of classes that no client trains on.", len(unwanted))
    return {ids[int(position)]: rows for position, rows in dealt.items()}


class HoldOut:
    """Splits clients' rows in two. A client's split depends on the seed, its id and the purpose, and on nothing else.

    With a ``gap`` the rows are overlapping windows: the last ones are set aside, and ``gap`` before them are dropped.
    With ``stratify``, each class gives its share of the rows that are set aside.
    """

    def __init__(
        self, fraction: float, seed: int, purpose: str, gap: int | None = None, stratify: bool = False
    ) -> None:
        if stratify and gap is not None:
            raise ValueError("`stratify` cannot be combined with splits in order of time or text. Leave it out.")
        self.stratify = stratify
        self._fraction, self._seed, self._purpose, self._gap = fraction, seed, purpose, gap
        self._rng = numpy_generator(seed)  # Seeding a generator again is far cheaper than making one.

    def __call__(self, client: str, size: int, labels: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The positions that are kept, at least one, and those that are set aside, each in rising order."""
        usable = size - (self._gap or 0)
        if not self._fraction or usable < 2:
            return np.arange(size), np.arange(0)
        held = min(max(round(self._fraction * usable), 1), usable - 1)
        if self._gap is not None:
            return np.arange(usable - held), np.arange(size - held, size)
        self._rng.seed(derive_seed(self._seed, client, self._purpose) % 2**32)
        order = self._rng.permutation(size)
        if self.stratify:
            if labels is None or labels.dtype.kind not in "iub" or labels.size != size:
                raise ValueError("`stratify` needs one class for each sample, and this data has none. Leave it out.")
            order = order[_by_turns(labels.ravel()[order])]
        return np.sort(order[held:]), np.sort(order[:held])


def divide(
    sizes: Mapping[str, int], split: Callable[[str, np.ndarray], tuple[np.ndarray, np.ndarray]], groups: Rows | None
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The positions that each client keeps and sets aside, as ``split(client, positions)`` divides some of them.

    With each position's group, ``split`` is given a group's first position, and the others follow it. A group that
    several clients share is decided by the smallest of them. Each client keeps a group.
    """
    if not groups:
        return {client: split(client, np.arange(size)) for client, size in sizes.items()}
    decided, aside = np.zeros((2, 1 + max(own.max(initial=0) for own in groups.values())), bool)
    for client, own in sorted(groups.items(), key=lambda item: (len(item[1]), item[0])):
        first = np.sort(np.unique(own, return_index=True)[1])
        first = first[~decided[own[first]]]
        aside[own[first[split(client, first)[1]]]], decided[own] = True, True
        aside[own[:1]] &= not aside[own].all()
    return {client: (np.flatnonzero(~aside[own]), np.flatnonzero(aside[own])) for client, own in groups.items()}


def _by_turns(labels: np.ndarray) -> np.ndarray:
    """An order of which every beginning holds the classes in proportion. Each class's last sample comes at the end."""
    turns = np.empty(len(labels))
    for rows in group_rows(labels.astype(np.int64)).values():
        turns[rows] = (np.arange(len(rows)) + 0.5) / len(rows)
        turns[rows[-1]] += 1
    return np.argsort(turns, kind="stable")


def check_fold(folds: int | None, fold: int) -> tuple[int | None, int]:
    """Return the two if ``fold`` is one of ``folds``, counted from 1."""
    if check_count("fold", fold) > (1 if folds is None else check_count("folds", folds, 2)):
        raise ValueError(f"`fold` is {fold} and `folds` is {folds}. Set `folds`, and a `fold` from 1 to that number.")
    return folds, fold


def split_validation(train: Mapping[str, Any], hold_out: HoldOut, read: TargetReader, groups_of: GroupsOf) -> Halves:
    """Divide each client's training samples into those that remain so and those for validation."""

    def split(client: str, some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return hold_out(client, len(some), read(train[client]).numpy()[some] if hold_out.stratify else None)

    return _halves(train, split, groups_of)


def split_fold(
    train: Mapping[str, Any],
    test: Mapping[str, Any],
    folds: int,
    fold: int,
    seed: int,
    read: TargetReader,
    groups_of: GroupsOf = None,
) -> Halves:
    """Divide each client's training and test samples anew, so that ``fold`` is its test data.

    Over the folds, each sample is tested on once. A client with a single sample or group always trains on it.
    """
    joined = {client: join([own, test[client]]) if len(test.get(client, ())) else own for client, own in train.items()}

    def split(client: str, some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        targets, rng = read(joined[client]), numpy_generator(seed, client, "folds")
        order = _stratified_order(targets[some] if len(targets) == len(joined[client]) else targets[:0], len(some), rng)
        first = (fold + numpy_generator(seed, client, "first fold").randint(folds)) % folds
        tested = np.sort(order[first::folds] if len(joined[client]) > 1 else order[:0])
        return np.setdiff1d(order, tested), tested

    return _halves(joined, split, groups_of)


def _halves(datasets: Mapping[str, Any], split: Callable[..., Any], groups_of: GroupsOf) -> Halves:
    groups = None if groups_of is None else {client: groups_of(own) for client, own in datasets.items()}
    parts = divide({client: len(own) for client, own in datasets.items()}, split, groups)
    kept, held = (
        {client: Subset(datasets[client], own[side].tolist()) for client, own in parts.items() if len(own[side])}
        for side in (0, 1)
    )
    return kept, held


def _stratified_order(targets: Tensor, size: int, rng: np.random.RandomState) -> np.ndarray:
    """The samples by class or amount, with ties shuffled. Every k-th of them is a stratified fold."""
    order = rng.permutation(size)
    return order[np.argsort(targets.double().numpy()[order], kind="stable")] if len(targets) == size else order


def join(datasets: Sequence[Any]) -> Any:
    """The datasets in a row. Rows of tensors stay so, as those are served by slicing."""
    first = datasets[0]
    if all(type(own) is Subset and own.dataset is first.dataset for own in datasets):
        return Subset(first.dataset, [int(row) for own in datasets for row in own.indices])
    tensors = [rows for rows in map(tensor_rows, datasets) if rows is not None]
    forms = {(rows.keys, *((column.shape[1:], column.dtype) for column in rows.columns)) for rows in tensors}
    if len(tensors) < len(datasets) or len(forms) > 1:
        return ConcatDataset(datasets)
    columns = tensors[0].sample([torch.cat(pieces) for pieces in zip(*map(_columns, tensors), strict=True)])
    return StackDataset(**columns) if tensors[0].keys else TensorDataset(*columns)


def _columns(rows: TensorRows) -> list[Tensor]:
    return [column if rows.index is None else column[rows.index] for column in rows.columns]
