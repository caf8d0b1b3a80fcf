"""FedAMP: each client is pulled towards a mixture of the models that are near its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import without_buffers
from plfed.algorithms.local import LocalClient
from plfed.utils.checks import check_positive, check_range


def mixtures(own: Tensor, models: Tensor, alpha: float, sigma: float, places: Sequence[int] = ()) -> Tensor:
    """u_k for each row of ``own``. ``places`` says which of ``models`` each row is itself, if any."""
    centre = models.mean(0)  # Distances from products lose less when the points are near the origin.
    own, models = own - centre, models - centre
    shares = alpha / sigma * (-torch.cdist(own, models).square() / sigma).exp()
    shares[range(len(places)), list(places)] = 0
    shares = shares / shares.sum(1, keepdim=True).clamp(min=1)
    return centre + (1 - shares.sum(1, keepdim=True)) * own + shares @ models


class FedAMPClient(LocalClient):
    def __init__(self, work: Work, lam: float, alpha: float, sigma: float) -> None:
        self.work, self.lam = work, check_range("lam", lam)
        self.alpha, self.sigma = check_positive("alpha", alpha), check_positive("sigma", sigma)

    def train(self, cohort: Cohort, v: Weights, u: Tensor, work: Work) -> Weights:
        pull = self.lam / self.alpha
        return cohort.fit(v, cohort.batches(work), correction=lambda vk, batch: pull * (vk.params - u[batch.rows]))

    def local_update(self, cohort: Cohort, message: State) -> State:
        return {"own": without_buffers(self.train(cohort, cohort.state["model"], message["mixture"], self.work))}

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        v, work = cohort.model(), work or Work(epochs=10)
        v.params[:] = message["models"].mean(0)
        cohort.fit(v, cohort.batches(work, "first"))
        return self.train(cohort, v, mixtures(v.params, message["models"], self.alpha, self.sigma), work)


class FedAMPServer(Aggregator):
    stacked = ("own",)

    def __init__(self, alpha: float, sigma: float) -> None:
        self.alpha, self.sigma = alpha, sigma

    def initial_state(self, server: Server) -> State:
        server.check_memory(server.num_clients * server.initial.params.nbytes, "Use fewer clients or a smaller model")
        return {"models": server.initial.params.repeat(server.num_clients, 1)}

    def personal_message(self, server: Server, clients: Sequence[int]) -> State:
        models = server.state["models"]
        return {"mixture": mixtures(models[list(clients)], models, self.alpha, self.sigma, clients)}

    def newcomer_message(self, server: Server) -> State:
        return dict(server.state)

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        server.state["models"][uploads.clients] = uploads.stack("own").params


class FedAMP(Algorithm):
    """The server keeps every client's model v_k, and sends each client a mixture u_k of them::

        ξ_kj = (α/σ) exp(−‖v_k − v_j‖² / σ),   ξ_kk = 1 − Σ_{j≠k} ξ_kj,   u_k = Σ_j ξ_kj v_j
        client, from v_k:  f_k(v) + (λ/2α) ‖v − u_k‖²

    Where ξ_kk would be negative, the others are scaled to sum to 1. Huang et al., "Personalized Cross-Silo Federated
    Learning on Non-IID Data", 2021.

    Args:
        lam: The weight λ of the pull; 0 is Local. A pull λ/α much above 0.1 holds a client where it began.
        alpha: The step α towards the other models.
        sigma: The scale σ of the squared distances. Models much further apart than this ignore each other.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    reveals = ("personal",)

    def __init__(
        self,
        lam: float = 0.01,
        alpha: float = 0.1,
        sigma: float = 1.0,
        epochs: Amount | None = None,
        steps: Amount | None = None,
    ) -> None:
        super().__init__(FedAMPClient(Work.of(epochs, steps), lam, alpha, sigma), FedAMPServer(alpha, sigma))
