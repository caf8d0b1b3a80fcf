"""FedDyn: dynamic regularisation, whose fixed point is the optimum of the mean loss."""

import torch

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import FedAvgClient
from plfed.utils.checks import check_positive


class FedDynClient(FedAvgClient):
    privacy_levels = ("sample",)

    def __init__(self, work: Work, mu: float) -> None:
        self.work, self.mu = work, check_positive("mu", mu)

    def initial_state(self, model: Weights) -> State:
        return {"gradient": torch.zeros_like(model.params)}

    def local_update(self, cohort: Cohort, message: State) -> State:
        w, q = message["model"], cohort.state["gradient"]
        local = cohort.model(w)
        cohort.fit(local, cohort.batches(self.work), correction=lambda wk, batch: self.mu * (wk - w) - q[batch.rows])
        q -= self.mu * (local - w)
        return {"model": local}


class FedDynServer(Aggregator):
    privacy_levels = ("sample",)

    def __init__(self, mu: float) -> None:
        self.mu = mu

    def initial_state(self, server: Server) -> State:
        return {"model": server.initial.clone(), "gradient": torch.zeros_like(server.initial.params)}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        mean = uploads.mean("model")
        h = server.state["gradient"] - self.mu * len(uploads) / server.num_clients * (mean - server.state["model"])
        server.state.update(model=mean - h / self.mu, gradient=h)


class FedDyn(Algorithm):
    """Each client corrects its steps by q_k, its last gradient at a solution; the server keeps their mean, h::

        client:  w_k ← w_k − η [g_k(w_k) − q_k + μ (w_k − w)],  then  q_k ← q_k − μ (w_k − w)
        server:  h ← h − (μ/K) Σ (w_k − w),  w ← mean(w_k) − h/μ

    Acar et al., "Federated Learning Based on Dynamic Regularization", 2021.

    Args:
        mu: The penalty μ (the authors' α).
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    def __init__(self, mu: float = 0.1, epochs: Amount | None = None, steps: Amount | None = None) -> None:
        super().__init__(FedDynClient(Work.of(epochs, steps), mu), FedDynServer(mu))
