"""Clients with the losses f_k(w) = ½ (w − c_k)ᵀ A_k (w − c_k), on which every rule can be worked out by hand."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule, FederatedTrainer

A = np.array([[[2, 0.5], [0.5, 1]], [[1, 0], [0, 3]], [[1.5, -0.5], [-0.5, 2]]])
C = np.array([[1.0, 0], [-1, 2], [3, -2]])
OPTIMUM = (13 / 9, 1 / 6)

# A fourth client, for rules that sample two of four.
A4, C4 = np.concatenate([A, A[:1] / 2]), np.concatenate([C, [[0.5, 4]]])


class Quadratic(ClientModule):
    """The point w, as the weights of a linear regression."""

    def __init__(self, lr=0.1, start=(0, 0), **sgd):
        super().__init__()
        self.sgd = {"lr": lr, **sgd}
        self.body, self.head = nn.Identity(), layer(start)

    def loss(self, output, target):
        return (output - target).square().mean() / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), **self.sgd)


class SplitQuadratic(Quadratic):
    """The first coordinate is the body, and the second the head."""

    def __init__(self, lr=0.1, start=(0, 0), **sgd):
        super().__init__(lr, **sgd)
        self.body, self.head = layer(start[:1]), layer(start[1:])

    def forward(self, inputs):
        return self.body(inputs[:, :1]) + self.head(inputs[:, 1:])


def layer(values):
    linear = nn.Linear(len(values), 1, bias=False, dtype=torch.float64)
    linear.weight.data = torch.tensor([list(values)], dtype=torch.float64)
    return linear


def federation(matrices=A, centres=C, copies=None, **options):
    """Client k has ``copies[k]`` times the two rows √2 Lᵀ, where A_k = L Lᵀ, and takes them as one batch."""
    clients = {}
    for k, (matrix, centre) in enumerate(zip(matrices, centres, strict=True)):
        rows = np.tile(np.sqrt(2) * np.linalg.cholesky(matrix).T, (copies[k] if copies else 1, 1))
        clients[str(k)] = TensorDataset(torch.tensor(rows), torch.tensor(rows @ centre).unsqueeze(1))
    return FederatedDataModule.from_clients(clients, test=clients, batch_size=None, **options)


def fit(algorithm, rounds, model=None, data=None, ckpt_path=None, **options):
    options = {"accelerator": "cpu", "enable_checkpointing": False, "enable_progress_bar": False, **options}
    trainer = FederatedTrainer(rounds, **options)
    trainer.fit(Quadratic() if model is None else model, federation() if data is None else data, algorithm, ckpt_path)
    return trainer


def point(state):
    return torch.cat([tensor.flatten() for tensor in state.values()]).numpy()


def shared(trainer):
    return point(trainer.global_state_dict())


def personal(trainer):
    return np.stack([point(state) for _, state in sorted(trainer.client_state_dicts())])


def server_state(trainer, key):
    return trainer._simulation.server.state[key].numpy()


def client_states(trainer, key):
    """What each client keeps under ``key``; zeros for one that has not been visited."""
    simulation = trainer._simulation
    records = map(simulation.site.visits.store.get, range(len(simulation.ids)))
    return np.stack([np.zeros(2) if record is None else record[key].numpy() for record in records])


def watched(algorithm):
    """The list, filled during training, of the clients that answered each time that ``algorithm`` aggregated."""
    rounds, aggregate = [], algorithm.aggregator.aggregate

    def record(server, uploads):
        rounds.append(list(uploads.clients))
        aggregate(server, uploads)

    algorithm.aggregator.aggregate = record
    return rounds


def gradients(points, matrices=A, centres=C):
    """∇f_k at one point, or at a point for each client."""
    return np.einsum("kij,kj->ki", matrices, points - centres)


def descend(points, steps, lr=0.1, pull=0, anchor=0, matrices=A, centres=C):
    """Each client's point after gradient steps on f_k + (pull/2) ‖· − anchor‖²."""
    for _ in range(steps):
        points = points - lr * (gradients(points, matrices, centres) + pull * (points - anchor))
    return points


def assert_close(found, expected, tolerance=1e-9):
    """The default tolerance suits values that are listed to ten decimals."""
    np.testing.assert_allclose(found, np.broadcast_to(expected, np.shape(found)), rtol=0, atol=tolerance)
