"""A ready model that release 0.1.0 trained as a regression on rows of 0 and 1 stays one."""

import pytest
import torch
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedAvg
from plfed.models import MLP
from plfed.runs import migration
from tests.engine.support import assert_close, fit


def test_a_stored_regression_goes_on_as_one(monkeypatch):
    inputs = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
    clients = {"a": TensorDataset(inputs, (inputs[:, :2] > 0).float())}
    data = FederatedDataModule.from_clients(clients, test=clients)
    options = {"run_dir": "run", "enable_checkpointing": True}
    with monkeypatch.context() as release:
        release.setattr(migration, "REVISION", 0)
        fit(MLP(num_targets=2), data, FedAvg(), 1, **options)
    for rounds in (2, 3):  # The checkpoint that the first continuation writes must say so too.
        trainer = FederatedTrainer(rounds, accelerator="cpu", enable_progress_bar=False, **options)
        trainer.fit(MLP(), data, FedAvg(), ckpt_path="last")
    unbroken = fit(MLP(num_targets=2), data, FedAvg(), 3)
    assert_close(trainer.global_state_dict(), unbroken.global_state_dict(), 0)
    assert trainer.test(verbose=False) == pytest.approx(unbroken.test(verbose=False))
    assert "test/personal/rmse" not in fit(MLP(), data, FedAvg(), 1).test(verbose=False)
