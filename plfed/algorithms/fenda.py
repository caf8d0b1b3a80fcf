"""FENDA-FL: a shared and a private body under a private head."""

from plfed.algorithms.fedper import FedPer, SplitClient
from plfed.models.fenda import FENDAModel


class FENDAClient(SplitClient):
    needs = (FENDAModel,)


class FENDA(FedPer):
    """FedPer on the model h_k([φ_k(x), φ(x)]): all three parts train together, and the server averages φ.

    The model must be a :class:`~plfed.models.FENDAModel`. Tavakoli et al., "A Comprehensive View of Personalized
    Federated Learning on Heterogeneous Clinical Datasets", 2024.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    alike, _client = None, FENDAClient
