"""SCAFFOLD: control variates against client drift."""

import torch

from plfed.algorithms.api import Algorithm, Amount, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import Averaging, FedAvgClient
from plfed.algorithms.reducers import Mean


class ScaffoldClient(FedAvgClient):
    privacy_levels = ("sample",)
    plain_steps = True

    def initial_state(self, model: Weights) -> State:
        return {"control": torch.zeros_like(model.params)}

    def local_update(self, cohort: Cohort, message: State) -> State:
        w, s = message["model"], message["control"]
        drift = s - cohort.state["control"]
        local = cohort.fit(cohort.model(w), cohort.batches(self.work), correction=lambda _, batch: drift[batch.rows])
        distance = cohort.count_steps(self.work) * cohort.lr
        change = torch.where(distance > 0, (w - local) / distance - s, 0)
        cohort.state["control"] += change
        return {"model": local, "control": change}


class ScaffoldServer(Averaging):
    privacy_levels = ("sample",)

    def initial_state(self, server: Server) -> State:
        return super().initial_state(server) | {"control": torch.zeros_like(server.initial.params)}

    def message(self, server: Server) -> State:
        return dict(server.state)

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        super().aggregate(server, uploads)
        server.state["control"] = server.state["control"] + len(uploads) / server.num_clients * uploads.mean("control")


class SCAFFOLD(Algorithm):
    """Local steps are corrected by the gap between the server's control s and the client's own s_k::

        client:  R times  w_k ← w_k − η [g_k(w_k) − s_k + s],  then  Δs_k = (w − w_k)/(Rη) − s
        server:  w ← w + η_g mean(w_k − w),  s ← s + (1/K) Σ Δs_k

    R is the number of steps that the client took. Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for
    Federated Learning", 2020, option II.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        server_lr: The server's step η_g.
    """

    def __init__(self, epochs: Amount | None = None, steps: Amount | None = None, server_lr: float = 1.0) -> None:
        server = ScaffoldServer(reducer=Mean("uniform"), server_lr=server_lr)
        super().__init__(ScaffoldClient(Work.of(epochs, steps)), server)
