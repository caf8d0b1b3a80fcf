"""Small runs that reach every path to and from a device. Each is called once on the CPU and once on the device."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule, algorithms, models
from plfed.data.transforms import CropAndFlip, Normalize
from plfed.privacy import SamplePrivacy
from tests.cluster.forks import Job
from tests.devices import simulated
from tests.runs.federation import fit


def _on_device(function, *arguments):
    with simulated.in_use():
        return function(*arguments)


def on_device(function, *arguments, size=1):
    """The result of ``function``, in a process of its own where every trainer runs on the simulated device."""
    return Job(_on_device, function, *arguments, size=size).results()[0]


def clients(draw, count, samples, lazy=False, **options):
    generator = torch.Generator().manual_seed(0)

    def dataset():
        own = TensorDataset(draw(samples, generator), torch.randint(3, (samples,), generator=generator))
        return list(zip(*own.tensors, strict=True)) if lazy else own

    splits = ({str(client): dataset() for client in range(count)} for _ in range(3))
    return FederatedDataModule.from_clients(*splits, batch_size=4, num_classes=3, **options)


def vectors(count, samples, **options):
    return clients(lambda n, generator: torch.randn(n, 6, generator=generator), count, samples, **options)


def images(count, samples):
    def draw(n, generator):
        return torch.randint(256, (n, 3, 8, 8), generator=generator, dtype=torch.uint8)

    return clients(draw, count, samples, transform=Normalize([0.5] * 3, [0.25] * 3), augment=CropAndFlip(2))


def tokens(count, samples):
    return clients(lambda n, generator: torch.randint(9, (n, 3), generator=generator), count, samples)


def convolutional(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 4, 3), norm(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    return models.SplitModel(nn.Sequential(body, nn.Linear(36, 3)), head="1")


def dense():
    return models.MLP(hidden=[5])


class WithAdam(models.MLP):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


PRIVATE = {"privacy": SamplePrivacy(noise_multiplier=1, noise_seed=0)}
# A model, its data for a number of clients and of samples, an algorithm, and the trainer's options.
WORKLOADS = {
    "dense": (dense, vectors, algorithms.FedRep, {}),
    "looped": (dense, vectors, algorithms.FedPer, {"executor": "loop"}),
    "lazy data": (dense, partial(vectors, lazy=True), algorithms.FedAvg, {}),
    "clipped": (dense, vectors, algorithms.SCAFFOLD, {"gradient_clip_val": 0.1}),
    "bfloat16": (dense, vectors, algorithms.FedProx, {"precision": "bf16-mixed"}),
    "kept Adam": (partial(WithAdam, hidden=[5]), vectors, algorithms.Ditto, {"keep_optimizer_state": True}),
    "augmented images": (convolutional, images, algorithms.FedBN, {}),
    "dropout": (partial(models.MLP, hidden=[5], dropout=0.5), vectors, algorithms.FedAvg, {}),
    "private": (dense, vectors, algorithms.FedPer, PRIVATE),
    "private images": (partial(convolutional, partial(nn.GroupNorm, 2)), images, algorithms.FedAvg, PRIVATE),
    "LSTM": (partial(models.LSTM, 4, 4, vocab_size=9), tokens, algorithms.FedPer, {}),
}


def run(name, count=3, samples=8, rounds=2, **options):
    model, data, algorithm, own = WORKLOADS[name]
    options = {"participation": 1, "executor": "auto", "enable_checkpointing": False} | own | options
    return fit(algorithm(), rounds, None, None, model(), data(count, samples), **options)
