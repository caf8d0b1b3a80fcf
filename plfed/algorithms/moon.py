"""MOON: FedAvg whose features are drawn to the server's body, and away from the client's last one."""

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.algorithms.api import Algorithm, Amount, Batch, Cohort, State, Weights, Work
from plfed.algorithms.averaging import Averaging, FedAvgClient, ServerOptimizer
from plfed.algorithms.outputs import Evaluation, Objective
from plfed.algorithms.reducers import Reducer
from plfed.utils.checks import check_positive, check_range


class MOONClient(FedAvgClient):
    needs = ("features",)

    def __init__(self, work: Work, mu: float, tau: float) -> None:
        self.work, self.mu, self.tau = work, check_range("mu", mu), check_positive("tau", tau)

    def initial_state(self, model: Weights) -> State:
        return {"body": model.select("body"), "visited": torch.tensor(False)}

    def contrast(self, seen: Evaluation, away: Tensor) -> Tensor:
        """``away`` is z_old / ‖z_old‖ − z_w / ‖z_w‖, so that its product with z / ‖z‖ is the cosines' difference."""
        return self.mu * F.softplus((F.normalize(seen.features, dim=1) * away).sum(1) / self.tau).mean()

    def local_update(self, cohort: Cohort, message: State) -> State:
        w, old = message["model"], cohort.model(message["model"], cohort.state["body"])
        visited = cohort.state["visited"].view(-1, 1, 1)

        def contrasted(batch: Batch) -> Batch:
            z_old, z_w = (F.normalize(cohort.evaluate(m, batch).features, dim=2) for m in (old[batch.rows], w))
            return batch.with_extras(away=(z_old - z_w) * visited[batch.rows])

        local = cohort.fit(cohort.model(w), map(contrasted, cohort.batches(self.work)), loss=Objective(self.contrast))
        cohort.state.update(body=local.select("body"), visited=torch.ones_like(cohort.state["visited"]))
        return {"model": local}


class MOON(Algorithm):
    """FedAvg on the loss CE + μ · mean log(1 + exp((cos(z, z_old) − cos(z, z_w)) / τ)).

    z_w comes from the body that the client received, and z_old from the one that it last trained, or on a first visit
    from the received one too. Li et al., "Model-Contrastive Federated Learning", 2021, without its projection head.

    Args:
        mu: The weight μ of the contrast; 0 is FedAvg.
        tau: Its temperature τ.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        mu: float = 1.0,
        tau: float = 0.5,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        super().__init__(MOONClient(Work.of(epochs, steps), mu, tau), Averaging("all", reducer, server_optimizer))
