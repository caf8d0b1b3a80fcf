import csv

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from sklearn.metrics import adjusted_rand_score

from plfed.algorithms import FPFC
from plfed.algorithms.fpfc import scad_prox
from plfed.data import SyntheticClusters
from plfed.models import Linear
from tests.algorithms.quadratics import (
    A,
    Quadratic,
    SplitQuadratic,
    assert_close,
    descend,
    federation,
    fit,
    gradients,
    personal,
    shared,
    watched,
)

MATRICES, CENTRES = A[[0, 1, 2, 0]], np.array([(0, 0), (0.1, -0.1), (5, 5), (5.1, 4.9)])
FUSED = [
    (0.0466395095, -0.0805438184),
    (0.0469928902, -0.0809253121),
    (5.0426338228, 4.9833743034),
    (5.0431155800, 4.9830105147),
]


def penalty(t, lam, a, xi):
    if t <= xi:
        return lam * t**2 / (2 * xi) + lam * xi / 2
    if t <= lam:
        return lam * t
    return (2 * a * lam * t - t**2 - lam**2) / (2 * (a - 1)) if t <= a * lam else lam**2 * (a + 1) / 2


def prox_length(r, lam, a, xi, rho):
    return scad_prox(torch.tensor([0.6 * r, -0.8 * r], dtype=torch.float64), lam, a, xi, rho).norm().item()


def clusters(trainer):
    with open(trainer.run_dir / "clients.csv", newline="") as file:
        return [int(row["cluster"]) for row in csv.DictReader(file)]


def test_the_prox_in_each_branch():
    found = [prox_length(r, 1, 3.7, 0.1, 1) for r in (0, 0.55, 1.1, 1.5, 2, 3, 3.7, 5)]
    assert_close(found, [0, 0.05, 0.1, 0.5, 1, 2.5882352941, 3.7, 5])
    assert_close([prox_length(r, 0.6, 3.7, 0.001, 2) for r in (0.2, 0.5, 1.5, 3)], [0.0006644518, 0.2, 1.3363636364, 3])


def test_the_prox_minimises_the_smoothed_scad_penalty():
    values = [penalty(t, 1, 3.7, 0.1) for t in (0, 0.05, 0.1, 0.5, 1, 2, 3.7, 5)]
    assert_close(values, [0.05, 0.0625, 0.1, 0.5, 1, 1.8148148148, 2.35, 2.35])
    for lam, a, share, slack, reach in np.random.default_rng(0).uniform(
        (0.1, 2.1, 0, 1.1, 0), (2, 6, 1, 5, 1.3), (200, 5)
    ):
        xi, rho, r = share * lam, slack / (a - 1), reach * a * lam

        def objective(t, lam=lam, a=a, xi=xi, rho=rho, r=r):
            return penalty(t, lam, a, xi) + rho / 2 * (t - r) ** 2

        best = minimize_scalar(objective, bounds=(0, r + 1), options={"xatol": 1e-9}).x
        assert prox_length(r, lam, a, xi, rho) == pytest.approx(best, abs=1e-5)


def test_the_fixed_point_and_its_clusters():
    trainer = fit(FPFC(steps=2), 170, Quadratic(lr=0.3), federation(MATRICES, CENTRES))
    assert_close(personal(trainer), FUSED)
    assert clusters(trainer) == [0, 0, 1, 1]


def reference(rounds, local, rho):
    """ADMM on full antisymmetric tables, where ``local(v, anchors, s)`` gives the sampled clients' new points."""
    v, theta, u = np.zeros((4, 2)), np.zeros((4, 4, 2)), np.zeros((4, 4, 2))
    for s in rounds:
        v[s] = local(v[s], (v[None] + theta - u / rho).mean(1)[s], s)
        for i, j in ((i, j) for i in s for j in s if i != j):
            theta[i, j] = scad_prox(torch.tensor(v[i] - v[j] + u[i, j] / rho), 0.6, 3.7, 1e-3, rho)
            u[i, j] += rho * (v[i] - v[j] - theta[i, j])
    return v


def ten_steps(rho):
    return lambda v, anchors, s: descend(v, 10, 0.1, rho, anchors, MATRICES[s], CENTRES[s])


@pytest.mark.parametrize(("participation", "dropout_rate"), [(0.5, 0), (0.75, 0.3)])
def test_sampled_rounds_follow_the_rule(participation, dropout_rate):
    rounds = watched(algorithm := FPFC(rho=1.5))
    data = federation(MATRICES, CENTRES, copies=[1, 3, 2, 4])
    trainer = fit(algorithm, 12, data=data, participation=participation, dropout_rate=dropout_rate)
    assert_close(personal(trainer), reference(rounds, ten_steps(1.5), 1.5), 1e-12)


def test_that_rule_reaches_the_same_point_with_two_clients_a_round():
    generator = np.random.default_rng(0)
    assert_close(reference([generator.permutation(4)[:2] for _ in range(1500)], ten_steps(1), 1), FUSED)


def test_fusing_heads_averages_the_body():
    body, sizes = [0.0], [1, 3, 2, 4]

    def local(v, anchors, s):
        points = np.stack([np.full(4, body[0]), v[:, 1]], 1)
        for _ in range(10):
            points = points - 0.1 * (gradients(points, MATRICES, CENTRES) + (points - anchors) * (0, 1))
        body[0] = np.average(points[:, 0], weights=sizes)
        return points * (0, 1)

    trainer = fit(FPFC(part="head"), 4, SplitQuadratic(), federation(MATRICES, CENTRES, copies=sizes))
    assert_close(personal(trainer)[:, 1], reference([[0, 1, 2, 3]] * 4, local, 1)[:, 1], 1e-12)
    assert_close(shared(trainer), body, 1e-12)


def test_cluster_models_are_means_by_samples():
    own, means = (
        personal(fit(FPFC(cluster_models=flag), 15, data=federation(MATRICES, CENTRES, copies=[1, 3, 2, 4])))
        for flag in (False, True)
    )
    assert_close(means, np.repeat([(own[0] + 3 * own[1]) / 4, (own[2] + 2 * own[3]) / 3], 2, 0), 1e-12)


def test_a_pair_that_was_never_updated_is_judged_by_its_models():
    algorithm = FPFC()
    algorithm.aggregator.select = lambda server: [1, 2]
    assert clusters(fit(algorithm, 5, data=federation(MATRICES, CENTRES + 1))) == [0, 1, 2, 0]


def test_a_new_client_trains_alone():
    model, data = Quadratic(), federation(MATRICES, CENTRES, new_clients=["3"])
    trainer = fit(FPFC(), 2, model, data)
    trainer.adapt(model, data, verbose=False)
    expected = descend(np.zeros(2), 10, matrices=MATRICES[3:], centres=CENTRES[3:])
    assert_close(trainer.client_state_dict("3")["head.weight"], expected, 1e-12)


def test_the_true_clusters_of_the_synthetic_set_are_found():
    data = SyntheticClusters(num_clusters=3, num_clients=9, num_features=5, num_classes=3, batch_size=50)
    trainer = fit(FPFC(lam=0.3, steps=5), 40, Linear(lr=0.5), data)
    assert adjusted_rand_score(list(data.clusters.values()), clusters(trainer)) == 1
