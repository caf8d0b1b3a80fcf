"""q-FedAvg: FedAvg that gives more weight to the clients on which the model does worst."""

from typing import Literal

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Work
from plfed.algorithms.averaging import FedAvgClient
from plfed.utils.checks import check_choice, check_range


class QFedAvgClient(FedAvgClient):
    plain_steps = True

    def local_update(self, cohort: Cohort, message: State) -> State:
        return {"loss": cohort.losses(message["model"]).unsqueeze(1), **super().local_update(cohort, message)}


class QFedAvgServer(Aggregator):
    stacked = ("model", "loss")

    def __init__(self, q: float, weighting: str) -> None:
        self.q, self.weighting = check_range("q", q), check_choice("weighting", weighting, ("uniform", "samples"))

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        w, loss, lr = server.state["model"], uploads.stack("loss") + 1e-10, server.lr.clamp(min=1e-30)
        if (loss < 0).any():
            raise ValueError("QFedAvg raises each client's loss to a power, and one is negative. Add a constant to it.")
        d = (w - uploads.stack("model")) / lr
        # A common factor of the F_k^q cancels, and leaving it out keeps a large q from overflowing.
        share = (loss / loss.max()) ** self.q * (uploads.sizes.unsqueeze(1) if self.weighting == "samples" else 1)
        curvature = (share * self.q * d.square().sum(1, keepdim=True) / loss).sum() + share.sum() / lr
        server.state["model"] = uploads.mean("model").with_params(w.params - (share * d).sum(0) / curvature)


class QFedAvg(Algorithm):
    """With F_k a client's training loss at the received w, and d_k = (w − w_k)/η its update after plain steps::

        w ← w − Σ F_k^q d_k / Σ (q F_k^(q−1) ‖d_k‖² + F_k^q / η)

    A larger q is fairer and slower. Li et al., "Fair Resource Allocation in Federated Learning", 2020.

    Args:
        q: The power q; 0 is FedAvg.
        weighting: Whether the terms of both sums are ``uniform``, or weighted by ``samples``. The latter stands in for
            the authors' sampling of clients by size.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    reveals = ("statistics",)

    def __init__(
        self,
        q: float = 0.1,
        weighting: Literal["uniform", "samples"] = "uniform",
        epochs: Amount | None = None,
        steps: Amount | None = None,
    ) -> None:
        super().__init__(QFedAvgClient(Work.of(epochs, steps)), QFedAvgServer(q, weighting))
