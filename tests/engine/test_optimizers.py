"""Clients train exactly as the module's own optimizer and schedule would train them."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn, optim

from plfed.algorithms import FedAvg, Local
from tests.engine.support import Net, assert_close, by_hand, datasets, federation, fit, models

SIZES = (4, 9, 9)


def two_groups(params):
    params = list(params)
    return optim.SGD(
        [{"params": params[:2], "lr": 0.3, "weight_decay": 0.1}, {"params": params[2:3]}], lr=0.02, momentum=0.9
    )


OPTIMIZERS = {
    "decay": partial(optim.SGD, lr=0.1, weight_decay=0.1),
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "groups": two_groups,
    "adamw": partial(optim.AdamW, lr=0.01),
    "adagrad": partial(optim.Adagrad, lr=0.01),
    "adafactor": partial(optim.Adafactor, lr=0.01),
    "lbfgs": partial(optim.LBFGS, lr=0.1, max_iter=2),
}


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("executor", ["loop", "auto"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_fresh_at_each_visit_or_kept(name, executor, keep):
    model, data = Net(optimizer=OPTIMIZERS[name]), federation(SIZES, batch_size=None)
    trainer = fit(model, data, Local(steps=3), executor=executor, keep_optimizer_state=keep)
    expected = {client: dict(by_hand(model, own, 3, visits=2, keep=keep)) for client, own in datasets(SIZES).items()}
    assert_close(models(trainer), expected, 1e-9)


@pytest.mark.parametrize("executor", ["loop", "batched"])
def test_a_clients_update_is_the_same_whoever_ran_before_it(executor):
    model, clients = Net(optimizer=OPTIMIZERS["adamw"]), datasets((20, 7))
    both, alone = (
        fit(model, federation().from_clients(own, batch_size=3), Local(), executor=executor)
        for own in (clients, {"c1": clients["c1"]})
    )
    assert_close(both.client_state_dict("c1"), alone.client_state_dict("c1"))


@pytest.mark.parametrize("executor", ["loop", "batched"])
def test_each_clients_gradient_is_clipped_by_its_own_norm(executor):
    model = Net()
    trainer = fit(
        model, federation(SIZES, batch_size=None), Local(steps=2), 1, executor=executor, gradient_clip_val=0.05
    )
    assert_close(models(trainer), {c: dict(by_hand(model, own, 2, clip=0.05)) for c, own in datasets(SIZES).items()})


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam])
@pytest.mark.parametrize(
    "form",
    [
        lambda optimizer, scheduler: ([optimizer], [scheduler]),
        lambda optimizer, scheduler: {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler}},
    ],
)
def test_the_schedule_advances_once_a_round(form, kind):
    def scheduled(params):
        optimizer = kind(params, lr=0.1)
        return form(optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.5))

    model = Net(optimizer=scheduled)
    expected = deepcopy(model)
    for lr in (0.1, 0.05, 0.025):
        expected.optimizer = partial(kind, lr=lr)
        expected.load_state_dict(by_hand(expected, datasets(SIZES)["c1"], 2))
    trainer = fit(model, federation(SIZES, batch_size=None), Local(steps=2), 3)
    assert_close(trainer.client_state_dict("c1"), dict(expected.state_dict()))


@pytest.mark.parametrize("executor", ["auto", "batched"])
def test_a_convolutional_network_trains_as_in_plain_pytorch(executor):
    body = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 6))
    model, shape = Net(body, optimizer=OPTIMIZERS["momentum"]), (2, 6, 6)
    trainer = fit(model, federation(SIZES, shape, batch_size=None), Local(steps=3), 1, executor=executor)
    assert_close(models(trainer), {c: dict(by_hand(model, own, 3)) for c, own in datasets(SIZES, shape).items()})


def test_a_schedule_cannot_follow_test_scores():
    def plateau(params):
        optimizer = optim.SGD(params, lr=0.1)
        scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "test/personal/loss"}

    with pytest.raises(ValueError, match=r"monitors 'test/personal/loss'.*train/loss"):
        fit(Net(optimizer=plateau), federation(), FedAvg(), test_last_n_rounds=2)


def test_two_optimizers_are_refused():
    model = Net(optimizer=lambda params: [optim.SGD([param], lr=0.1) for param in params])
    with pytest.raises(ValueError, match="4 optimizers"):
        fit(model, federation(), FedAvg())


def test_fit_leaves_the_module_and_the_global_generator_as_they_were():
    model = Net(optimizer=OPTIMIZERS["adamw"]).eval()
    params, before, rng = list(model.parameters()), deepcopy(model.state_dict()), torch.get_rng_state()
    fit(model, federation(), FedAvg()).test(verbose=False)
    assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
    assert_close(model.state_dict(), before, 0)
    assert not model.body.training
    assert torch.equal(torch.get_rng_state(), rng)
