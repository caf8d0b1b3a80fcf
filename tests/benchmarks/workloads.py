"""The benchmark's workloads, as a user would write them: their own modules, and `from_clients` data."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import ClientModule
from plfed.algorithms import FedAvg, FedRep, PFedMe
from plfed.data import CIFAR10, FashionMNIST
from plfed.models import SplitModel
from plfed.privacy import SamplePrivacy
from tests.benchmarks import modules
from tests.benchmarks.plain_loop import PlainLoop


class Network(ClientModule):
    def __init__(self, body, head, optimizer=torch.optim.SGD, **options):
        super().__init__()
        self.body, self.head, self.optimizer, self.options = body, head, optimizer, options

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), **self.options)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(80, 8), nn.LSTM(8, 64, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.embedding(tokens))[0][:, -1]


class Functional(nn.Module):
    """The hidden layer of B, with a `forward` of its own in place of `nn.Sequential`."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(784, 100)

    def forward(self, images):
        return F.relu(self.hidden(images.view(images.size(0), -1)))


class Tabular(nn.Module):
    def __init__(self, width=64, depth=2, activation=F.relu):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width if i else 20, width) for i in range(depth))
        self.dropout, self.activation = nn.Dropout(0.2), activation

    def forward(self, x):
        for layer in self.layers:
            x = self.dropout(self.activation(layer(x)))
        return x


class Signals(nn.Module):
    def __init__(self, width=16, activation=F.relu):
        super().__init__()
        self.first, self.second = nn.Conv1d(6, width, 5, padding=2), nn.Conv1d(width, 2 * width, 5, padding=2)
        self.first_norm, self.second_norm = nn.BatchNorm1d(width), nn.BatchNorm1d(2 * width)
        self.pool, self.dropout, self.activation = nn.MaxPool1d(2), nn.Dropout(0.2), activation

    def forward(self, x):
        x = self.pool(self.activation(self.first_norm(self.first(x))))
        return self.dropout(self.activation(self.second_norm(self.second(x))).mean(2))


class Sentences(nn.Module):
    def __init__(self, width=48, layers=1, kind=nn.LSTM):
        super().__init__()
        self.embedding = nn.Embedding(80, 16, padding_idx=0)
        self.recurrent = kind(16, width, layers, batch_first=True)

    def forward(self, tokens):
        return self.recurrent(self.embedding(tokens))[0][:, -1]


class Attends(nn.Module):
    def __init__(self, width=32, depth=1, activation="relu"):
        super().__init__()
        self.embedding = nn.Embedding(80, width)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 2 * width, 0.1, activation, batch_first=True) for _ in range(depth))
        )

    def forward(self, tokens):
        return self.layers(self.embedding(tokens)).mean(1)


def cnn():
    body = nn.Sequential(
        *(nn.Conv2d(3, 64, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(64, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1600, 120), nn.ReLU(), nn.Linear(120, 64), nn.ReLU()),
    )
    return Network(body, nn.Linear(64, 10), lr=0.01, momentum=0.5)


def mlp():
    return Network(nn.Sequential(nn.Flatten(), nn.Linear(784, 100), nn.ReLU()), nn.Linear(100, 10), lr=0.01)


def dirichlet_sizes():
    """The sizes of 100 clients that share 6,000 samples by Dirichlet(0.3), each with at least one."""
    random = np.random.RandomState(0)
    return (1 + random.multinomial(5900, random.dirichlet([0.3] * 100))).tolist()


@dataclass
class Workload:
    title: str
    model: Callable
    algorithm: Callable
    plain: str
    shape: tuple
    sizes: list
    batch_size: int = 10
    source: type | None = None
    with_pfl: bool = False
    tokens: bool = field(default=False, kw_only=True)
    loop: type = field(default=PlainLoop, kw_only=True)
    options: dict = field(default_factory=dict, kw_only=True)

    def clients(self, roots=None):
        """Each client's own tensors: real images where `roots` has their folder, and random ones otherwise."""
        total, generator = sum(self.sizes), torch.Generator().manual_seed(0)
        if root := (roots or {}).get(self.source):
            data = self.source(root=root)
            data.setup()
            images, labels = next(iter(data.clients.train.values())).dataset[:total]
            inputs = data.transform(images)
        else:
            shape = (total, *self.shape)
            inputs = (
                torch.randint(80, shape, generator=generator)
                if self.tokens
                else torch.randn(shape, generator=generator)
            )
            labels = torch.randint(10, (total,), generator=generator)
        pairs = zip(inputs.split(self.sizes), labels.split(self.sizes), strict=True)
        return {str(client): TensorDataset(x.clone(), y.clone()) for client, (x, y) in enumerate(pairs)}


def as_users_write(title, body, features, shape, adaptive=False, tokens=False):
    """FedAvg for an epoch on 80 clients of 30 to 90 samples, with a linear head."""
    options = {"optimizer": torch.optim.AdamW, "lr": 0.001} if adaptive else {"lr": 0.05}
    sizes = np.random.RandomState(0).randint(30, 91, 80).tolist()

    def model():
        return Network(body(), nn.Linear(features, 10), **options)

    return Workload(title, model, FedAvg, "fedavg", shape, sizes, with_pfl=True, tokens=tokens)


def in_lightning(title, kind, width=64, *optimizer, **options):
    """The clients and the network of E, in an ordinary LightningModule."""

    def model():
        return SplitModel(kind(Tabular(width), width, *optimizer), "net.1")

    sizes = np.random.RandomState(0).randint(30, 91, 80).tolist()
    return Workload(title, model, FedAvg, "fedavg", (20,), sizes, loop=modules.ModuleLoop, options=options)


PRIVATE = SamplePrivacy(noise_multiplier=1.0)
IMAGES, CLOTHES = (3, 32, 32), (1, 28, 28)
WORKLOADS = {
    "A": Workload("FedRep, CNN", cnn, FedRep, "fedrep", IMAGES, [500] * 10, source=CIFAR10),
    "B": Workload("FedAvg, MLP", mlp, FedAvg, "fedavg", CLOTHES, [60] * 100, source=FashionMNIST, with_pfl=True),
    "C": Workload("FedAvg, CNN", cnn, FedAvg, "fedavg", IMAGES, [500] * 10, source=CIFAR10, with_pfl=True),
    "D": Workload(
        "pFedMe, linear",
        lambda: Network(nn.Identity(), nn.Linear(60, 10), lr=0.01),
        lambda: PFedMe(lam=15, inner_steps=5, inner_lr=0.01, steps=20),
        *("pfedme", (60,), [400] * 100, 20),
    ),
    "E": as_users_write("MLP, dropout, AdamW", Tabular, 64, (20,), adaptive=True),
    "F": as_users_write("Conv1d, BatchNorm", Signals, 32, (6, 64)),
    "G": as_users_write("LSTM", Sentences, 48, (20,), tokens=True),
    "H": as_users_write("attention, AdamW", Attends, 32, (16,), adaptive=True, tokens=True),
    "J": in_lightning("logs its loss", modules.Logs),
    "K": in_lightning("logs metric objects", modules.Measures),
    "L": in_lightning("warms up by steps", modules.WarmsUp),
    "M": in_lightning("averages in a hook", modules.Averages),
    "N": in_lightning("J under DP-SGD", modules.Logs, privacy=PRIVATE),
    "K-collection": in_lightning("F1, recall and AUROC", modules.MeasuresMore),
    "K-values": in_lightning("logs a metric's batch values", modules.LogsBatchValues),
    "L-cycle": in_lightning("one cycle, SGD, 128 wide", modules.Cycles, 128, torch.optim.SGD, 0.05),
    "L-adagrad": in_lightning("L under Adagrad", modules.WarmsUp, 64, torch.optim.Adagrad, 0.01),
    "M-sgd": in_lightning("M under SGD, 128 wide", modules.Averages, 128, torch.optim.SGD, 0.05),
    "N-sgd": in_lightning("N under SGD, 128 wide", modules.Logs, 128, torch.optim.SGD, 0.05, privacy=PRIVATE),
    "E-wide": as_users_write("E, 128 wide, 3 deep, GELU", lambda: Tabular(128, 3, F.gelu), 128, (20,), adaptive=True),
    "F-wide": as_users_write("F, twice as wide, SiLU", lambda: Signals(32, F.silu), 64, (6, 64)),
    "G-deep": as_users_write("G, two GRUs of 64", lambda: Sentences(64, 2, nn.GRU), 64, (20,), tokens=True),
    "H-deep": as_users_write("H, 48 wide, 2 deep, GELU", lambda: Attends(48, 2, "gelu"), 48, (16,), True, True),
    "B-unequal": Workload(
        "B, Dirichlet(0.3) sizes", mlp, FedAvg, "fedavg", CLOTHES, dirichlet_sizes(), source=FashionMNIST
    ),
    "B-forward": Workload(
        "B, with its own forward",
        lambda: Network(Functional(), nn.Linear(100, 10), lr=0.01),
        *(FedAvg, "fedavg", CLOTHES, [60] * 100, 10, FashionMNIST),
    ),
    "B-10-clients": Workload(
        "10,000 samples, 10 clients", mlp, FedAvg, "fedavg", CLOTHES, [1000] * 10, source=FashionMNIST
    ),
    "B-1000-clients": Workload(
        "10,000 samples, 1,000 clients", mlp, FedAvg, "fedavg", CLOTHES, [10] * 1000, source=FashionMNIST
    ),
    "LSTM": Workload(
        "FedAvg, LSTM",
        lambda: Network(Recurrent(), nn.Linear(64, 10), lr=0.1),
        *(FedAvg, "fedavg", (40,), [100] * 20),
        tokens=True,
    ),
}
