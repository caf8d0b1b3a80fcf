"""Sets a share of each client's samples aside."""

from collections.abc import Callable, Mapping

import numpy as np

from plfed.data.partitions.allocation import Rows, group_rows
from plfed.utils.seeding import derive_seed, numpy_generator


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
