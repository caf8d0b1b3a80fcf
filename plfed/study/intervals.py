"""The 95% intervals of a study: over seeds, and paired over test samples, for which a score is taken apart into terms.

A paired gain is a weighted sum g = Σ wᵢ dᵢ of the differences dᵢ that two models make on the same samples. Its interval
holds each δ that a score test does not reject: (g − δ)² ≤ z² Σ wᵢ² (dᵢ − δ)². At δ = 0 this is McNemar's test for
accuracy, and DeLong's for AUROC with the variance taken under that hypothesis.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from plfed.metrics import IGNORED_LABEL

_Z = float(stats.norm.ppf(0.975))
_ROUNDING = 1e-9
_GROUPS = 20
# Metrics that count right and wrong answers, and metrics that lie between 0 and 1.
COUNTED = ("accuracy", "balanced_accuracy")
SHARES = (*COUNTED, "auroc", "average_precision", "f1", "ece")

# A score, the value of each of its terms, and their weights.
Terms = tuple[float, np.ndarray, np.ndarray]


class Estimate(NamedTuple):
    """A mean over seeds, and half the width of its 95% interval by Student's t. One seed gives no interval."""

    mean: float
    margin: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        if (count := len(values)) == 1:
            return cls(values[0])
        return cls(statistics.fmean(values), float(stats.t.ppf(0.975, count - 1) * np.std(values, ddof=1) / count**0.5))

    @classmethod
    def if_finite(cls, values: Sequence[float]) -> "Estimate | None":
        """Nothing unless every seed has a value, as a mean without the bad runs flatters."""
        return cls.of(values) if values and all(map(math.isfinite, values)) else None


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


def exact_terms(metric: str, output: np.ndarray, target: np.ndarray, reported: float) -> np.ndarray | None:
    """Values and weights, ``[samples, 2]``, if the formula for a metric of this name gives the ``reported`` score.

    ``output`` and ``target`` have a row a sample. The check keeps a user's own metric from being taken for plfed's.
    """
    if metric not in _FORMULAS:
        return None
    with np.errstate(all="ignore"):
        return _if_reported(_FORMULAS[metric](output.astype(float), target.reshape(len(output), -1)), reported)


def by_unit(terms: np.ndarray, units: np.ndarray) -> np.ndarray:
    """A term for each unit, such as a patient, whose samples are not independent of one another."""
    total, weight = np.bincount(units, terms.prod(1)), np.bincount(units, terms[:, 1])
    return terms if len(weight) == len(terms) else np.stack([total / np.where(weight > 0, weight, 1), weight], 1)


def jackknife_terms(score: Callable[[np.ndarray], float], units: np.ndarray, reported: float) -> np.ndarray | None:
    """Terms for any metric: the pseudo-values of leaving out each of 20 groups. ``score`` scores the given rows."""
    if not (parts := rows_without(units)):
        return None
    return pseudo_values(score(np.arange(len(units))), list(map(score, parts)), reported)


def rows_without(units: np.ndarray) -> list[np.ndarray]:
    """The rows that remain without each group in turn. ``units`` numbers the rows, alike where they go together."""
    groups = min(_GROUPS, units.max() + 1)
    return [np.flatnonzero(units % groups != group) for group in range(groups)] if groups > 1 else []


def pseudo_values(whole: float, without: Sequence[float], reported: float) -> np.ndarray | None:
    """The jackknife's terms, from the score of all samples and the scores without each group."""
    values = whole + (len(without) - 1) * (np.mean(without) - np.array(without))
    return _if_reported((whole, *_mean(values)[1:]), reported)


def paired_differences(metric: str, ours: np.ndarray, theirs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The difference that each term makes. ``counts`` says how many terms each client has, in turn.

    Two RMSEs a and b differ by (a² − b²) / (a + b). That scale is the same for both models, which their tangents' are
    not, and so it gives equal models fewer verdicts.
    """
    if metric != "rmse":
        return ours[:, 0] - theirs[:, 0]
    owners = np.repeat(np.arange(len(counts)), counts)
    a, b = (np.bincount(owners, terms.prod(1), len(counts))[owners] for terms in (ours, theirs))
    return (a * (2 * ours[:, 0] - a) - b * (2 * theirs[:, 0] - b)) / np.where(a + b > 0, a + b, 1)


def _if_reported(terms: Terms | None, reported: float) -> np.ndarray | None:
    if terms is None or not math.isclose(terms[0], reported, rel_tol=1e-3, abs_tol=1e-5):
        return None
    return stacked if np.isfinite(stacked := np.stack(terms[1:], 1)).all() else None


def _mean(values: np.ndarray, weights: np.ndarray | None = None) -> Terms:
    weights = np.full(len(values), 1 / len(values)) if weights is None else weights
    return float(values @ weights), values, weights


def _logits(output: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """``[samples, classes, targets]``, if ``target`` holds classes. A single logit is that of class 1."""
    if target.dtype.kind == "f" or output.size % target.size:
        return None
    logits = output.reshape(len(target), -1, target.shape[1])
    logits = np.concatenate([np.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits
    return logits if target.max() < logits.shape[1] else None


def _by_sample(values: np.ndarray, target: np.ndarray) -> Terms:
    """The mean over all targets that count, with a term for each sample, which may have several."""
    counts = (counted := target != IGNORED_LABEL).sum(1)
    return _mean((values * counted).sum(1) / counts.clip(1), counts / counts.sum())


def _accuracy(output: np.ndarray, target: np.ndarray) -> Terms | None:
    return None if (logits := _logits(output, target)) is None else _by_sample(logits.argmax(1) == target, target)


def _balanced_accuracy(output: np.ndarray, target: np.ndarray) -> Terms | None:
    if (terms := _accuracy(output, target)) is None or target.shape[1] > 1:
        return None
    _, classes, counts = np.unique(target[:, 0], return_inverse=True, return_counts=True)
    return _mean(terms[1], 1 / (len(counts) * counts[classes]))


def _auroc(output: np.ndarray, target: np.ndarray) -> Terms | None:
    """DeLong's placements: the share of the other class that each sample is ranked rightly against."""
    if (logits := _logits(output, target)) is None or logits.shape[1:] != (2, 1) or np.ptp(target) == 0:
        return None
    scores, positive = logits[:, 1, 0] - logits[:, 0, 0], target[:, 0] == 1
    below, own = stats.rankdata(scores), np.where(positive, positive.sum(), (~positive).sum())
    for members in (positive, ~positive):
        below[members] -= stats.rankdata(scores[members])
    placements = np.where(positive, below / (len(own) - own), 1 - below / (len(own) - own))
    return float(placements[positive].mean()), placements, 1 / own


def _errors(output: np.ndarray, target: np.ndarray, power: int) -> Terms | None:
    return _mean((abs(output.reshape(target.shape) - target) ** power).mean(1)) if output.size == target.size else None


def _rmse(output: np.ndarray, target: np.ndarray) -> Terms | None:
    """The root is replaced by its tangent at the mean squared error."""
    squared = _errors(output, target, 2)
    return squared and _mean((squared[1] + squared[0]) / (2 * math.sqrt(squared[0]) or 1))


def _r2(output: np.ndarray, target: np.ndarray) -> Terms | None:
    if output.size != target.size:
        return None
    return _mean(1 - ((output.reshape(target.shape) - target) ** 2 / target.var(0)).mean(1))


def _loss(output: np.ndarray, target: np.ndarray) -> Terms | None:
    if (logits := _logits(output, target)) is None:
        return _errors(output, target, 2)
    chosen = np.take_along_axis(special.log_softmax(logits, 1), target.clip(0).astype(int)[:, None], 1)
    return _by_sample(-chosen[:, 0], target)


_FORMULAS: dict[str, Callable[[np.ndarray, np.ndarray], Terms | None]] = {
    "accuracy": _accuracy,
    "balanced_accuracy": _balanced_accuracy,
    "auroc": _auroc,
    "mae": lambda output, target: _errors(output, target, 1),
    "mse": lambda output, target: _errors(output, target, 2),
    "rmse": _rmse,
    "r2": _r2,
    "loss": _loss,
}
