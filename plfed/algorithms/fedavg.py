"""FedAvg: one model for everyone."""

from plfed.algorithms.api import Algorithm, Amount, Work
from plfed.algorithms.averaging import Averaging, FedAvgClient, ServerOptimizer
from plfed.algorithms.reducers import Reducer


class FedAvg(Algorithm):
    """Clients train the server's model, and the server averages the results: w ← Σ n_k w_k / Σ n_k.

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", 2017. A
    ``server_optimizer`` makes it FedAvgM (SGD with momentum) or FedAdam.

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
        super().__init__(FedAvgClient(Work.of(epochs, steps)), Averaging("all", reducer, server_optimizer))
