"""The paired intervals: against SciPy's and scikit-learn's own statistics, and their coverage by simulation."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from plfed.study.intervals import (
    COUNTED,
    exact_terms,
    jackknife_terms,
    paired_differences,
    paired_interval,
    paired_sums,
    verdicts,
)

REFERENCE = {
    "accuracy": lambda out, y: np.mean((out > 0) == y),
    "balanced_accuracy": lambda out, y: np.mean([np.mean((out[y == c] > 0) == c) for c in np.unique(y)]),
    "auroc": lambda out, y: np.mean(out[y == 1][:, None] > out[y == 0]),
    "f1": lambda out, y: 2 * np.sum((out > 0) & (y == 1)) / max(np.sum(out > 0) + np.sum(y), 1),
    "mae": lambda out, y: np.mean(abs(out - y)),
    "rmse": lambda out, y: np.mean((out - y) ** 2) ** 0.5,
}


def terms_of(metric, output, target):
    score = REFERENCE[metric](output, target)
    if metric == "f1":
        return score, jackknife_terms(
            lambda rows: REFERENCE[metric](output[rows], target[rows]), np.arange(len(target)), score
        )
    return score, exact_terms(metric, output[:, None], target, score)


def interval(metric, ours, theirs, target):
    (a, first), (b, second) = terms_of(metric, ours, target), terms_of(metric, theirs, target)
    counts = np.array([len(first)])
    sums = paired_sums(paired_differences(metric, first, second, counts), first[:, 1], counts)
    return paired_interval(np.array([a - b]), sums, np.array([len(target)]), metric in COUNTED)[0]


def draw(metric, size, noises, rng):
    """Two models that share half of their error. Three in ten samples are positive, and each class has one at least."""
    shared = rng.normal(size=size)
    errors = [noise * (shared + rng.normal(size=size)) / 2**0.5 for noise in noises]
    if metric in ("mae", "rmse"):
        target = rng.normal(size=size)
        return target + errors[0], target + errors[1], target
    target = np.r_[0, 1, rng.random(size - 2) < 0.3].astype(int)
    return 2 * target - 1 + errors[0], 2 * target - 1 + errors[1], target


def simulate(metric, size, noises, repeats):
    rng = np.random.default_rng(size)
    return np.array([interval(metric, *draw(metric, size, noises, rng)) for _ in range(repeats)]).T


@pytest.mark.parametrize("size", [5, 16, 100])
@pytest.mark.parametrize("metric", REFERENCE)
def test_two_equally_good_methods_rarely_get_a_verdict(metric, size):
    """At a true rate of 5%, more than 8% of 300 has a chance of 1 in 100."""
    assert np.mean(verdicts(*simulate(metric, size, (1.2, 1.2), 300)) != "undecided") <= 0.08


TRUE_GAINS = {
    "accuracy": stats.norm.cdf(1 / 0.8) - stats.norm.cdf(1 / 1.6),
    "balanced_accuracy": stats.norm.cdf(1 / 0.8) - stats.norm.cdf(1 / 1.6),
    "auroc": stats.norm.cdf(2**0.5 / 0.8) - stats.norm.cdf(2**0.5 / 1.6),
    "mae": -0.8 * (2 / np.pi) ** 0.5,
    "rmse": -0.8,
}


@pytest.mark.parametrize("size", [16, 200])
@pytest.mark.parametrize("metric", TRUE_GAINS)
def test_an_interval_covers_a_true_gain_and_finds_it_in_enough_samples(metric, size):
    low, high = simulate(metric, size, (0.8, 1.6), 300)
    assert np.mean((low <= TRUE_GAINS[metric]) & (TRUE_GAINS[metric] <= high)) >= 0.9
    assert size < 200 or np.mean(verdicts(low, high) != "undecided") > 0.95


def test_a_verdict_on_accuracy_is_that_of_the_exact_sign_test():
    """The two may differ only where the exact p-value is close to 5%."""
    for wins, losses in ((more, fewer) for more in range(1, 25) for fewer in range(more + 1)):
        ours = np.r_[np.ones(wins), -np.ones(losses), np.ones(10)]
        theirs = np.r_[-np.ones(wins), np.ones(losses), np.ones(10)]
        low, _ = interval("accuracy", ours, theirs, np.ones(len(ours), int))
        exact = stats.binomtest(wins, wins + losses).pvalue
        assert 0.04 < exact < 0.08 or (low > 0) == (exact < 0.05)


def test_a_single_negative_gives_auroc_no_interval():
    target = np.r_[0, np.ones(45, int)]
    assert interval("auroc", np.arange(46.0), -np.arange(46.0), target).tolist() == [-np.inf, np.inf]


def test_the_terms_add_up_to_scikit_learns_scores():
    rng = np.random.default_rng(0)
    logits, classes, amounts = rng.normal(size=(40, 3)).round(1), rng.integers(3, size=40), rng.normal(size=(40, 3))
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    cases = [
        ("accuracy", logits, classes, metrics.accuracy_score(classes, logits.argmax(1))),
        ("balanced_accuracy", logits, classes, metrics.balanced_accuracy_score(classes, logits.argmax(1))),
        ("loss", logits, classes, metrics.log_loss(classes, probabilities)),
        ("mae", logits, amounts, metrics.mean_absolute_error(amounts, logits)),
        ("rmse", logits, amounts, metrics.mean_squared_error(amounts, logits) ** 0.5),
        ("r2", logits, amounts, metrics.r2_score(amounts, logits)),
    ]
    for metric, output, target, expected in cases:
        values, weights = exact_terms(metric, output, target, expected).T
        assert values @ weights == pytest.approx(expected)
    expected = metrics.roc_auc_score(classes % 2, logits[:, 0])  # With ties.
    values, weights = exact_terms("auroc", logits[:, :1], classes % 2, expected).T
    assert [(values * weights)[classes % 2 == own].sum() for own in (0, 1)] == pytest.approx([expected] * 2)


def test_a_metric_that_only_shares_a_name_gets_no_formula():
    assert exact_terms("accuracy", np.eye(2), np.array([0, 1]), reported=0.5) is None
