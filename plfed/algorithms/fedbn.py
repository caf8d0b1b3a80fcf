"""FedBN: normalisation layers stay with each client."""

import warnings

from torch import nn

from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.fedper import SplitClient
from plfed.algorithms.reducers import Reducer
from plfed.protocol import Algorithm, Amount, State, Weights, Work


def is_norm(layer: nn.Module) -> bool:
    return isinstance(layer, nn.GroupNorm | nn.LayerNorm | nn.RMSNorm) or hasattr(layer, "track_running_stats")


def is_not_norm(layer: nn.Module) -> bool:
    return not is_norm(layer)


class FedBNClient(SplitClient):
    privacy_levels = ("client", "sample")

    def initial_state(self, model: Weights) -> State:
        if not model.select(is_norm).part:
            warnings.warn(
                "The model has no normalisation layers, so FedBN is FedAvg. Add BatchNorm to it.", stacklevel=1
            )
        return super().initial_state(model)


class FedBN(Algorithm):
    """FedAvg, except that each client keeps the weights and statistics of its normalisation layers.

    Li et al., "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization", 2021. Batch, instance,
    group, layer and RMS normalisation all count.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        super().__init__(
            FedBNClient(Work.of(epochs, steps), is_norm), Averaging(is_not_norm, reducer, server_optimizer)
        )
