"""FD, FedTGP, FedKD and FedMRL, each against a plain loop over two architectures."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from plfed import algorithms as a
from plfed.algorithms.fedproto import widest_gap
from plfed.algorithms.paired import truncated
from plfed.compression import TopK
from plfed.core.weights import Part, Slot, Weights
from plfed.privacy import ClientPrivacy
from tests.groups.support import (
    DATA,
    ROUNDS,
    SIZES,
    STEPS,
    Net,
    assert_clients,
    average,
    by_class,
    descend,
    fit,
    group,
    mean_by_class,
    start,
)
from tests.groups.test_rules import kl, pulled


@pytest.mark.parametrize("distance", ["ce", "mse"])
def test_fd(distance):
    def loss(m, x, y):
        if not teachers:
            return F.cross_entropy(m(x), y)
        target = torch.stack([teachers[label] for label in y.tolist()])
        gap = F.mse_loss(m(x), target) if distance == "mse" else F.cross_entropy(m(x), target.softmax(1))
        return F.cross_entropy(m(x), y) + 0.7 * gap

    modules, teachers = {"a": Net(5), "b": Net(7, 6), "c": Net(5)}, {}
    model = type(group())(deepcopy([modules["a"], modules["b"]]))
    for _ in range(ROUNDS):
        for client, m in modules.items():
            descend(m, lambda: loss(m, *DATA[client]))  # noqa: B023
        teachers = mean_by_class([by_class(m(DATA[c][0]), DATA[c][1]) for c, m in modules.items()])
    assert_clients(fit(model, a.FD(0.7, distance, steps=STEPS)), modules)


def test_the_margin_is_the_widest_gap_to_a_nearest_class():
    assert widest_gap(torch.tensor([[0.0, 0], [3, 4], [3, 10]])) == 6


@pytest.mark.parametrize("most", [100, 0.1])
def test_fedtgp(most):
    (modules, begun), prototypes = start(group(), a.FedTGP()), {}
    network = nn.Sequential(nn.Embedding(3, 5), nn.Linear(5, 5), nn.ReLU(), nn.Linear(5, 5)).double()
    for own, drawn in zip(
        network.parameters(), begun.client_models().simulation.server.state["generator"], strict=True
    ):
        own.data = drawn.clone()
    for _ in range(ROUNDS):
        sent = [pulled(m, *DATA[client], prototypes, 2) for client, m in modules.items()]
        centres = mean_by_class(sent)
        margin = min(most, max(min((z - centres[j]).norm() for j in centres if j != c) for c, z in centres.items()))
        labels, means = (
            torch.tensor([c for own in sent for c in own]),
            torch.stack([z for own in sent for z in own.values()]),
        )
        for _ in range(4):
            network.zero_grad()
            F.cross_entropy(
                -torch.cdist(means, network(torch.arange(3))) - margin * torch.eye(3).double()[labels], labels
            ).backward()
            torch.optim.SGD(network.parameters(), lr=0.1).step()
        prototypes = dict(enumerate(network(torch.arange(3)).detach()))
    trainer = fit(group(), a.FedTGP(2, most, 4, 0.1, steps=STEPS))
    assert_clients(trainer, modules)
    x = DATA["b"][0]
    expected = -torch.cdist(modules["b"].body(x), network(torch.arange(3))).square()
    torch.testing.assert_close(trainer.predict("b", torch.utils.data.TensorDataset(x)), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("share", "kept"), [(0.9, [3, 2, 0]), (0.95, [3, 2, 1]), (1, [3, 2, 1]), (0.5, [3, 0, 0])])
def test_the_singular_values_that_are_kept(share, kept):
    zero = Weights(Part.whole({"w": Slot("w", "param", "body", torch.Size([3, 3]), {})}, None), torch.zeros(9), {})
    found, nbytes = truncated(zero, zero + torch.tensor([3.0, 2, 1]).diag().flatten(), share)
    torch.testing.assert_close(found.params.view(3, 3), torch.tensor(kept).float().diag())
    assert nbytes == 4 * (7 if share == 0.5 else 9)
    assert not truncated(zero, zero + torch.tensor([torch.inf, *[0] * 8]), share)[0].params.isfinite().all()


def cut(old, new, share):
    """The state ``new`` with its matrices' changes cut, and the number of values that describe the changes."""
    state, values = dict(new), 0
    for key, tensor in new.items():
        size = tensor.numel()
        if tensor.dim() == 2:
            u, s, v = np.linalg.svd((tensor - old[key]).numpy())
            k = next(k for k in range(1, len(s) + 1) if (s[:k] ** 2).sum() >= share * (s**2).sum())
            state[key] = old[key] + torch.from_numpy(u[:, :k] @ np.diag(s[:k]) @ v[:k])
            size = min(size, k * (sum(tensor.shape) + 1))
        values += size
    return state, values


def test_fedkd():
    def loss(m, x, y):
        z_v, z_w, v, w = m.head[0](x), m.body[0](x), m.head(x), m.body(x)
        labels = F.cross_entropy(v, y) + F.cross_entropy(w, y)
        return labels + (kl(v, w) + kl(w, v) + 2 * F.mse_loss(z_v, F.linear(z_w, m.head.bridge))) / labels

    modules, _ = start(group(shared=Net(6)), a.FedKD())
    server, traffic, down = deepcopy(modules["a"].body.state_dict()), [], 4 * 6 + 6 + 6 * 3 + 3
    for share in (0.8, 0.89, 0.98):
        for client, m in modules.items():
            descend(m, lambda: loss(m, *DATA[client]))  # noqa: B023
        states, sizes = zip(*(cut(server, m.body.state_dict(), share) for m in modules.values()), strict=True)
        traffic.append((8 * sum(sizes), 8 * 3 * down))
        server, down = cut(server, {key: sum(own[key] for own in states) / 3 for key in server}, share)
        for m in modules.values():
            m.body.load_state_dict(server)
    trainer = fit(group(shared=Net(6)), a.FedKD(0.8, 0.98, 2, steps=STEPS))
    assert_clients(trainer, modules)
    assert [(row["bytes_up"], row["bytes_down"]) for row in trainer.history] == traffic


def test_fedmrl():
    def logits(m, x):
        r = m.head[1](torch.cat([m.head[0].encoder(x), m.body[0](x)], 1))
        return m.head[2](r), m.body[1](r[:, :2])

    modules, _ = start(group(shared=Net(2)), a.FedMRL())
    for _ in range(ROUNDS):
        for (x, y), m in zip(DATA.values(), modules.values(), strict=True):
            descend(m, lambda: sum(F.cross_entropy(own, y) for own in logits(m, x)))  # noqa: B023
        average([m.body for m in modules.values()], list(SIZES.values()))
    assert_clients(trainer := fit(group(shared=Net(2)), a.FedMRL(steps=STEPS)), modules)
    torch.testing.assert_close(trainer.predict("c", torch.utils.data.TensorDataset(x)), logits(m, x)[0])


@pytest.mark.parametrize("kind", [a.FD, a.FedTGP])
def test_privacy_is_refused_with_one_model_too(kind):
    with pytest.raises(ValueError, match=kind.__name__):
        fit(Net(5), kind(), privacy=ClientPrivacy(epsilon=4))


def test_fedkd_is_not_compressed_twice():
    with pytest.raises(ValueError, match="FedKD cannot be used with TopK"):
        fit(group(), a.FedKD(), compression=TopK())
