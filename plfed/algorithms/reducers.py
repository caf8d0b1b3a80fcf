"""Stateless rules that turn the clients' updates into one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from plfed.utils.checks import check_choice, check_count, check_range
from plfed.utils.configured import Configured


@dataclass
class Updates:
    """One round's updates.

    Attributes:
        values: Each client's weights minus the server's, ``[m, P]``.
        sizes: Each client's number of training samples, ``[m]``.
        corrupt_share: The share of clients that are simulated as corrupt, if that is simulated.
    """

    values: Tensor
    sizes: Tensor
    corrupt_share: float | None = None


class Reducer(Configured, ABC):
    """A rule over updates. Subclass it and implement ``__call__``."""

    @abstractmethod
    def __call__(self, updates: Updates) -> Tensor:
        """The update to apply, ``[P]``."""

    def check(self, count: int, corrupt_share: float | None) -> None:
        """Refuse, before training, a number of clients a round for which the rule is undefined."""


class Mean(Reducer):
    """The mean. It is summed as updates arrive, so its memory does not grow with their number.

    Args:
        weighting: By each client's number of training ``samples``, or ``uniform``.
    """

    def __init__(self, weighting: Literal["samples", "uniform"] = "samples") -> None:
        self.weighting = check_choice("weighting", weighting, ("samples", "uniform"))

    def __call__(self, updates: Updates) -> Tensor:
        if self.weighting == "uniform":
            return updates.values.mean(0)
        return (updates.sizes / updates.sizes.sum()) @ updates.values


def _median(values: Tensor) -> Tensor:
    """Along the first dimension; of an even number, the mean of the middle two."""
    ordered = values.sort(0).values
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


class Median(Reducer):
    """The median of each coordinate."""

    def __call__(self, updates: Updates) -> Tensor:
        return _median(updates.values)


class TrimmedMean(Reducer):
    """The mean of each coordinate without its largest and smallest values.

    Args:
        fraction: The share of the updates to drop at each end, rounded down.
    """

    def __init__(self, fraction: float = 0.2) -> None:
        self.fraction = check_range("fraction", fraction, 0, 0.5)

    def __call__(self, updates: Updates) -> Tensor:
        count = len(updates.values)
        cut = int(self.fraction * count + 1e-9)
        return updates.values.sort(0).values[cut : count - cut].mean(0)


class Clipped(Reducer):
    """The mean after each update is shortened to at most the median of their norms."""

    def __call__(self, updates: Updates) -> Tensor:
        norms = updates.values.norm(dim=1, keepdim=True)
        limit = _median(norms)
        return (updates.values * torch.where(norms > limit, limit / norms, 1)).mean(0)


class _Excluding(Reducer):
    """A rule that is told how many attackers, f, to expect in a round.

    Args:
        attackers: f. By default the simulated share of the round's clients, rounded down, or else 1.
    """

    spare = 1  # The rule needs f + spare updates.

    def __init__(self, attackers: int | None = None) -> None:
        self.attackers = None if attackers is None else check_count("attackers", attackers, 0)

    def expected(self, count: int, corrupt_share: float | None) -> int:
        if self.attackers is not None:
            return self.attackers
        return 1 if corrupt_share is None else int(count * corrupt_share + 1e-9)

    def check(self, count: int, corrupt_share: float | None) -> None:
        if count < (needed := self.expected(count, corrupt_share) + self.spare):
            raise ValueError(
                f"{type(self).__name__} needs at least {needed} clients a round, and gets {count}. Raise "
                "`participation`, or lower `attackers`."
            )

    def _attackers_among(self, updates: Updates) -> int:
        """f, lowered if so many clients dropped out that the rule would be undefined."""
        count = len(updates.values)
        return max(0, min(self.expected(count, updates.corrupt_share), count - self.spare))


class KNorm(_Excluding):
    """The mean without the f longest updates."""

    def __call__(self, updates: Updates) -> Tensor:
        kept = len(updates.values) - self._attackers_among(updates)
        return updates.values[updates.values.norm(dim=1).argsort(stable=True)[:kept]].mean(0)


class Krum(_Excluding):
    """The update with the least sum of squared distances to its m − f − 2 nearest others (Blanchard et al., 2017)."""

    spare = 3

    def scores(self, updates: Updates) -> Tensor:
        values = updates.values
        distances = torch.stack([(values - row).square().sum(1) for row in values])
        return distances.sort(1).values[:, 1 : len(values) - self._attackers_among(updates) - 1].sum(1)

    def __call__(self, updates: Updates) -> Tensor:
        return updates.values[self.scores(updates).argmin()]


class MultiKrum(Krum):
    """The mean of the m − f updates with the lowest Krum scores."""

    def __call__(self, updates: Updates) -> Tensor:
        kept = len(updates.values) - self._attackers_among(updates)
        return updates.values[self.scores(updates).argsort(stable=True)[:kept]].mean(0)
