"""Cross-validation within a client, and the joining of datasets that it needs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from plfed.data.samples.labels import TargetReader
from plfed.data.samples.tensors import TensorRows, tensor_rows
from plfed.utils.checks import check_count
from plfed.utils.seeding import numpy_generator


def check_fold(folds: int | None, fold: int) -> tuple[int | None, int]:
    """Return the two if ``fold`` is one of ``folds``, counted from 1."""
    if check_count("fold", fold) > (1 if folds is None else check_count("folds", folds, 2)):
        raise ValueError(f"`fold` is {fold} and `folds` is {folds}. Set `folds`, and a `fold` from 1 to that number.")
    return folds, fold


def split_fold(
    train: Mapping[str, Any], test: Mapping[str, Any], folds: int, fold: int, seed: int, read: TargetReader
) -> tuple[dict[str, Subset], dict[str, Subset]]:
    """Divide each client's training and test samples anew, so that ``fold`` is its test data.

    Over the folds, each sample is tested on once. A client with a single sample always trains on it.
    """
    kept, held = {}, {}
    for client, own in train.items():
        dataset = join([own, test[client]]) if len(test.get(client, ())) else own
        order = _stratified_order(read(dataset), len(dataset), numpy_generator(seed, client, "folds"))
        first = (fold + numpy_generator(seed, client, "first fold").randint(folds)) % folds
        tested = np.sort(order[first::folds] if len(order) > 1 else order[:0])
        kept[client] = Subset(dataset, np.setdiff1d(order, tested).tolist())
        if len(tested):
            held[client] = Subset(dataset, tested.tolist())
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
