"""FedNova: FedAvg in which a client that takes more steps has no more say."""

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Work
from plfed.algorithms.averaging import FedAvgClient


class FedNovaClient(FedAvgClient):
    def local_update(self, cohort: Cohort, message: State) -> State:
        w, rho, steps = message["model"], message["momentum"], cohort.count_steps(self.work)
        local = super().local_update(cohort, message)["model"]
        a = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
        return {"model": local.with_params(w.params - (w - local) / a.clamp(min=1)), "a": a}


class FedNovaServer(Aggregator):
    weighting = "samples"

    def initial_state(self, server: Server) -> State:
        if server.momentum is None or server.momentum >= 1:
            raise ValueError(
                "FedNova's formula holds for SGD with one plain momentum below 1 that starts at rest at each visit. "
                "Use `torch.optim.SGD` without `nesterov`, `dampening` or `keep_optimizer_state`."
            )
        return super().initial_state(server)

    def message(self, server: Server) -> State:
        return {"model": server.state["model"], "momentum": server.momentum}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        w, normalised = server.state["model"], uploads.mean("model")
        server.state["model"] = normalised.with_params(w.params - uploads.mean("a") * (w - normalised))


class FedNova(Algorithm):
    """A client that took R_k steps with momentum ρ divides its update Δ_k = w − w_k by a_k. With p_k = n_k / Σ n_k::

        a_k = Σ_{r=1..R_k} (1 − ρ^r) / (1 − ρ)
        w ← w − (Σ p_k a_k) Σ p_k Δ_k / a_k

    Equal R_k is FedAvg. Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
    Optimization", 2020.

    Args:
        epochs: Local epochs a round (default 1): a number, a range to draw from, or a number for each client id.
        steps: Local steps a round, in place of epochs.
    """

    def __init__(self, epochs: Amount | None = None, steps: Amount | None = None) -> None:
        super().__init__(FedNovaClient(Work.of(epochs, steps)), FedNovaServer())
