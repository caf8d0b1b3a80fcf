"""The algorithms that mix, choose or generate models, against loops in plain PyTorch and values worked out by hand."""
# ruff: noqa: B023 (each loss is used within the turn of the loop that defines it)

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule
from plfed import algorithms as a
from plfed.algorithms.cfl import halves
from plfed.algorithms.fedamp import mixtures
from plfed.algorithms.fedpac import head_shares
from plfed.algorithms.knn_per import NearestNeighbours
from tests.algorithms.networks import SGD, Network, mean, train
from tests.algorithms.plain import (
    DATA,
    ROUNDS,
    SIZES,
    START,
    STEPS,
    assert_clients,
    assert_close,
    class_means,
    descend,
    network,
    part,
    predictions,
    run,
    trained,
    vector,
    with_vector,
)
from tests.algorithms.quadratics import Quadratic, fit, personal


def points(*targets):
    """Clients with the losses ½(v − t)², whichever of their samples is drawn."""
    ones = torch.ones(5, 1, dtype=torch.float64)
    return FederatedDataModule.from_clients({str(k): TensorDataset(ones, t * ones) for k, t in enumerate(targets)})


def starting(algorithm, key):
    """What the server of ``algorithm`` holds before the first round."""
    return run(algorithm, rounds=0)._simulation.server.state[key]


def test_fedala():
    def blend(client, w):
        x, y = DATA[client]
        z, v, losses = network(w).body(x).detach(), own[client], []
        weights = dict(blends[client])
        for _ in range(40 if visits == 1 else 1):
            u = {key: (v[key] + weights[key] * (w[key] - v[key])).requires_grad_() for key in weights}
            losses.append(F.cross_entropy(F.linear(z, u["head.weight"], u["head.bias"]), y))
            losses[-1].backward()
            weights = {key: (weights[key] - 30 * u[key].grad * (w[key] - v[key])).clamp(0, 1) for key in weights}
            if len(losses) > 10 and np.std([loss.item() for loss in losses[-10:]]) < 0.1:
                break
        return weights, w | {key: v[key] + weights[key] * (w[key] - v[key]) for key in weights}

    w, own = START, {}
    blends = {client: {key: torch.ones_like(value) for key, value in part(START, "head").items()} for client in DATA}
    for visits in range(ROUNDS):
        for client in DATA:
            blends[client], start = blend(client, w) if visits else (blends[client], w)
            own[client] = trained(start, client)
        w = mean(list(own.values()), SIZES)
    visits = ROUNDS
    assert min(weights["head.weight"].min() for weights in blends.values()) < 0.5
    assert_clients(run(a.FedALA(30, 1, 40, steps=STEPS)), {client: blend(client, w)[1] for client in DATA})


def test_fedamp():
    v = dict.fromkeys(DATA, START)
    for _ in range(ROUNDS):
        u = {}
        for client, own in v.items():
            xi = {
                j: 0.3 / 2 * math.exp(-float((vector(own) - vector(v[j])).square().sum()) / 2) for j in v if j != client
            }
            u[client] = (1 - sum(xi.values())) * vector(own) + sum(share * vector(v[j]) for j, share in xi.items())
        v = {k: train(v[k], DATA[k], STEPS, pull=0.6 / 0.3, anchor=with_vector(START, u[k])) for k in v}
    assert_clients(run(a.FedAMP(0.6, 0.3, 2, steps=STEPS)), v)


def test_fedamps_mixtures():
    v = torch.tensor([[0.0], [1], [3]])
    assert_close(mixtures(v, v, 0.5, 1, range(3)).flatten(), torch.tensor([0.184125, 0.834376, 2.981499]), 1e-6)
    assert_close(mixtures(v[:2], v[:2], 100, 1, range(2)), v[:2].flip(0), 1e-6)  # No share may be negative.


def test_fedpac():
    def simplex_minimum(q):
        found = minimize(
            lambda s: s @ q @ s,
            np.ones(3) / 3,
            jac=lambda s: 2 * q @ s,
            method="SLSQP",
            bounds=[(0, 1)] * 3,
            constraints={"type": "eq", "fun": lambda s: s.sum() - 1},
            tol=1e-16,
        ).x
        return found * (found >= 1e-3)

    body, heads, prototypes = part(START, "body"), dict.fromkeys(DATA, part(START, "head")), {}
    for _ in range(ROUNDS):
        states, h, variance = {}, {}, {}
        for client, (x, y) in DATA.items():
            module = network(body, heads[client])
            z = module.body(x).detach()
            h[client] = torch.cat([z[y == label].sum(0) / len(y) for label in range(3)])
            variance[client] = (z.square().sum() / len(y) - h[client].square().sum()) / len(y)
            descend(module, lambda m: F.cross_entropy(m.head(z), y), 1, [*module.head.parameters()], {"lr": 0.2})

            def loss(module):
                z = module.body(x)
                pull = F.mse_loss(z, torch.stack([prototypes[int(label)] for label in y])) if prototypes else 0
                return F.cross_entropy(module.head(z), y) + 0.7 * pull

            states[client] = descend(module, loss, parameters=[*module.body.parameters()])
        body = mean([part(state, "body") for state in states.values()], SIZES)
        features = torch.cat([network(states[client]).body(x).detach() for client, (x, _) in DATA.items()])
        labels = torch.cat([y for _, y in DATA.values()])
        prototypes = {label: features[labels == label].mean(0) for label in range(3)}
        for k in DATA:
            q = [[(i == j) * variance[i] + (h[k] - h[i]) @ (h[k] - h[j]) for j in DATA] for i in DATA]
            heads[k] = mean([part(state, "head") for state in states.values()], simplex_minimum(np.array(q)))
    found = dict(run(a.FedPAC(0.7, 0.2, steps=STEPS)).client_state_dicts())
    assert_close(found, {client: body | head for client, head in heads.items()}, 1e-6)


@pytest.mark.parametrize(
    ("variances", "moments", "first_row"),
    [
        ((1, 3), (5, 5), (0.75, 0.25)),
        ((1, 1), (0, 2**0.5), (0.75, 0.25)),
        ((0, 1), (0, 1), (1, 0)),
        ((1, 1), (0, 50), (1, 0)),
    ],
)
def test_fedpacs_shares(variances, moments, first_row):
    assert head_shares(torch.tensor(variances), torch.tensor(moments).view(2, 1, 1))[0].tolist() == pytest.approx(
        first_row, abs=1e-6
    )


def test_fedfomo():
    """Each client is sent both other models, so that the random picks only change their order."""
    targets = np.array([2, 2.5, -3])
    v, b = np.zeros(3), np.zeros(3)
    for _ in range(4):
        gains = ((b - targets)[:, None] ** 2 - (v - targets[:, None]) ** 2) / 2
        scores = np.maximum(gains / (abs(v - b[:, None]) + 1e-5), 0)
        b = np.array([row @ v / row.sum() if row.any() else own for row, own in zip(scores, v, strict=True)])
        v = b - 0.3 * (b - targets)
    assert personal(fit(a.FedFomo(), 4, Quadratic(0.3, [0]), points(*targets))).flatten() == pytest.approx(v, abs=1e-12)


def test_fedfomo_comes_to_send_each_client_the_model_of_its_like():
    algorithm = a.FedFomo(models=1)
    server = fit(algorithm, 8, Quadratic(0.1, [0]), points(5, -5, 5.1, -5.1))._simulation.server
    assert algorithm.aggregator.choose(server, range(4)) == [[2], [3], [0], [1]]


def test_knn_per():
    trainer = run(a.KNNPer(4, 0.6, 0.05, steps=STEPS))
    module = network(run(a.FedAvg(steps=STEPS)).global_state_dict())
    for client, (x, y) in DATA.items():
        expected = 0.4 * module(x).softmax(1)
        for row, z in enumerate(features := module.body(x)):
            nearest = sorted(zip((features - z).square().sum(1).tolist(), y.tolist(), strict=True))[:4]
            kernels = [math.exp(-distance / (5 * 0.05)) for distance, _ in nearest]
            for kernel, (_, label) in zip(kernels, nearest, strict=True):
                expected[row, label] += 0.6 * kernel / sum(kernels)
        assert_close(predictions(trainer, client).exp(), expected)


def test_knn_pers_mixture():
    rule = NearestNeighbours(torch.tensor([[1.0], [2]]), torch.tensor([0, 1]), 5, 1, 0.5)
    chances = rule(a.ModelPass(torch.zeros(1, 1), torch.tensor([[0.2, 0.8]]).log(), None)).exp()
    assert chances[0, 0] == pytest.approx(0.576287, abs=1e-6)


def test_knn_per_does_not_choose_its_weight_on_samples_that_are_in_the_store():
    """The labels are random, so a nearest neighbour is right only where it is the sample itself."""
    x = torch.randn(200, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    data = FederatedDataModule.from_clients({"a": TensorDataset(x, torch.arange(200) % 3)})
    state = fit(a.KNNPer(1), 1, network(), data).client_state_dict("a")
    assert state["prediction_rule/NearestNeighbours/lam"] <= 0.3
    assert len(state["prediction_rule/NearestNeighbours/labels"]) == 200


def test_pfedhn():
    def algorithm():
        return a.PFedHN(0.3, [4, 3], 2, steps=STEPS)

    hyper = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 3), nn.Linear(3, len(vector(START)))).double()
    hyper.load_state_dict(dict(zip(hyper.state_dict(), starting(algorithm(), "network"), strict=True)))
    embeddings, own = nn.Parameter(starting(algorithm(), "embeddings")), dict.fromkeys(DATA, START)
    assert_close(hyper(embeddings), vector(START).expand(3, -1), 0)
    optimizer = torch.optim.SGD([embeddings, *hyper.parameters()], lr=0.3, momentum=0.9, weight_decay=1e-3)
    for _ in range(ROUNDS):
        optimizer.zero_grad()
        for client, embedding in zip(DATA, embeddings, strict=True):
            theta = hyper(embedding)
            own[client] = trained(with_vector(own[client], theta.detach()), client)
            ((theta - vector(own[client])).square().sum() / 2 / 3).backward(retain_graph=True)
        optimizer.step()
    assert_clients(
        run(algorithm()),
        {k: with_vector(own[k], theta) for k, theta in zip(DATA, hyper(embeddings).detach(), strict=True)},
    )


@pytest.mark.parametrize(
    ("generate", "options", "other"),
    [
        (lambda network, e: e, {"clients_per_round": 1}, a.Local(steps=2, everyone=False)),
        (lambda network, e: network[-1].expand(len(e), -1), {}, a.FedAvg(steps=2, reducer=a.Mean("uniform"))),
    ],
)
def test_pfedhn_with_a_trivial_network(generate, options, other):
    algorithm = a.PFedHN(hidden=[], embedding_size=2, steps=2, server_optimizer=lambda p: torch.optim.SGD(p, lr=1))
    server, draw = algorithm.aggregator, algorithm.aggregator.initial_state
    server.generate, server.initial_state = generate, lambda s: draw(s) | {"embeddings": torch.zeros(3, 2).double()}
    assert personal(fit(algorithm, 9, **options)) == pytest.approx(personal(fit(other, 9, **options)), abs=1e-12)


def test_ifca():
    def best(client):
        return int(np.argmin([F.cross_entropy(network(m)(DATA[client][0]), DATA[client][1]).item() for m in models]))

    drawn = starting(a.IFCA(5), "models")
    models = [drawn[j].named() for j in range(5)]
    assert all(not torch.equal(m["head.bias"], n["head.bias"]) for m, n in itertools.combinations(models, 2))
    for _ in range(ROUNDS):
        returns = [[trained(models[j], client) for client in DATA if best(client) == j] for j in range(5)]
        models = [mean(own, [1] * len(own)) if own else model for own, model in zip(returns, models, strict=True)]
    trainer = run(a.IFCA(5, steps=STEPS))
    assert_clients(trainer, {client: models[best(client)] for client in DATA})
    assert [trainer.history[-1][f"cluster_{j}_size"] for j in range(5)] == [len(own) for own in returns]


def test_ifca_finds_the_centres_of_two_groups(monkeypatch):
    monkeypatch.setattr(a.Server, "draw_weights", lambda server, *_: server.initial - 1)
    trainer = fit(a.IFCA(2, steps=10), 6, Quadratic(0.5, [0.5]), points(-2, -1, 1, 2))
    assert personal(trainer).flatten() == pytest.approx([-1.5, -1.5, 1.5, 1.5], abs=2e-3)


def test_cfl_splits_twice_and_keeps_who_is_who():
    """One step of size 1 reaches a client's target, so each Δ is the way from its cluster's mean to that."""
    targets = [11, -20, 9, -21, 31, 29]
    found = [fit(a.CFL(1e-6, 5, 1), rounds, Quadratic(1, [0]), points(*targets)) for rounds in (1, 2, 3, 4)]
    expected = [[6.5] * 6, [20, -20.5, 20, -20.5, 20, 20], *[[10, -20.5, 10, -20.5, 30, 30]] * 2]
    assert np.stack([personal(trainer).flatten() for trainer in found]) == pytest.approx(np.array(expected))
    assert [row["clusters"] for row in found[-1].history] == [1, 2, 3, 3]
    assert halves(torch.tensor([[2, 0], [2, 0.2], [-2, 0], [-2, -0.2]])) == [False, False, True, True]


def test_fedem():
    models = [starting(a.FedEM(), f"component_{j}").named() for j in range(3)]
    shares = dict.fromkeys(DATA, torch.ones(3).double() / 3)
    for _ in range(ROUNDS):
        returns = [[], [], []]
        for client, (x, y) in DATA.items():
            likelihoods = torch.stack([network(m)(x).softmax(1)[range(len(y)), y] for m in models], 1).detach()
            q = F.normalize(likelihoods * shares[client], p=1)
            shares[client] = q.mean(0)
            for j, own in enumerate(returns):
                own.append(
                    descend(network(models[j]), lambda m: (q[:, j] * F.cross_entropy(m(x), y, reduction="none")).mean())
                )
        models = [mean(own, SIZES) for own in returns]
    trainer = run(a.FedEM(steps=STEPS))
    for client, (x, _) in DATA.items():
        expected = sum(share * network(m)(x).softmax(1) for share, m in zip(shares[client], models, strict=True))
        assert_close(predictions(trainer, client).exp(), expected)


def test_fedgh():
    """The clients hold fewer than ten classes between them, which make one batch."""
    head, own = part(START, "head"), dict.fromkeys(DATA, START)
    for _ in range(ROUNDS):
        own = {client: trained(state | head, client) for client, state in own.items()}
        labels, means = zip(*(pair for k in DATA for pair in class_means(own[k], k).items()), strict=True)
        loss = lambda m: F.cross_entropy(m.head(torch.stack(means)), torch.tensor(labels))  # noqa: E731
        head = part(descend(network(head), loss, 1, sgd={"lr": 0.4}), "head")
    assert_clients(run(a.FedGH(0.4, steps=STEPS)), {client: state | head for client, state in own.items()})


def test_fednova():
    w, steps, shares = START, {"a": 3, "b": 1, "c": 2}, [size / sum(SIZES) for size in SIZES]
    norms = {"a": 4.25, "b": 1, "c": 2.5}  # With momentum 0.5.
    for _ in range(ROUNDS):
        states = {client: trained(w, client, count) for client, count in steps.items()}
        direction = sum(p * (vector(w) - vector(states[k])) / norms[k] for p, k in zip(shares, DATA, strict=True))
        w = with_vector(mean(list(states.values()), SIZES), vector(w) - np.dot(shares, [*norms.values()]) * direction)
    assert_clients(run(a.FedNova(steps=steps)), dict.fromkeys(DATA, w))


@pytest.mark.parametrize("weighting", ["uniform", "samples"])
def test_qfedavg(weighting):
    w, q, lr, counts = START, 2.5, SGD["lr"], SIZES if weighting == "samples" else [1, 1, 1]
    for _ in range(ROUNDS):
        states, above, below = [trained(w, client, sgd={"lr": lr}) for client in DATA], 0, 0
        for state, (x, y), count in zip(states, DATA.values(), counts, strict=True):
            f, d = F.cross_entropy(network(w)(x), y).item() + 1e-10, (vector(w) - vector(state)) / lr
            above, below = above + count * f**q * d, below + count * (q * f ** (q - 1) * d @ d + f**q / lr)
        w = with_vector(mean(states, counts), vector(w) - above / below)
    assert_clients(run(a.QFedAvg(q, weighting, steps=STEPS), Network(sgd={"lr": lr})), dict.fromkeys(DATA, w))
