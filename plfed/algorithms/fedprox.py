"""FedProx: FedAvg with a pull towards the server's model."""

from plfed.algorithms.api import Algorithm, Amount, ClientCallback, Cohort, State, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.reducers import Reducer
from plfed.utils.checks import check_range


class FedProxClient(ClientCallback):
    privacy_levels = ("client", "sample")

    def __init__(self, work: Work, mu: float) -> None:
        self.work, self.mu = work, check_range("mu", mu)

    def local_update(self, cohort: Cohort, message: State) -> State:
        w = message["model"]
        local = cohort.fit(cohort.model(w), cohort.batches(self.work), correction=lambda wk, _: self.mu * (wk - w))
        return {"model": local}


class FedProx(Algorithm):
    """FedAvg with the local step w_k ← w_k − η [g_k(w_k) + μ (w_k − w)].

    Li et al., "Federated Optimization in Heterogeneous Networks", 2020.

    Args:
        mu: The strength μ of the pull; 0 is FedAvg.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        mu: float = 0.1,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        super().__init__(FedProxClient(Work.of(epochs, steps), mu), Averaging("all", reducer, server_optimizer))
