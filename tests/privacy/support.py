"""Federations in which what a round should do can be written down."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule, FederatedTrainer
from plfed.algorithms import Algorithm, Averaging, ClientCallback


class Point(ClientModule):
    """A vector of ``size`` zeros as the head, and a body of two."""

    def __init__(self, size):
        super().__init__()
        self.body, self.head = nn.Linear(2, 1, bias=False).double(), nn.Linear(1, size, bias=False).double()
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


def clients(count, sizes=None):
    def dataset(size):
        return TensorDataset(torch.zeros(size, 2, dtype=torch.float64), torch.zeros(size, dtype=torch.long))

    return FederatedDataModule.from_clients({str(k): dataset(sizes[k] if sizes else 1) for k in range(count)})


class Pushing(ClientCallback):
    """Client k's update is row k of ``updates``; or of ``updates[round - 1]``, if there is a table for each round."""

    privacy_levels = ("client",)

    def __init__(self, updates):
        self.updates, self.seen = torch.as_tensor(updates, dtype=torch.float64), {}

    def local_update(self, cohort, message):
        rows = [int(client) for client in cohort.ids]
        self.seen.setdefault(cohort.round, []).extend(rows)
        updates = self.updates if self.updates.dim() == 2 else self.updates[cohort.round - 1]
        return {"model": message["model"] + updates[rows]}


def push(updates, rounds=1, aggregator=None, sizes=None, ckpt_path=None, **options):
    """Run ``Pushing`` clients from w = 0."""
    client = Pushing(updates)
    count, size = client.updates.shape[-2:]
    trainer = FederatedTrainer(rounds, accelerator="cpu", barebones="run_dir" not in options, **options)
    trainer.fit(Point(size), clients(count, sizes), Algorithm(client, aggregator or Averaging("head")), ckpt_path)
    return trainer


def point(trainer):
    return trainer.global_state_dict()["head.weight"].flatten()


def opacus_epsilon(rate, noise_multiplier, steps, delta=1e-5):
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = [(noise_multiplier, rate, steps)]
    return accountant.get_epsilon(delta)
