"""Small modules and federations, and plain PyTorch training to compare with."""

import json
from copy import deepcopy

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule, FederatedTrainer


class Net(ClientModule):
    def __init__(self, body=None, head=None, optimizer=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.ReLU()) if body is None else body
        self.head = nn.Linear(6, 3) if head is None else head
        self.optimizer = optimizer or (lambda params: torch.optim.SGD(params, lr=0.1))
        self.double()

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def normed():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh())


def convolutional():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 6))


def datasets(sizes=(3, 8, 8, 13, 21), shape=(4,), seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"c{client}": TensorDataset(
            torch.randn(size, *shape, generator=generator, dtype=torch.float64),
            torch.randint(3, (size,), generator=generator),
        )
        for client, size in enumerate(sizes)
    }


def federation(sizes=(3, 8, 8, 13, 21), shape=(4,), batch_size=5, **options):
    test = datasets([7] * len(sizes), shape, seed=1)
    return FederatedDataModule.from_clients(datasets(sizes, shape), test=test, batch_size=batch_size, **options)


def fit(model, data, algorithm, rounds=2, **options):
    options = {"accelerator": "cpu", "enable_progress_bar": False, "enable_checkpointing": False} | options
    trainer = FederatedTrainer(rounds, **options)
    trainer.fit(model, data, algorithm)
    return trainer


def models(trainer):
    return dict(trainer.client_state_dicts())


def summary(trainer):
    return json.loads((trainer.run_dir / "summary.json").read_text())


def by_hand(model, dataset, steps, visits=1, keep=True, clip=None):
    """The state after ``visits`` of ``steps`` full-batch steps with the module's own optimizer."""
    model, (inputs, labels) = deepcopy(model).train(), dataset.tensors
    optimizer = model.configure_optimizers()

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        return loss

    for _ in range(visits):
        optimizer = optimizer if keep else model.configure_optimizers()
        for _ in range(steps):
            optimizer.step(closure)
    return model.state_dict()


def assert_close(found, expected, tolerance=1e-10):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
