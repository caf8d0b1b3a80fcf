"""A small network with BatchNorm, and plain PyTorch training to compare with."""

from copy import deepcopy

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule

SGD = {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.01}
SIZES = {"a": 6, "b": 9, "c": 15}


class Network(ClientModule):
    def __init__(self, classes=3, sgd=SGD):
        super().__init__()
        self.sgd = sgd
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.body = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh())
            self.head = nn.Linear(5, classes)
        self.double()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), **self.sgd)


def samples(sizes=SIZES, classes=3):
    generator = torch.Generator().manual_seed(1)
    return {
        client: (
            torch.randn(size, 4, generator=generator, dtype=torch.float64) + shift,
            torch.randint(classes, (size,), generator=generator),
        )
        for shift, (client, size) in enumerate(sizes.items())
    }


def whole_batches(tensors, **options):
    clients = {client: TensorDataset(*pair) for client, pair in tensors.items()}
    return FederatedDataModule.from_clients(clients, test=clients, batch_size=None, **options)


def train(state, pair, steps, part="", pull=0, anchor=None):
    """``state`` after full-batch steps of a new optimizer on ``part``, with the rest in eval mode."""
    network = Network().eval()
    network.load_state_dict(state)
    trained = network.get_submodule(part).train()
    optimizer = torch.optim.SGD(trained.parameters(), **SGD)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(network(pair[0]), pair[1])
        if pull:
            loss += pull / 2 * sum((p - anchor[name]).square().sum() for name, p in network.named_parameters())
        loss.backward()
        optimizer.step()
    return deepcopy(network.state_dict())


def mean(states, weights):
    total = {key: sum(w * s[key].double() for s, w in zip(states, weights, strict=True)) for key in states[0]}
    means = {key: value / sum(weights) for key, value in total.items()}
    return {key: value.round().long() if "num_batches" in key else value for key, value in means.items()}


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=1e-12)
