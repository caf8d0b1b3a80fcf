"""FENDA-FL: a shared and a private body under a private head."""

from plfed.algorithms.api import Algorithm, Amount, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.fedper import SplitClient
from plfed.algorithms.reducers import Reducer
from plfed.models.fenda import FENDAModel


class FENDAClient(SplitClient):
    needs = (FENDAModel,)


class FENDA(Algorithm):
    """FedPer on the model h_k([φ_k(x), φ(x)]): all three parts train together, and the server averages φ.

    The model must be a :class:`~plfed.models.FENDAModel`. Tavakoli et al., "A Comprehensive View of Personalized
    Federated Learning on Heterogeneous Clinical Datasets", 2024.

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
        super().__init__(FENDAClient(Work.of(epochs, steps), "head"), Averaging("body", reducer, server_optimizer))
