"""How large a cohort is allowed to be."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule
from plfed.algorithms import Algorithm, Averaging, ClientCallback, FedAvg, Work
from tests.runs.federation import Net, assert_same, fit, outcome

LENGTH, HEADS = 128, 4


class Limited(ClientCallback):
    """FedAvg's client, on a device that has room for ``most`` clients."""

    def __init__(self, most):
        self.most, self._sizes = most, []

    def local_update(self, cohort, message):
        self._sizes.append(len(cohort))
        trained = cohort.fit(cohort.model(message["model"]), cohort.batches(Work(epochs=1)))
        if len(cohort) > self.most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return {"model": trained}


def run(algorithm, model=None, data=None, **options):
    options |= {"participation": 1, "executor": "batched", "barebones": True}
    return fit(algorithm, 2, None, None, model or Net(), data, **options)


def test_a_cohort_that_runs_out_of_memory_is_halved_for_the_rest_of_the_run():
    found = run(Algorithm(client := Limited(2), Averaging()))
    assert client._sizes == [5, 2, 2, 1, 2, 2, 1]
    assert_same(outcome(found), outcome(run(FedAvg())), 1e-12)


def test_one_client_that_does_not_fit_ends_the_run():
    with pytest.raises(torch.OutOfMemoryError):
        run(Algorithm(client := Limited(0), Averaging()))
    assert client._sizes == [5, 2, 1]


class Encoder(ClientModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.TransformerEncoderLayer(8, HEADS, 8, 0.0, batch_first=True), nn.Flatten())
        self.head = nn.Linear(LENGTH * 8, 2)


def test_a_cohorts_matrices_of_attention_fit_in_its_memory():
    sites = {str(i): TensorDataset(torch.randn(1, LENGTH, 8), torch.tensor([i % 2])) for i in range(8)}
    matrices = 4 * HEADS * LENGTH**2  # A backward pass holds them, and two gradients of their size.
    data = FederatedDataModule.from_clients(sites)
    run(Algorithm(client := Limited(8), Averaging()), Encoder(), data, cohort_memory=10 * matrices)
    assert 1 < max(client._sizes) <= 3
