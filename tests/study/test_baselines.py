from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedTrainer
from plfed.algorithms import Local, Pooled
from plfed.data import FederatedDataModule

GENERATOR = torch.Generator().manual_seed(0)
INPUTS, LABELS = torch.randn(30, 3, generator=GENERATOR).double(), torch.randint(2, (30,), generator=GENERATOR)
ROWS = {"a": slice(3), "b": slice(3, 10), "c": slice(10, 30)}


class Net(ClientModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Tanh(), nn.Linear(3, 2).double()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def fitted(model, algorithm):
    data = {client: TensorDataset(INPUTS[rows], LABELS[rows]) for client, rows in ROWS.items()}
    trainer = FederatedTrainer(3, 0.3, accelerator="cpu", keep_optimizer_state=True, enable_progress_bar=False)
    trainer.fit(model, FederatedDataModule.from_clients(data, batch_size=None), algorithm)
    return trainer


def by_hand(model, rows, steps):
    optimizer = (model := deepcopy(model)).configure_optimizers()
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(INPUTS[rows]), LABELS[rows]).backward()
        optimizer.step()
    return model.state_dict()


def test_pooled_is_plain_training_on_all_samples():
    expected = by_hand(model := Net(), slice(None), 6)
    trainer = fitted(model, Pooled(epochs=2))
    for client in ROWS:
        torch.testing.assert_close(trainer.client_state_dict(client), expected)
    assert [(row["trained_samples"], row["bytes_up"]) for row in trainer.history] == [(60, 0)] * 3


@pytest.mark.parametrize("client", ROWS)
def test_with_everyone_each_client_trains_alone_in_every_round(client):
    expected = by_hand(model := Net(), ROWS[client], 3)
    torch.testing.assert_close(fitted(model, Local(everyone=True)).client_state_dict(client), expected)
