"""Sets a share of one client's samples aside."""

import numpy as np

from plfed.seeding import derive_seed, numpy_generator


class HoldOut:
    """Splits clients' rows in two. A client's split depends on the seed, its id and the purpose, and on nothing else.

    With a ``gap`` the rows are overlapping windows: the last ones are set aside, and ``gap`` before them are dropped.
    """

    def __init__(self, fraction: float, seed: int, purpose: str, gap: int | None = None) -> None:
        self._fraction, self._seed, self._purpose, self._gap = fraction, seed, purpose, gap
        self._rng = numpy_generator(seed)  # Seeding a generator again is far cheaper than making one.

    def __call__(self, client: str, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions that are kept, at least one, and those that are set aside, each in rising order."""
        usable = size - (self._gap or 0)
        if not self._fraction or usable < 2:
            return np.arange(size), np.arange(0)
        held = min(max(round(self._fraction * usable), 1), usable - 1)
        if self._gap is not None:
            return np.arange(usable - held), np.arange(size - held, size)
        self._rng.seed(derive_seed(self._seed, client, self._purpose) % 2**32)
        order = self._rng.permutation(size)
        return np.sort(order[held:]), np.sort(order[:held])
