"""The small federations and models that the checks train on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed.client import ClientModule
from plfed.data import FederatedDataModule
from plfed.models import GaussianModel, Linear
from plfed.utils.seeding import torch_generator

INPUTS, FEATURES, CLASSES = 49, 20, 5


class Classifier(ClientModule):
    """A body of 1,000 weights and a head of 100, with momentum, weight decay and a schedule."""

    def __init__(self, batch_norm: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(INPUTS, FEATURES), *[nn.BatchNorm1d(FEATURES)] * batch_norm, nn.Tanh())
        self.head = nn.Linear(FEATURES, CLASSES, bias=False)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5, weight_decay=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


MODELS: dict[str, Callable[[bool], ClientModule]] = {
    "classifier": Classifier,
    "gaussian": lambda batch_norm: GaussianModel(Classifier(batch_norm), 4, FEATURES, CLASSES),
    "linear": lambda batch_norm: Linear(rank=2, bias=False, input_shape=[INPUTS], num_targets=1, lr=0.02),
}


def federation(sizes: Sequence[int], batch_size: int, regression: bool) -> FederatedDataModule:
    """Clients with these numbers of training samples, whose targets follow linear rules that differ a little."""
    generator = torch_generator("conformance")
    common = torch.randn(INPUTS, CLASSES, generator=generator)
    splits: dict[str, Any] = {"train": {}, "val": {}, "test": {}}
    for client, size in enumerate(sizes):
        rule = (common + 0.3 * torch.randn(INPUTS, CLASSES, generator=generator)) / INPUTS**0.5
        for split, count in zip(splits.values(), (size, 3, 4), strict=True):
            inputs = torch.randn(count, INPUTS, generator=generator)
            outputs = inputs @ rule
            split[str(client)] = TensorDataset(inputs, outputs[:, :1] if regression else outputs.argmax(1))
    return FederatedDataModule.from_clients(
        **splits, batch_size=batch_size, num_classes=None if regression else CLASSES
    )
