"""A small federation with everything that a checkpoint must carry: dropout, BatchNorm, momentum and a schedule."""

import csv
import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule, FederatedTrainer
from plfed.callbacks import Callback

SIZES = {"a": 23, "b": 6, "c": 14, "d": 10, "e": 31}


class Net(ClientModule):
    momentum = 0.5

    def __init__(self, width=6, activation=nn.Tanh, lr=0.05, dropout=0.2):
        super().__init__()
        self.lr = lr
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.body = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), activation(), nn.Dropout(dropout))
            self.head = nn.Linear(width, 3)
        self.double()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr, momentum=self.momentum)
        return {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}


def federation(val=True, sizes=SIZES):
    generator = torch.Generator().manual_seed(1)

    def draw(size):
        inputs = torch.randn(size, 4, generator=generator, dtype=torch.float64)
        return TensorDataset(inputs, inputs[:, :3].argmax(1))

    train, validation, test = ({client: draw(size) for client, size in sizes.items()} for _ in range(3))
    return FederatedDataModule.from_clients(train, validation if val else None, test, batch_size=8)


def trainer(max_rounds=3, run_dir="run", **options):
    defaults = {"participation": 0.6, "accelerator": "cpu", "enable_progress_bar": False, "executor": "loop"}
    return FederatedTrainer(max_rounds, run_dir=run_dir, **defaults | options)


def suited(model, algorithm):
    if algorithm.callback.plain_steps:
        model.momentum = 0
    return model


def fit(algorithm, max_rounds=3, run_dir="run", ckpt_path=None, model=None, data=None, **options):
    fitted = trainer(max_rounds, run_dir, **options)
    fitted.fit(suited(model or Net(), algorithm), data or federation(), algorithm, ckpt_path)
    return fitted


def outcome(fitted):
    """Every model and figure of a run but its timings, for ``assert_same``."""
    return {
        "global": fitted.global_state_dict(),
        "clients": {client: fitted.client_state_dict(client) for client in SIZES},
        "history": [{name: value for name, value in row.items() if name != "seconds"} for row in fitted.history],
        "test": fitted.test(verbose=False),
    }


def assert_same(found, expected, tolerance=0.0):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def rounds(run_dir="run"):
    return [int(row["round"]) for row in rows(Path(run_dir, "metrics.csv"))]


def summary(run_dir="run"):
    return json.loads(Path(run_dir, "summary.json").read_text())


def checkpoints(run_dir="run"):
    return sorted(path.name for path in Path(run_dir, "checkpoints").glob("round-*"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class After(Callback):
    """Calls ``action(trainer)`` at the end of one round."""

    def __init__(self, round, action):
        self.round, self.action = round, action

    def on_round_end(self, trainer, metrics):
        if trainer.current_round == self.round:
            self.action(trainer)


class Acting(Net):
    """Calls ``action(self)`` at each training step of one round."""

    def __init__(self, round, action):
        super().__init__()
        self.round, self.action = round, action

    def training_step(self, batch, batch_idx):
        factor = self.action(self) if self.current_round == self.round else None
        return super().training_step(batch, batch_idx) * (factor or 1)
