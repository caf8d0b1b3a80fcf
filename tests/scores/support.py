"""Models whose outputs are known, and runs that only score."""

import csv

import torch
from torch import nn

from plfed import ClientModule, FederatedDataModule
from plfed.algorithms import FedAvg
from tests.engine.support import fit


class Echo(ClientModule):
    """Its output is its input, passed through ``finish``."""

    def __init__(self, width, metrics=None, loss=None, finish=None):
        super().__init__()
        self.body, self.head = nn.Identity(), nn.Linear(width, width).double()
        self.head.weight.data, self.head.bias.data = torch.eye(width).double(), torch.zeros(width).double()
        self._metrics, self._loss, self._finish = metrics, loss, finish

    def forward(self, inputs):
        return self.head(inputs) if self._finish is None else self._finish(self.head(inputs))

    def loss(self, output, target):
        return super().loss(output, target) if self._loss is None else self._loss(output, target)

    def configure_metrics(self):
        return super().configure_metrics() if self._metrics is None else self._metrics


def untrained(model, sites, algorithm=FedAvg, eval_batch_size=4, collate_fn=None, **options):
    data = FederatedDataModule.from_clients(sites, test=sites, eval_batch_size=eval_batch_size, collate_fn=collate_fn)
    return fit(model, data, algorithm(), 0, **options)


def scored(trainer, kind="personal"):
    """The summary and each client's row of ``clients.csv``, by the scores' short names."""
    prefix, overall = f"test/{kind}/", trainer.test(verbose=False)
    others = sorted(trainer.run_dir.glob("scores/*-other-*"))  # Where scores go that differ from the stored ones.
    with ([trainer.run_dir, *others][-1] / "clients.csv").open() as file:
        rows = {row["client"]: short(row, prefix) for row in csv.DictReader(file)}
    return short(overall, prefix), rows


def short(scores, prefix):
    return {key.removeprefix(prefix): float(v) for key, v in scores.items() if key.startswith(prefix) and v != ""}
