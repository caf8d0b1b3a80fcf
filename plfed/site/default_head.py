"""Finds the layer that makes a network's prediction, by watching it run on two samples."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import torch
from torch import Tensor

from plfed.client import ClientModule, overrides
from plfed.core.precision import Precision
from plfed.data import FederatedDataModule
from plfed.metrics.outputs import tensors_in
from plfed.training.loader import BatchLoader
from plfed.training.module.binding import BoundModule
from plfed.training.module.stand_in import TrainerStandIn
from plfed.utils.internals import weights_by_last_use


def prediction_weights(module: ClientModule, data: FederatedDataModule) -> list[Tensor]:
    """The trainable tensors that the prediction depends on, from the one that is used last.

    The prediction is what ``forward`` returns, unless ``training_step`` passes that on through further layers.
    """
    device = next(module.parameters(), torch.empty(0)).device
    model = BoundModule(TrainerStandIn(module, data, 1), device, Precision())

    def watch(step: Callable[[Any], Any]) -> dict[Tensor, Any]:
        with model.rehearsal(), model.evaluating(None), torch.enable_grad(), suppress(Exception):
            _, batch = next(loader.samples([next(iter(data.clients.train.values()))]).in_order(slice(0, 1), 2))
            return weights_by_last_use(own.grad_fn for own in tensors_in(step(batch)))
        return {}  # A GAN's `forward` takes no samples, and its step needs its optimizers.

    with model.attached(), closing(loader := BatchLoader(data, model)):
        predicted = watch(lambda batch: module(module.split_batch(batch)[0]))
        trained = watch(lambda batch: module.training_step(batch, 0)) if overrides(module, "training_step") else {}
    further = (own for own, use in trained.items() if own not in predicted and _follows(use, predicted))
    return [*further, *predicted]


def _follows(use: Any, earlier: Mapping[Tensor, Any]) -> bool:
    return not earlier or next(iter(earlier)) in weights_by_last_use([use])
