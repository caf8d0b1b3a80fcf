"""LG-FedAvg: a private body and a shared head."""

from plfed.algorithms.api import Algorithm, Amount, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.fedper import SplitClient
from plfed.algorithms.reducers import Reducer


class LGFedAvg(Algorithm):
    """FedPer with the roles swapped: the lower layers stay with each client, and the server averages the head.

    Liang et al., "Think Locally, Act Globally", 2020. It starts from the initial weights, as the FedRep paper runs it,
    not from a FedAvg solution.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    alike = ("head",)

    def __init__(
        self,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        super().__init__(SplitClient(Work.of(epochs, steps), "body"), Averaging("head", reducer, server_optimizer))
