"""Divides each client's samples for validation and cross-validation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from plfed.data.clients import TensorRows, tensor_rows
from plfed.data.partitions.splits import HoldOut, divide
from plfed.data.samples.labels import TargetReader
from plfed.utils.checks import check_count
from plfed.utils.seeding import numpy_generator

GroupsOf = Callable[[Any], np.ndarray] | None  # Gives the group of each sample of a dataset.
Halves = tuple[dict[str, Subset], dict[str, Subset]]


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
