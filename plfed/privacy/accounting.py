"""The ε of the Poisson-sampled Gaussian mechanism, by Opacus's accountants. Every value is an upper bound."""

import logging
import math
import warnings
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

Schedule = tuple[float, int]  # A sampling rate, and the number of steps that were taken at it.

# Opacus's own allowances for the discretisation, in ε and as a share of δ.
EPSILON_ERROR, DELTA_ERROR = 0.01, 0.001
# Rényi orders. They only size the grid, or stand in for it, and Opacus is slow on fractional ones.
ORDERS = (1.2, 1.5, *range(2, 17), 20, 24, 32, 48, 64, 128, 256, 1024)
LARGEST_GRID = 2**23
LARGEST_LOSS = 500  # Past this, e^ε nears the end of float64.
NOISE_RANGE = (0.01, 1e6)


@cache
def _opacus(analysis: str) -> Any:
    """One of Opacus's modules. Importing it sets up the program's logging, unless that has a handler already."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        return import_module(f"opacus.accountants.analysis.{analysis}")
    finally:
        logging.root.removeHandler(placeholder)


@lru_cache(maxsize=2**16)
def epsilon(rate: float, noise_multiplier: float, steps: int, delta: float) -> float:
    """The ε of ``steps`` steps, by the PRV accountant; by Rényi's where that is lower, or the other cannot be used."""
    prv, bound = _opacus("prv"), renyi_epsilon(rate, noise_multiplier, steps, delta)
    if not 0 < bound < LARGEST_LOSS:
        return bound
    try:
        with warnings.catch_warnings(action="ignore"):  # It takes the logarithm of zero at a rate of 1, harmlessly.
            if (loss := _privacy_loss(rate, noise_multiplier, 1 << (steps - 1).bit_length(), delta)) is None:
                return bound
            composed = prv.compose_heterogeneous([loss], [steps])
            _, _, upper = composed.compute_epsilon(delta, DELTA_ERROR * delta, EPSILON_ERROR)
    except (RuntimeError, ValueError):  # Opacus has found that its rounding errors would be too large.
        return bound
    return float(upper) if 0 < upper < bound else bound


def renyi_epsilon(rate: float, noise_multiplier: float, steps: int, delta: float) -> float:
    """A bound that takes no time, and is usually 5% to 30% above :func:`epsilon`."""
    if not steps or not noise_multiplier:
        return math.inf if steps else 0.0
    divergences = steps * _renyi_divergences(rate, noise_multiplier)
    with warnings.catch_warnings(action="ignore"):  # That other orders would give a lower bound.
        return max(float(_opacus("rdp").get_privacy_spent(orders=list(ORDERS), rdp=divergences, delta=delta)[0]), 0.0)


@lru_cache(maxsize=2**12)
def _renyi_divergences(rate: float, noise_multiplier: float) -> Any:
    return _opacus("rdp").compute_rdp(q=rate, noise_multiplier=noise_multiplier, steps=1, orders=list(ORDERS))


@lru_cache(maxsize=8)
def _privacy_loss(rate: float, noise_multiplier: float, steps: int, delta: float) -> Any:
    """One step's privacy loss, on a grid that serves for up to ``steps``; ``None`` if that would be too large.

    ``PRVAccountant`` chooses its grid by the same rule, but anew for each question, which takes most of a second.
    """
    from scipy.fft import next_fast_len

    prv, error = _opacus("prv"), DELTA_ERROR * delta
    single = renyi_epsilon(rate, noise_multiplier, 1, error / (8 * steps))
    reach = 3 + max(renyi_epsilon(rate, noise_multiplier, steps, error / 4), single, EPSILON_ERROR)
    mesh = EPSILON_ERROR / math.sqrt(steps * math.log(12 / error) / 2)
    if reach > LARGEST_LOSS or 2 * reach / mesh > LARGEST_GRID:
        return None
    half = next_fast_len(math.ceil(reach / mesh) + 1, real=True)
    grid = prv.Domain(-(half - 1) * mesh, half * mesh, 2 * half)
    loss = prv.PoissonSubsampledGaussianPRV(rate, noise_multiplier)
    return prv.discretize(prv.TruncatedPrivacyRandomVariable(loss, grid.t_min, grid.t_max), grid)


def largest_epsilon(
    schedules: Iterable[Schedule], noise_multiplier: float, delta: float, account: Callable[..., float] = epsilon
) -> float:
    """The largest ε of ``schedules``. It grows with the rate and with the steps, so most need not be computed."""
    front: list[Schedule] = []  # By falling rate, those with more steps than any before them.
    for rate, steps in sorted(set(schedules), reverse=True):
        if not front or steps > front[-1][1]:
            front.append((rate, steps))
    largest, pending = 0.0, [front] if front else []
    while pending:
        run = pending.pop()
        if (bound := account(run[0][0], noise_multiplier, run[-1][1], delta)) <= largest:
            continue
        if len(run) == 1:
            largest = bound
        else:
            pending += [run[len(run) // 2 :], run[: len(run) // 2]]
    return largest


def find_noise_multiplier(schedules: Iterable[Schedule], budget: float, delta: float) -> float:
    """The least noise multiplier, to about 0.1%, with which none of ``schedules`` spends more than ``budget``."""
    from scipy.optimize import brentq

    if not (schedules := {schedule for schedule in schedules if schedule[1]}):
        return 0.0

    def excess(noise: float, account: Callable[..., float] = epsilon) -> float:
        return largest_epsilon(schedules, noise, delta, account) - budget

    least, most = NOISE_RANGE
    if excess(most, renyi_epsilon) > 0:
        raise ValueError(f"`epsilon` is {budget:g}, which is less than the accountant can certify. Raise it.")
    if excess(least, renyi_epsilon) <= 0:
        return least
    high = math.exp(brentq(lambda x: excess(math.exp(x), renyi_epsilon), math.log(least), math.log(most), xtol=0.01))
    high *= 1.02
    while excess(low := 0.8 * high) <= 0:
        high = low
    noise = float(f"{1.0005 * brentq(excess, low, high, rtol=5e-4):.4g}")
    while excess(noise) > 0:
        noise = float(f"{1.001 * noise:.4g}")
    return noise
