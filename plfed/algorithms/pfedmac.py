"""pFedMac: personal models that correlate with the global one, optionally sparse and in three levels."""

from itertools import groupby
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from plfed.algorithms.api import Algorithm, Amount, Cohort, Server, State, Weights, Work, average
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.pfedme import PFedMeClient, check_inner_step
from plfed.algorithms.reducers import Mean, Reducer
from plfed.utils.checks import check_count, check_positive, check_range


class PFedMacClient(PFedMeClient):
    privacy_levels = ("client", "sample")

    def __init__(
        self, work: Work, lam: float, inner_steps: int, inner_lr: float, ridge: float, l1: float, rho: float | None
    ) -> None:
        super().__init__(work, lam, inner_steps, inner_lr, "inner")
        self.ridge, self.l1 = check_range("ridge", ridge), check_range("l1", l1)
        check_inner_step(inner_lr, "ridge", ridge)
        self.rho = None if rho is None else check_range("outer_rate", rho, 0, 1, "(]")

    def outer_share(self, cohort: Cohort) -> Tensor | float:
        return super().outer_share(cohort) if self.rho is None else self.rho

    def inner_step(self, v: Weights, w: Weights, gradient: Tensor) -> None:
        v -= self.inner_lr * (gradient - self.lam * w.params + self.ridge * v.params)
        if self.l1:
            v.params.copy_(F.softshrink(v.params, self.inner_lr * self.l1))


class EdgeAveraging(Averaging):
    """Averages at each edge for some rounds, then over the edges. Each edge serves a block of consecutive clients."""

    def __init__(self, edges: int, edge_rounds: int, edge_lr: float, *cloud: Any) -> None:
        super().__init__(*cloud)
        self.edges, self.edge_rounds = check_count("edges", edges), check_count("edge_rounds", edge_rounds)
        self.edge_lr = check_positive("edge_lr", edge_lr)

    def initial_state(self, server: Server) -> State:
        if self.edges > server.num_clients:
            raise ValueError(f"There are {self.edges} edges for {server.num_clients} clients. Lower `edges`.")
        return super().initial_state(server)

    def run_round(self, server: Server) -> None:
        blocks = groupby(self.select(server), lambda client: client * self.edges // server.num_clients)
        models, shares = zip(*(self.run_edge(server, list(clients)) for _, clients in blocks), strict=True)
        for direction in ("up", "down"):
            server.log(f"cloud_bytes_{direction}", len(models) * server.state["model"].nbytes)
        if any(shares):
            self.move_towards(server, average(models, shares))

    def run_edge(self, server: Server, clients: list[int]) -> tuple[Weights, float]:
        """An edge's model after its rounds, and the total weight of the clients that answered it."""
        w, share = server.state["model"], 0.0
        for _ in range(self.edge_rounds):
            if uploads := server.exchange(clients, {"model": w}):
                mean = self.reduce(server, w, uploads)
                w = mean + (1 - self.edge_lr) * (w - mean)
                share = float(uploads.sizes.sum()) if self.weighting == "samples" else len(uploads)
        return w, share


class PFedMac(Algorithm):
    """pFedMe with the inner problem f_k(v) − λ ⟨v, w_k⟩ + (ν/2) ‖v‖² + γ ‖v‖₁::

        J times:  v ← soft(v − η_p [g(v; D) − λ w_k + ν v], η_p γ)
        w_k ← w_k − ρ (w_k − v)

    ν = 0 with ρ = ηλ is the published method, whose inner problem often has no minimum. ν = λ with ρ = ηλ is pFedMe.

    Li et al., "Personalized Federated Learning via Maximizing Correlation with Sparse and Hierarchical Extensions",
    2021. The ridge, the soft threshold and the rule for the three levels are plfed's own reading.

    Args:
        lam: The weight λ of the correlation.
        inner_steps: The steps J on each batch.
        inner_lr: Their size η_p.
        server_lr: The server's step β.
        ridge: The ridge ν. The default is λ, below which the weights grow in every round; or 0 if ρ is the paper's.
        l1: The weight γ of the ℓ1 term, which gives exact zeros.
        edges: The number of edge servers between the clients and the cloud, if any.
        edge_rounds: The rounds that each edge runs in one round of the cloud.
        edge_lr: An edge's step β_e.
        epochs: Local epochs a round, in place of steps.
        steps: The batches R of a round (default 20).
        reducer: Combines the updates (default: the mean, uniform).
        server_optimizer: Applies the combined update with a torch optimizer.
        outer_rate: The outer step ρ. ``None`` is the paper's ηλ, which at a small λ hardly moves the global model.
    """

    def __init__(
        self,
        lam: float = 0.01,
        inner_steps: int = 5,
        inner_lr: float = 0.05,
        server_lr: float = 1.0,
        ridge: float | None = None,
        l1: float = 0.0,
        edges: int | None = None,
        edge_rounds: int = 1,
        edge_lr: float = 1.0,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
        outer_rate: float | None = 0.1,
    ) -> None:
        if ridge is None:
            ridge = 0.0 if outer_rate is None else lam
        work = Work.of(epochs, steps, Work(steps=20))
        client = PFedMacClient(work, lam, inner_steps, inner_lr, ridge, l1, outer_rate)
        cloud = "all", reducer or Mean("uniform"), server_optimizer, server_lr
        if edges is None and (edge_rounds, edge_lr) != (1, 1):
            raise ValueError("`edge_rounds` and `edge_lr` apply to the three-level form. Set `edges` too.")
        server = Averaging(*cloud) if edges is None else EdgeAveraging(edges, edge_rounds, edge_lr, *cloud)
        super().__init__(client, server)
