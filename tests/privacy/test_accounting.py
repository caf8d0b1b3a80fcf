import logging
import math
import sys
from importlib.util import find_spec

import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from plfed.privacy import ClientPrivacy, SamplePrivacy
from plfed.privacy.accounting import epsilon, find_noise_multiplier, largest_epsilon, renyi_epsilon
from tests.cluster.forks import Job

pytestmark = pytest.mark.skipif(find_spec("opacus") is None, reason="needs Opacus")


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "delta", "prv", "pld"),
    [  # From Opacus's PRVAccountant and from dp-accounting's PLDAccountant.
        (0.04, 1.5, 2250, 1e-5, 6.7791, 6.7688),
        (1, 10, 100, 1e-5, 4.3874, 4.3772),
        (0.1, 1, 100, 1e-5, 7.0571, 7.0466),
        (0.01, 4, 10_000, 1e-5, 0.9569, 0.9470),
        (5000 / 763_430, 1, 5000, 1e-9, 3.9089, 3.8988),
    ],
)
def test_epsilon_is_just_above_the_true_value(rate, noise, steps, delta, prv, pld):
    found = epsilon(rate, noise, steps, delta)
    assert pld <= found <= pld + 0.02
    assert found == pytest.approx(prv, abs=2e-4)
    assert found < renyi_epsilon(rate, noise, steps, delta)


def exact(noise, steps, delta):
    """Without sampling, the steps are one Gaussian mechanism, whose δ(ε) is known (Balle and Wang, 2018)."""
    mu = math.sqrt(steps) / noise
    return brentq(lambda e: norm.cdf(mu / 2 - e / mu) - math.exp(e + norm.logcdf(-mu / 2 - e / mu)) - delta, 0, 1e14)


@pytest.mark.parametrize(
    ("noise", "steps", "delta"),
    [
        (1e-4, 1, 1e-5),
        (0.05, 30, 1e-5),
        (0.3, 1, 1e-5),
        (3, 7, 1e-3),
        (500, 2, 1e-5),
        (2, 3, 1e-18),
        (300, 10**7, 1e-5),
    ],
)
def test_epsilon_is_never_too_low_at_the_extremes(noise, steps, delta):
    true = exact(noise, steps, delta)
    assert true <= epsilon(1.0, noise, steps, delta) <= 1.25 * true + 0.02


def root_logger_after_accounting():
    logging.root.handlers.clear()
    epsilon(1.0, 1.0, 1, 1e-5)
    return len(logging.root.handlers), logging.root.level


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has not imported Opacus")
def test_the_programs_logging_is_left_alone():
    assert Job(root_logger_after_accounting).results() == [(0, logging.WARNING)]


def test_no_steps_cost_nothing_and_no_noise_protects_nothing():
    assert (epsilon(0.1, 0, 0, 1e-5), epsilon(0.1, 0, 1, 1e-5)) == (0, math.inf)


@pytest.mark.parametrize("budget", [0.3, 4.377178])
def test_the_noise_for_a_budget_spends_it_and_no_more(budget):
    noise = find_noise_multiplier([(1.0, 100), (0.5, 20)], budget, 1e-5)
    assert budget - 0.02 <= exact(noise, 100, 1e-5) <= budget
    with pytest.raises(ValueError, match="less than the accountant can certify"):
        find_noise_multiplier([(1.0, 100)], 1e-4, 1e-5)


def test_the_largest_epsilon_is_found_wherever_it_lies():
    def account(rate, noise, steps, delta):
        return rate * math.sqrt(steps)

    for peak in range(1, 30):
        schedules = [(1 / size, size * size * (2 if size == peak else 1)) for size in range(1, 30)]
        assert largest_epsilon(schedules, 1, 1e-5, account) == pytest.approx(math.sqrt(2))


@pytest.mark.parametrize("kind", [ClientPrivacy, SamplePrivacy])
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "Give exactly one"),
        ({"epsilon": 1, "noise_multiplier": 1}, "Give exactly one"),
        ({"epsilon": 0}, "`epsilon` is 0"),
        ({"noise_multiplier": -1}, "`noise_multiplier` is -1"),
        ({"epsilon": 1, "delta": 0}, "`delta` is 0"),
        ({"epsilon": 1, "clip_norm": 0}, "`clip_norm` is 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(kind, arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        kind(**arguments)
