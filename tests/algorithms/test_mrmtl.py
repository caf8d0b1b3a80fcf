import numpy as np
import pytest

from plfed.algorithms import MRMTL, Local
from tests.algorithms.quadratics import A, C, assert_close, descend, fit, personal, shared, watched


def test_the_rule_under_sampling():
    rounds = watched(algorithm := MRMTL(lam=0.7, steps=3))
    trainer, v, w = fit(algorithm, 5, participation=0.67), np.zeros((3, 2)), np.zeros(2)
    for clients in rounds:
        change = descend(v, 3, pull=0.7, anchor=w)[clients] - v[clients]
        v[clients] += change
        w = v.mean(0)
    assert_close(personal(trainer), v)
    assert_close(shared(trainer), w)


@pytest.mark.parametrize(("rounds", "absences"), [(40, {}), (200, {"participation": 0.67, "dropout_rate": 0.2})])
def test_it_reaches_the_minimum_of_the_mean_regularised_loss(rounds, absences):
    """A_k (v_k − c_k) + λ (v_k − v̄) = 0."""
    system = np.kron(np.eye(3) - 1 / 3, np.eye(2))
    for k in range(3):
        system[2 * k : 2 * k + 2, 2 * k : 2 * k + 2] += A[k]
    expected = np.linalg.solve(system, np.einsum("kij,kj->ki", A, C).ravel()).reshape(3, 2)
    assert_close(personal(fit(MRMTL(lam=1, steps=5), rounds, **absences)), expected, 1e-5)


def test_without_a_pull_it_is_local():
    assert_close(personal(fit(MRMTL(lam=0), 3)), personal(fit(Local(), 3)))
