"""The arithmetic of dealing rows to clients, each row once."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.random import RandomState

log = logging.getLogger(__name__)

Rows = dict[str, np.ndarray]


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
