"""The 95% intervals of a study: over seeds, and paired over test samples.

A paired gain is a weighted sum g = Σ wᵢ dᵢ of the differences dᵢ that two models make on the same samples. Its interval
holds each δ that a score test does not reject: (g − δ)² ≤ z² Σ wᵢ² (dᵢ − δ)². At δ = 0 this is McNemar's test for
accuracy, and DeLong's for AUROC with the variance taken under that hypothesis.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

_Z = float(stats.norm.ppf(0.975))
_ROUNDING = 1e-9


class Estimate(NamedTuple):
    """A mean over seeds, and half the width of its 95% interval by Student's t. One seed gives no interval."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        if (count := len(values)) == 1:
            return cls(values[0], None)
        return cls(statistics.fmean(values), float(stats.t.ppf(0.975, count - 1) * np.std(values, ddof=1) / count**0.5))


def paired_sums(differences: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Σ w², Σ w² d and Σ w² d² of each client, ``[clients, 3]``. ``counts`` says how many terms each has, in turn."""
    owners, squares = np.repeat(np.arange(len(counts)), counts), weights**2
    sums = np.stack([np.bincount(owners, squares * differences**power, len(counts)) for power in range(3)], 1)
    return np.where(counts[:, None] > 0, sums, np.nan)


def paired_interval(gain: np.ndarray, sums: np.ndarray, samples: np.ndarray, counted: bool) -> np.ndarray:
    """The two ends of each gain's interval, ``[clients, 2]``. They are infinite where the samples are too few.

    Args:
        gain: Each client's gain.
        sums: Its :func:`paired_sums`.
        samples: Its number of test samples, or of their groups.
        counted: Whether a sample is right or wrong. One win and one loss are then added to the variance, as a few
            samples on which two models agree do not show that they always do.
    """
    weight, first, second = sums.T
    second = second + (2 * weight / samples if counted else 0)
    a, b, c = 1 - _Z**2 * weight, gain - _Z**2 * first, gain**2 - _Z**2 * second
    with np.errstate(divide="ignore", invalid="ignore"):
        ends = (b[:, None] + np.sqrt(np.maximum(b**2 - a * c, 0))[:, None] * [-1, 1]) / a[:, None]
    return np.where(a[:, None] <= 0, [-np.inf, np.inf], ends)


def verdicts(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """``helped`` where an interval lies above zero, ``harmed`` where it lies below, and otherwise ``undecided``."""
    return np.select([low > _ROUNDING, high < -_ROUNDING], ["helped", "harmed"], "undecided")
