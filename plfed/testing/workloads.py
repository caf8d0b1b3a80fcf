"""The small runs that a device is tested and timed on. Their layers are smooth, so that rounding errors stay small."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed.algorithms import SCAFFOLD, Algorithm, Ditto, FedAvg, FedRep
from plfed.client import ClientModule
from plfed.data import FederatedDataModule
from plfed.data.transforms import CropAndFlip, Normalize
from plfed.models.lstm import TextEncoder
from plfed.trainer import FederatedTrainer
from plfed.utils.devices import has_bfloat16, has_float64, rounding_slack, synchronize
from plfed.utils.frozen_base import FrozenBase
from plfed.utils.seeding import preserved_rng, seed_globals, torch_generator

CLASSES, FEATURES, TOKENS, LEARNING_RATE = 4, 16, 20, 0.05
# How far models may be from the CPU's in float64, as a share of how far training has moved them.
ALLOWED = {"64-true": 1e-6, "32-true": 1e-3, "bf16-mixed": 0.1, "16-mixed": 0.02}


def allowed_errors(device: torch.device) -> dict[str, float]:
    """``ALLOWED`` on a device, for the precisions that it has."""
    lacking = {"64-true": not has_float64(device), "bf16-mixed": not has_bfloat16(device)}
    allowed = ALLOWED | {"32-true": ALLOWED["32-true"] * rounding_slack(device)}
    return {precision: error for precision, error in allowed.items() if not lacking.get(precision)}


class Network(ClientModule):
    def __init__(self, body: nn.Module, momentum: float = 0.0) -> None:
        super().__init__()
        self.body, self.head, self.momentum = body, nn.Linear(FEATURES, CLASSES), momentum
        frozen = frozenset(name for name, own in self.named_parameters() if not own.requires_grad)
        self.frozen_base = FrozenBase("the second layer", frozen) if frozen else None

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=LEARNING_RATE, momentum=self.momentum)


def dense(inputs: int = 12, width: int = 24, frozen: bool = False) -> nn.Module:
    first, second = nn.Linear(inputs, width), nn.Linear(width, FEATURES).requires_grad_(not frozen)
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh())


def convolutional(side: int = 8, width: int = 8, dropout: float = 0.0) -> nn.Module:
    first = nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.Tanh(), nn.AvgPool2d(2)
    second = nn.Conv2d(width, width, 3, padding=1), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten(), nn.Dropout(dropout)
    return nn.Sequential(*first, *second, nn.Linear(width * (side // 4) ** 2, FEATURES), nn.Tanh())


def recurrent() -> nn.Module:
    return TextEncoder(nn.Embedding(TOKENS, 8), FEATURES, 1, padding_id=0)


@dataclass(frozen=True)
class Workload:
    """An algorithm, a model's body, and clients of these ``sizes`` whose inputs have ``shape``."""

    algorithm: Callable[[], Algorithm]
    body: Callable[[], nn.Module]
    shape: Sequence[int]
    kind: str = "numbers"  # Or "pixels", or "tokens".
    sizes: Sequence[int] = (24, 16, 20, 8, 16, 12)
    batch_size: int = 8
    momentum: float = 0.0

    def model(self) -> Network:
        with preserved_rng():
            seed_globals(0)
            return Network(self.body(), self.momentum)

    def samples(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each client's inputs, and labels that follow from them."""
        generator, clients = torch_generator("check"), {}
        for client, size in enumerate(self.sizes):
            if self.kind == "numbers":
                inputs = torch.randn(size, *self.shape, generator=generator)
            else:
                top = TOKENS if self.kind == "tokens" else 256
                inputs = torch.randint(top, (size, *self.shape), generator=generator, dtype=torch.uint8)
            clients[str(client)] = inputs, inputs.flatten(1)[:, -CLASSES:].argmax(1)
        return clients

    def fit(self, rounds: int, ckpt_path: str | None = None, **options: Any) -> FederatedTrainer:
        datasets = {client: TensorDataset(*tensors) for client, tensors in self.samples().items()}
        images: dict[str, Any] = {"transform": Normalize([0.5], [0.25]), "augment": CropAndFlip(1)}
        data = FederatedDataModule.from_clients(
            datasets, test=datasets, batch_size=self.batch_size, **images if self.kind == "pixels" else {}
        )
        defaults: dict[str, Any] = {"devices": 1, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = FederatedTrainer(rounds, **defaults | options)
        trainer.fit(self.model(), data, self.algorithm(), ckpt_path)
        return trainer

    def time_plain_loop(self, rounds: int, device: torch.device) -> float:
        """The seconds of a round of FedAvg as one would write it: all data on the device, and one client at a time."""
        model, seconds = self.model().to(device), []
        clients = [(inputs.to(device), labels.to(device)) for inputs, labels in self.samples().values()]
        shared = {name: value.clone() for name, value in model.state_dict().items()}
        for _ in range(rounds):
            start, mean = time.perf_counter(), {name: torch.zeros_like(value).float() for name, value in shared.items()}
            for inputs, labels in clients:
                model.load_state_dict(shared)
                optimizer = model.configure_optimizers()
                for rows in torch.randperm(len(labels), device=device).split(self.batch_size):
                    optimizer.zero_grad()
                    F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
                    optimizer.step()
                for name, value in model.state_dict().items():
                    mean[name].add_(value, alpha=len(labels) / sum(self.sizes))
            shared = mean
            synchronize(device)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[1:])


COMPARED = {
    "SCAFFOLD on an MLP": Workload(SCAFFOLD, dense, [12]),
    "FedRep on a CNN": Workload(partial(FedRep, head_epochs=1), convolutional, [3, 8, 8], "pixels"),
    "FedAvg on an LSTM": Workload(FedAvg, recurrent, [6], "tokens"),
}
SHARED = Workload(Ditto, convolutional, [3, 8, 8], "pixels", momentum=0.5)
SHARDED = Workload(FedRep, partial(dense, frozen=True), [12])
KILLED = Workload(Ditto, partial(convolutional, dropout=0.2), [3, 8, 8], "pixels", momentum=0.5)
TIMED = {
    "MLP": Workload(FedAvg, partial(dense, 784, 100), [784], sizes=[100] * 40, batch_size=10),
    "CNN": Workload(FedAvg, partial(convolutional, 32, 16), [3, 32, 32], sizes=[100] * 10, batch_size=25),
}
