"""FedBN: normalisation layers stay with each client."""

from torch import nn

from plfed.algorithms.api import Algorithm, Amount, Cohort, State, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.fedper import SplitClient
from plfed.algorithms.reducers import Reducer


def is_norm(layer: nn.Module) -> bool:
    return isinstance(layer, nn.GroupNorm | nn.LayerNorm | nn.RMSNorm) or hasattr(layer, "track_running_stats")


def is_not_norm(layer: nn.Module) -> bool:
    return not is_norm(layer)


class RefreshingClient(SplitClient):
    privacy_levels = ("client", "sample")

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        w = super().personalize(cohort, message)
        return cohort.refresh_statistics(w) if w.select(is_norm).buffers else w


class FedBN(Algorithm):
    """FedAvg, except that each client keeps the weights and statistics of its normalisation layers.

    Li et al., "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization", 2021. Batch, instance,
    group, layer and RMS normalisation all count.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
        refresh_statistics: Whether a client recomputes its running statistics on its training data, under the
            server's current layers, before it predicts. Training is the same either way.
    """

    def __init__(
        self,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
        refresh_statistics: bool | None = True,
    ) -> None:
        client = RefreshingClient if refresh_statistics else SplitClient
        super().__init__(client(Work.of(epochs, steps), is_norm), Averaging(is_not_norm, reducer, server_optimizer))

    def _check_effect(self, model: Weights) -> None:
        if not model.select(is_norm).part:
            raise ValueError(
                "FedBN keeps normalisation layers on each client, and the model has none that trains. Add some, as "
                "`batch_norm=True` does for a ready model, or use FedAvg."
            )
