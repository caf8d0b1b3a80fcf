"""Chooses the clients of a round."""

import numpy as np

from plfed.core.options import Options


class Sampler:
    """Draws a fixed number of ``total`` clients, uniformly without replacement.

    Attributes:
        rate: The share of the clients that was asked for.
        count: That share as a whole number of clients, and at least one.
    """

    def __init__(self, options: Options, total: int) -> None:
        wanted, self.total = options.clients_per_round, total
        if wanted is not None and wanted > total:
            raise ValueError(f"`clients_per_round` is {wanted}, but there are {total} clients. Lower it.")
        self.rate = options.participation if wanted is None else wanted / total
        self.count = wanted or max(1, int(self.rate * total + 0.5))

    def __call__(self, random: np.random.RandomState) -> list[int]:
        """The clients' indices in order, in time that follows their number."""
        if self.count == self.total:
            return list(range(self.total))
        chosen: set[int] = set()  # Floyd's algorithm.
        for last, draw in enumerate(random.random_sample(self.count), start=self.total - self.count):
            pick = int(draw * (last + 1))
            chosen.add(last if pick in chosen else pick)
        return sorted(chosen)


class PoissonSampler(Sampler):
    """Takes each client independently with the probability ``rate``, so a round may have any number, or none."""

    def __call__(self, random: np.random.RandomState) -> list[int]:
        return np.flatnonzero(random.random_sample(self.total) < self.rate).tolist()


def make_sampler(options: Options, total: int) -> Sampler:
    """The sampler that the trainer's settings ask for."""
    poisson = options.privacy is not None and options.privacy.poisson_sampling
    return (PoissonSampler if poisson else Sampler)(options, total)
