"""Finds the rows of a table that belong together, as a patient's visits or a row's copies do.

If such rows fall on both sides of a split, a model scores by recognising them.
"""

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plfed.data.clients import take
from plfed.data.io.tables.sheet import Column, Sheet, matches
from plfed.data.io.tables.values import Values, category_key
from plfed.utils.seeding import numpy_generator

log = logging.getLogger("plfed")


class Groups(NamedTuple):
    """A number for each row's group, what its rows share, and the share of a given split that may part groups."""

    numbers: np.ndarray
    shared: str
    tolerated: float

    def of(self, dataset: Any) -> np.ndarray:
        """The groups of a dataset of row numbers."""
        return self.numbers[row_numbers(dataset)]

    def check(self, sheet: Sheet, splits: Sequence[Collection[Any]]) -> None:
        """Refuse ``splits``, each some datasets of row numbers, that part groups."""
        earlier = np.arange(0)
        for rows in (np.concatenate([earlier[:0], *map(row_numbers, split)]) for split in splits):
            if len(parted := rows[np.isin(self.numbers[rows], self.numbers[earlier])]) > self.tolerated * len(rows):
                other = sheet.where(earlier[np.argmax(self.numbers[earlier] == self.numbers[parted[0]])])
                raise ValueError(
                    f"{sheet.where(parted[0])} and {other} are in different splits, and have the same {self.shared}. "
                    f"Put such rows, {len(parted):,} in all, into one split, or set `merge_splits` to split anew."
                )
            earlier = np.concatenate([earlier, rows])


def row_numbers(dataset: Any) -> np.ndarray:
    return take(dataset, range(len(dataset)))[0].numpy()


def named_groups(sheet: Sheet, column: Column) -> Groups:
    """The groups of a column. Spellings that may be one id, such as ``7`` and ``7.0``, are one."""
    keys = np.array([category_key(text) for text in column.cells.to_pylist()], object)
    if (empty := (keys == "") & (column.uses() > 0)).any():
        raise ValueError(f"{sheet.quote(column, int(empty.argmax()))}, which is no group. Fill it in.")
    return Groups(np.unique(keys, return_inverse=True)[1][column.codes], repr(column.name), 0)


def refuse_ids(
    values: Values, columns: Collection[Column], labels: np.ndarray, clients: np.ndarray, groups: Groups | None
) -> None:
    """Refuse a column that marks groups which ``groups`` does not keep together."""
    for column in columns:
        numbers = values.numbers(column)
        if numbers is not None and ((numbers % 1 > 0).any() or values.holds_dates(column)):
            continue
        ids = cell_ids(column)
        rows = np.flatnonzero(~values.category_gaps(column)[column.codes])
        if groups is not None:
            pairs = ids * (groups.numbers.max() + 1) + groups.numbers
            rows = rows[np.sort(np.unique(pairs[rows], return_index=True)[1])]
        if marks_groups(ids[rows], labels[rows], clients[rows], None if numbers is None else numbers[rows]):
            raise ValueError(
                f"{values.sheet.name}: each of the {len(np.unique(ids[rows])):,} values of column {column.name!r} "
                "marks a few rows with one label, as a patient's id does. If it is such an id, give it as "
                "`group_column`, which keeps its rows in one split. If it is an input, list it in "
                f"`{'categorical' if numbers is None else 'numeric'}_columns`."
            )


def marks_groups(ids: np.ndarray, labels: np.ndarray, clients: np.ndarray, amounts: np.ndarray | None = None) -> bool:
    """Whether there are many ``ids`` with few rows each, whose labels differ a tenth as much as a client's others do.

    An amount such as an age may settle the label too. Its neighbouring values then share labels, and those of ids do
    not; or else the ids show by standing in runs.
    """
    count = len(np.unique(ids))
    if count < max(20, len(ids) ** 0.5) or count > 0.9 * len(ids):
        return False
    ranked = labels.dtype.kind == "f"
    labels = np.searchsorted(np.sort(labels.ravel()), labels.ravel()) / len(labels) if ranked else labels

    def differences(order: np.ndarray, same_id: bool) -> np.ndarray:
        """Between the labels of a client's successive rows. The factor gives unrelated ranks a mean of 1."""
        rows = np.lexsort((order, clients))
        steps = np.diff(labels[rows])[(np.diff(clients[rows]) == 0) & ((np.diff(ids[rows]) == 0) == same_id)]
        return 6 * steps**2 if ranked else steps != 0

    shuffled = numpy_generator(0, "ids").permutation(ids.max() + 1)[ids]
    within, between = differences(shuffled, True), differences(shuffled, False)
    expected = len(within) * between.mean() if len(between) else 0
    if expected < 15 or within.sum() > expected / 10:
        return False
    in_runs = np.count_nonzero(np.diff(ids) | np.diff(clients)) == len(ids) - len(within) - 1
    return amounts is None or in_runs or bool(differences(amounts, False).mean() > between.mean() / 2)


def ignored_groups(ignored: Collection[Column], labels: np.ndarray, clients: np.ndarray) -> Groups | None:
    """The groups that an id among the ``ignored`` columns marks. A row without the id is a group of its own."""
    for column in ignored:
        filled = matches(column.cells, ".")[column.codes]
        if marks_groups((ids := cell_ids(column))[filled], labels[filled], clients[filled]):
            log.info("The rows that share a value of %r stay in one split.", column.name)
            return Groups(np.where(filled, ids, len(column.cells) + np.arange(len(ids))), repr(column.name), 1)
    return None


def copies(columns: Collection[Column]) -> Groups | None:
    """The groups of equal rows, if 2% of the rows repeat, and ten times as many as once each column is shuffled."""
    rng, ids = numpy_generator(0, "copies"), list(map(cell_ids, columns))
    rows, factors = np.arange(len(ids[0])), rng.randint(2**62, size=len(ids), dtype=np.int64) * 2 + 1

    def first_equal(ids: Iterable[np.ndarray]) -> np.ndarray:
        digests = sum(own * factor for own, factor in zip(ids, factors, strict=True))
        _, first, inverse, counts = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
        return np.where(counts[inverse] > max(10, len(rows) / 100), rows, first[inverse])  # A usual row is no copy.

    repeats = np.count_nonzero((found := first_equal(ids)) != rows)
    if repeats < max(10, len(rows) / 50) or repeats < 10 * (first_equal(map(rng.permutation, ids)) != rows).sum():
        return None
    log.info("%d rows are copies of others, and stay in one split with them.", repeats)
    return Groups(found, "cells", 0.5)


def cell_ids(column: Column) -> np.ndarray:
    """A number that the rows with the same text share, in whichever file."""
    codes = column.codes if column.ends is None else column.cells.dictionary_encode().indices.to_numpy()[column.codes]
    return codes.astype(np.int64)
