import math

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from plfed.data import DataInfo, Synthetic, SyntheticClusters, SyntheticLinear
from tests.data.samples import ready


def test_linear_data_follows_its_equation_and_only_training_data_is_noisy():
    data = ready(SyntheticLinear(num_clients=5, rank=3, train_samples=2000, noise=0.1, dtype="float64"))
    basis = data.representation
    torch.testing.assert_close(basis.T @ basis, torch.eye(3, dtype=torch.float64))
    assert data.info == DataInfo((10,), num_classes=None, num_targets=1)
    for client, head in data.heads.items():
        (x, y), (test_x, test_y) = data.clients.train[client].tensors, data.clients.test[client].tensors
        assert head.norm().item() == pytest.approx(math.sqrt(3))
        assert (y - x @ basis @ head[:, None]).std().item() == pytest.approx(0.1, rel=0.1)
        torch.testing.assert_close(test_y, test_x @ basis @ head[:, None], atol=1e-12, rtol=0)


@pytest.mark.parametrize("angle", [0, 0.3, math.pi / 2])
def test_the_distance_is_the_sine_of_the_largest_principal_angle(angle):
    data = ready(SyntheticLinear(num_clients=1))
    first, second = data.representation.T
    outside = torch.linalg.svd(data.representation).U[:, 2]
    turned = math.cos(angle) * second + math.sin(angle) * outside
    state = {"body.weight": torch.stack([3 * first + turned, turned]), "body.bias": torch.zeros(2)}
    assert data.diagnose(state) == {"principal_angle_distance": pytest.approx(math.sin(angle), abs=1e-12)}


def test_a_collapsed_body_is_as_far_as_can_be_and_no_body_gives_no_figure():
    data = ready(SyntheticLinear(num_clients=1))
    assert data.diagnose({"w": data.representation.T[[0, 0]]}) == {"principal_angle_distance": pytest.approx(1)}
    assert data.diagnose({}) == data.diagnose({"a": torch.ones(2, 10), "b": torch.ones(2, 10)}) == {}


def test_seed_zero_gives_the_published_clients():
    clients = ready(Synthetic()).clients
    sizes = [len(clients.train[client]) + len(clients.test[client]) for client in clients.train]
    assert (sizes[:5], min(sizes), max(sizes), sum(sizes)) == ([9545, 855, 2180, 24380, 11685], 250, 25810, 205_795)
    rng = np.random.RandomState(0)
    rng.lognormal(4, 2, 100)
    shifts, centres = rng.normal(0, 0.5, 100), rng.normal(0, 0.5, 100)
    means = [rng.normal(centre, 1, 60) for centre in centres]
    for client in range(2):
        weight, bias = rng.normal(shifts[client], 1, (60, 10)), rng.normal(shifts[client], 1, 10)
        x = rng.multivariate_normal(means[client], np.diag(np.arange(1, 61) ** -1.2), sizes[client])
        inputs, labels = clients.train[str(client)].tensors
        np.testing.assert_allclose(inputs, x[: len(inputs)], atol=1e-6)
        assert labels.tolist() == (x @ weight + bias).argmax(1)[: len(inputs)].tolist()


def test_one_linear_rule_serves_a_cluster_and_no_other():
    data = ready(SyntheticClusters(num_clients=4, num_clusters=2, num_features=3, noise=0))
    assert data.clusters == {"0": 0, "1": 0, "2": 1, "3": 1}
    x, y = data.clients.train["0"].tensors
    rule = KNeighborsClassifier(1).fit(x, y)
    scores = [rule.score(*data.clients.train[client].tensors) for client in "123"]
    assert scores[0] > 0.85
    assert max(scores[1:]) < 0.5
    assert 0 <= x.min() < x.max() < 1


@pytest.mark.parametrize("source", [Synthetic, SyntheticClusters, SyntheticLinear])
def test_the_seed_governs_the_data_and_absurd_sizes_are_refused(source):
    first, again, other = (ready(source(num_clients=4), seed).fingerprint for seed in (1, 1, 2))
    assert first == again != other
    with pytest.raises(ValueError, match="the limit is"):
        source(num_clients=10**10)
