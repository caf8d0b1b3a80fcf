"""Times a round of FedAvg with SamplePrivacy, against the same round without it and against a loop with Opacus.

python tests/benchmarks/privacy_cost.py
"""

import statistics
import time
import warnings
from copy import deepcopy

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedAvg
from plfed.callbacks import Callback
from plfed.models import MLP
from plfed.privacy import SamplePrivacy

ROUNDS = 11
# Clients, samples of each, the layers' widths and the batch size.
WORKLOADS = {
    "table": (20, 320, (30, 32, 2), 32),
    "digits": (20, 96, (64, 128, 64, 10), 32),
    "digits, small batches": (20, 96, (64, 128, 64, 10), 10),
    "images": (10, 300, (784, 128, 64, 10), 50),
    "images, small batches": (5, 100, (784, 128, 64, 10), 10),
}


class Clock(Callback):
    def on_fit_start(self, trainer):
        self.seconds = []

    def on_round_start(self, trainer):
        self.start = time.perf_counter()

    def on_round_end(self, trainer, metrics):
        self.seconds.append(time.perf_counter() - self.start)


def with_plfed(datasets, widths, batch_size, privacy):
    """The median round's training, and the whole of it, with the accounting."""
    data = FederatedDataModule.from_clients(datasets, batch_size=batch_size, num_classes=widths[-1])
    trainer = FederatedTrainer(ROUNDS, accelerator="cpu", barebones=True, privacy=privacy, callbacks=(clock := Clock()))
    trainer.fit(MLP(widths[1:-1]), data, FedAvg())
    return statistics.median(row["seconds"] for row in trainer.history), statistics.median(clock.seconds)


def with_opacus(datasets, widths, batch_size):
    """One round with one model and one optimizer for all clients, no DataLoader and no accounting."""
    layers = [layer for i in range(len(widths) - 1) for layer in (nn.Linear(*widths[i : i + 2]), nn.ReLU())]
    model = GradSampleModule(nn.Sequential(*layers[:-1]))
    sgd = torch.optim.SGD(model.parameters(), lr=0.05)
    optimizer = DPOptimizer(sgd, noise_multiplier=1, max_grad_norm=1, expected_batch_size=batch_size)
    shared, states, start = deepcopy(model.state_dict()), [], time.perf_counter()
    for dataset in datasets.values():
        model.load_state_dict(shared)
        for _ in range(-(-len(dataset) // batch_size)):
            inputs, labels = dataset[torch.rand(len(dataset)) < batch_size / len(dataset)]
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        states.append(deepcopy(model.state_dict()))
    model.load_state_dict({key: torch.stack([state[key] for state in states]).mean(0) for key in shared})
    return time.perf_counter() - start


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Full backward hook")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name, (clients, samples, widths, batch_size) in WORKLOADS.items():
        datasets = {
            str(client): TensorDataset(torch.randn(samples, widths[0]), torch.randint(widths[-1], (samples,)))
            for client in range(clients)
        }
        (plain, _), (private, whole) = (
            with_plfed(datasets, widths, batch_size, privacy) for privacy in (None, SamplePrivacy(noise_multiplier=1))
        )
        peer = min(with_opacus(datasets, widths, batch_size) for _ in range(2))
        print(
            f"{name}: plain {1e3 * plain:.1f} ms, private {1e3 * private:.1f} ms ({private / plain:.1f} times), "
            f"with the accounting {1e3 * whole:.1f} ms, "
            f"Opacus {1e3 * peer:.0f} ms ({peer / private:.1f} times the private round)"
        )
