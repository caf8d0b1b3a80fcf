import numpy as np
import pytest

from plfed.algorithms import FedAvg, LinearFedRep
from plfed.data import SyntheticLinear
from plfed.models import Linear
from tests.algorithms.quadratics import assert_close, fit, watched


def problem(num_clients=100, train_samples=5, batch_size=5, **options):
    return SyntheticLinear(
        num_clients, 10, 2, train_samples, noise=0, dtype="float64", batch_size=batch_size, **options
    )


def model(lr=0.1):
    return Linear(rank=2, bias=False, lr=lr).double()


def arrays(datasets):
    return [tuple(tensor.numpy() for tensor in dataset.tensors) for dataset in datasets.values()]


def basis(trainer):
    return trainer.global_state_dict()["body.1.weight"].numpy().T


def regressor(trainer, client):
    state = trainer.client_state_dict(client)
    return (state["head.0.weight"] @ state["body.1.weight"])[0]


def test_the_method_of_moments():
    trainer = fit(LinearFedRep(), 1, model(lr=0), data := problem())
    moment = sum((y * x).T @ (y * x) for x, y in arrays(data.clients.train))
    leading = np.linalg.svd(moment)[0][:, :2]
    assert_close(basis(trainer) @ basis(trainer).T, leading @ leading.T, 1e-12)
    assert 0.2 < trainer.history[0]["principal_angle_distance"] < 0.7


def test_projected_gradient_descent():
    trainer = fit(LinearFedRep(init="projected"), 1, model(lr=0), data := problem(12))
    rows = np.zeros((12, 10))
    for _ in range(10):
        rows -= 0.1 * np.array(
            [x.T @ (x @ rows[i] - y[:, 0]) / 5 for i, (x, y) in enumerate(arrays(data.clients.train))]
        )
        u, s, vt = np.linalg.svd(rows)
        rows = u[:, :2] * s[:2] @ vt[:2]
    assert_close(basis(trainer) @ basis(trainer).T, vt[:2].T @ vt[:2], 1e-12)


@pytest.mark.parametrize("head_steps", [None, 1, 10])
def test_sampled_rounds_follow_the_rule(head_steps):
    b = basis(fit(LinearFedRep(init="random"), 1, model(lr=0), problem(6)))
    assert_close(b.T @ b, np.eye(2), 1e-12)
    rounds = watched(algorithm := LinearFedRep(head_steps, "random"))
    trainer = fit(algorithm, 5, module := model(), data := problem(6), participation=0.5)
    clients, heads = arrays(data.clients.train), [module.head[0].weight.detach().numpy().T] * 6
    for sampled in rounds:
        bodies = []
        for i in sampled:
            x, y = clients[i]
            if head_steps is None:
                heads[i] = np.linalg.lstsq(x @ b, y, rcond=None)[0]
            for _ in range(head_steps or 0):
                heads[i] = heads[i] - 0.1 / 5 * (x @ b).T @ (x @ b @ heads[i] - y)
            bodies.append(b - 0.1 / 5 * x.T @ (x @ b @ heads[i] - y) @ heads[i].T)
        first, second = np.mean(bodies, 0).T
        second = second - first * (first @ second) / (first @ first)
        b = np.stack([first / np.linalg.norm(first), second / np.linalg.norm(second)], 1)
    assert_close(basis(trainer), b, 1e-12)
    for i, (x, y) in enumerate(clients):
        head = heads[i] if head_steps else np.linalg.lstsq(x @ b, y, rcond=None)[0]
        assert_close(regressor(trainer, str(i)), (b @ head)[:, 0], 1e-12)


@pytest.mark.parametrize(
    ("init", "train_samples", "at_200", "at_500"),
    [
        ("moments", 1000, 7e-6, 9e-13),
        ("moments", 5, 2e-4, 3e-9),
        ("random", 1000, 3e-2, 3e-7),
        ("random", 5, 3e-2, 3e-7),
    ],
)
def test_the_representation_is_recovered(init, train_samples, at_200, at_500):
    """A client with 1,000 samples stands for one that draws fresh batches.

    The bounds are the largest distances of five runs of a NumPy loop. How long a random start takes to get going
    varies widely with the seed, so both kinds of data have the looser of that start's two bounds.
    """
    data = problem(101, train_samples, new_clients=["100"])
    trainer = fit(LinearFedRep(init=init), 500, module := model(), data, participation=0.1)
    distances = [row["principal_angle_distance"] for row in trainer.history]
    assert distances[199] <= at_200
    assert distances[499] <= at_500
    trainer.adapt(module, data, samples=2, verbose=False)
    for client in ("0", "100"):
        assert_close(regressor(trainer, client), data.representation @ data.heads[client], 100 * at_500)


def test_a_single_model_reaches_only_the_mean_regressor():
    data = problem(5, 4000, None)
    found = fit(FedAvg(), 20, Linear(bias=False, lr=0.3).double(), data).global_state_dict()["head.0.weight"][0]
    assert_close(found, data.representation @ sum(data.heads.values()) / 5, 0.04)


@pytest.mark.parametrize("init", ["moments", "projected"])
def test_it_starts_at_random_if_nobody_answers(init):
    found = fit(LinearFedRep(init=init), 1, model(), problem(2), dropout_rate=0.999)
    assert_close(basis(found), basis(fit(LinearFedRep(init="random"), 1, model(lr=0), problem(2))), 1e-12)
