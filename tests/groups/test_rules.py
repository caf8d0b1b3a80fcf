"""The algorithms that take unlike models, each against a plain loop over two architectures."""

import pytest
import torch
from torch.nn import functional as F

from plfed import algorithms as a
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


@pytest.mark.parametrize("kind", [a.Local, a.LGFedAvg])
def test_local_and_a_common_head(kind):
    modules = {"a": Net(5), "b": Net(7, 5), "c": Net(5)}
    if kind is a.LGFedAvg:
        modules["b"].head.load_state_dict(modules["a"].head.state_dict())
    for _ in range(ROUNDS):
        for (x, y), m in zip(DATA.values(), modules.values(), strict=True):
            descend(m, lambda: F.cross_entropy(m(x), y))  # noqa: B023
        if kind is a.LGFedAvg:
            average([m.head for m in modules.values()], list(SIZES.values()))
    assert_clients(fit(group(), kind(steps=STEPS)), modules)


def pulled(m, x, y, prototypes, lam):
    """Trains as a client of FedProto does, and returns its means."""

    def loss():
        z = m.body(x)
        target = torch.stack([prototypes.get(label, row.detach()) for label, row in zip(y.tolist(), z, strict=True)])
        return F.cross_entropy(m.head(z), y) + lam * F.mse_loss(z, target)

    descend(m, loss)
    return by_class(m.body(x), y)


def test_fedproto_on_pooled_features():
    (modules, _), prototypes = start(group(features=3), a.FedProto()), {}
    x, inner = DATA["b"][0], Net(7, 5).body
    torch.testing.assert_close(
        modules["b"].body(x), torch.stack([inner(x)[:, i:j].mean(1) for i, j in ((0, 2), (1, 4), (3, 5))], 1)
    )
    for _ in range(ROUNDS):
        prototypes = mean_by_class([pulled(m, *DATA[client], prototypes, 1) for client, m in modules.items()])
    assert_clients(fit(group(features=3), a.FedProto(steps=STEPS)), modules)


def test_fedgh():
    modules = {"a": Net(5), "b": Net(7, 5), "c": Net(5)}
    head = Net(5).head
    for _ in range(ROUNDS):
        for m in modules.values():
            m.head.load_state_dict(head.state_dict())
        pairs = [pair for client, m in modules.items() for pair in pulled(m, *DATA[client], {}, 0).items()]
        head.zero_grad()
        F.cross_entropy(head(torch.stack([z for _, z in pairs])), torch.tensor([c for c, _ in pairs])).backward()
        torch.optim.SGD(head.parameters(), lr=0.5).step()
    for m in modules.values():
        m.head.load_state_dict(head.state_dict())
    assert_clients(fit(group(), a.FedGH(0.5, steps=STEPS)), modules)


def kl(teacher, student):
    return F.kl_div(student.log_softmax(1), teacher.softmax(1), reduction="batchmean")


def test_fml_with_a_small_shared_model():
    def loss(m, x, y):
        v, w = m.head(x), m.body(x)
        return (
            0.3 * F.cross_entropy(v, y)
            + 0.7 * kl(w.detach(), v)
            + 0.6 * F.cross_entropy(w, y)
            + 0.4 * kl(v.detach(), w)
        )

    modules, _ = start(group(shared=Net(2)), a.FML())
    for _ in range(ROUNDS):
        for client, m in modules.items():
            descend(m, lambda: loss(m, *DATA[client]))  # noqa: B023
        average([m.body for m in modules.values()], [1, 1, 1])
    trainer = fit(group(shared=Net(2)), a.FML(0.3, 0.6, steps=STEPS))
    assert_clients(trainer, modules)
    torch.testing.assert_close(
        trainer.predict("b", torch.utils.data.TensorDataset(DATA["b"][0])), modules["b"].head(DATA["b"][0])
    )
    assert trainer.history[-1]["bytes_up"] == 3 * 8 * (4 * 2 + 2 + 2 * 3 + 3)
