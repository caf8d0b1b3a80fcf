from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

from plfed import Cohort
from plfed.algorithms import FedCR
from plfed.algorithms.fedcr import gaussian_kl
from plfed.data import Digits
from plfed.models import MLP, GaussianModel
from tests.algorithms.networks import assert_same, mean, samples, whole_batches
from tests.algorithms.quadratics import assert_close, fit, server_state, watched

FLOOR = 1e-3


def gaussian_model(inputs, width, classes, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return GaussianModel(nn.Identity(), width, inputs, classes, **options).double()


def test_the_divergence_has_the_global_gaussian_first():
    server, local = torch.tensor([[[0, 1], [1, 0.25]], [[1, 0], [4, 1]]], dtype=torch.float64)
    assert_close([gaussian_kl(*server, *local), gaussian_kl(*local, *server)], [1.2612943611, 4.1137056389])


@pytest.mark.parametrize(("product", "local", "server"), [("plain", 0.25, (1.2, 0.2)), ("geometric", 0.5, (1, 1 / 3))])
def test_the_product_of_two_experts(product, local, server):
    model, algorithm, sent = gaussian_model(2, 1, 2, lr=0), FedCR(product=product), {}
    model.body[-1].load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    means, deviations = torch.tensor([[0, 2], [1, 3**-0.5]], dtype=torch.float64)
    inputs = torch.stack([means, (deviations - FLOOR).expm1().log()], 1)
    update = algorithm.callback.local_update
    algorithm.callback.local_update = lambda cohort, message: sent.update(update(cohort, message)) or sent
    trainer = fit(algorithm, 1, model, whole_batches({"a": (inputs, torch.tensor([1, 1]))}))
    precision, weighted = sent["precision"][0, 1], sent["weighted"][0, 1]
    assert_close([weighted / precision, 1 / precision], [[1.5], [local]])
    assert_close(server_state(trainer, "mean"), [[0], [server[0]]])
    assert_close(server_state(trainer, "variance"), [[1], [server[1]]])


@pytest.mark.parametrize("product", ["plain", "geometric"])
def test_whole_rounds_with_sampled_clients(product, monkeypatch):
    """The draws are the same for every sample, so that the order within a batch does not matter."""
    draws = torch.tensor([[[0.3, -1.0]], [[-0.7, 0.2]], [[1.5, 0.9]]], dtype=torch.float64)
    monkeypatch.setattr(Cohort, "noise", lambda self, shape, purpose, batch: draws.expand(len(batch), *shape))
    tensors = {k: (x, y % 2 + shift) for shift, (k, (x, y)) in enumerate(samples(classes=4).items())}
    model = gaussian_model(4, 2, 4, lr=0.1, momentum=0.5)
    rounds = watched(algorithm := FedCR(kl_weight=0.005, samples=3, product=product, epochs=2))
    trainer = fit(algorithm, 4, model, whole_batches(tensors), participation=2 / 3)

    networks = [deepcopy(model) for _ in tensors]
    centre, variance = torch.zeros(4, 2).double(), torch.ones(4, 2).double()
    for sampled in rounds:
        experts = {}
        for k in sampled:
            network, (x, y) = networks[k], list(tensors.values())[k]
            optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.5)
            for _ in range(2):
                optimizer.zero_grad()
                mu, sigma = network.body(x)[:, :2], F.softplus(network.body(x)[:, 2:]) + FLOOR
                logits = [(mu + sigma * draw) @ network.head.weight.T + network.head.bias for draw in draws]
                kl = kl_divergence(Normal(centre[y], variance[y].sqrt()), Normal(mu, sigma)).sum(1).mean()
                (sum(F.cross_entropy(each, y) for each in logits) / 3 + 0.005 * kl).backward()
                optimizer.step()
            for c in y.unique().tolist():
                own, spread = mu[y == c].detach(), sigma[y == c].detach() ** 2
                total, count = (1 / spread).sum(0), len(own) if product == "geometric" else 1
                experts.setdefault(c, []).append(((own / spread).sum(0) / total, count / total))
        for c, pairs in experts.items():
            variance[c] = 1 / (1 + sum(1 / v for _, v in pairs))
            centre[c] = variance[c] * sum(m / v for m, v in pairs)
        body = mean([networks[k].body.state_dict() for k in sampled], [1, 1])
        for network in networks:
            network.body.load_state_dict(body)
    assert_close(server_state(trainer, "mean"), centre, 1e-12)
    assert_close(server_state(trainer, "variance"), variance, 1e-12)
    assert_same(trainer.client_state_dicts(), {k: n.state_dict() for k, n in zip(tensors, networks, strict=True)})


def test_a_new_client_fits_a_head_on_the_mean_features():
    model, data = gaussian_model(4, 2, 3), whole_batches(samples(), new_clients=["b"])
    trainer = fit(FedCR(), 2, model, data)
    scores = trainer.adapt(model, data, verbose=False)
    expected, (x, y) = deepcopy(model), samples()["b"]
    expected.load_state_dict(trainer.global_state_dict(), strict=False)
    optimizer = torch.optim.SGD(expected.head.parameters(), lr=0.05)
    for _ in range(10):
        optimizer.zero_grad()
        F.cross_entropy(F.linear(expected.body(x)[:, :2], *expected.head.parameters()), y).backward()
        optimizer.step()
    assert_same(trainer.client_state_dict("b"), expected.state_dict())
    assert 0 < scores["new/personal/calibration_error"] < 1


def test_sampled_predictions_scatter_around_that_of_the_mean():
    exact, sampled = (gaussian_model(4, 2, 3, prediction_samples=count).eval() for count in (0, 16))
    x = torch.ones(4000, 4).double()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        spread = (exact.head.weight * exact.encode(x[:1])[1]).norm(dim=1) / 4
        errors = (sampled(x) - exact(x)) / spread
    assert_close(errors.mean(0), 0, 0.06)
    assert_close(errors.std(0), 1, 0.05)


@pytest.mark.parametrize("body", [lambda: None, lambda: MLP([8]), lambda: nn.Conv2d(1, 2, 3)])
def test_the_model_wraps_any_body_and_keeps_float64(body):
    model = GaussianModel(body(), width=3).double()
    model.build(Digits().info)
    x = torch.ones(5, 1, 8, 8).double()
    assert [tuple(t.shape) for t in (model(x), *model.encode(x))] == [(5, 10), (5, 3), (5, 3)]
    assert {key.split(".")[0] for key in model.state_dict()} == {"body", "head"}
