"""FPFC: a fusion penalty that finds clusters of clients."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform
from torch import Tensor

from plfed.algorithms.averaging import shared_part
from plfed.checks import check_choice, check_positive, check_range
from plfed.engine.batches import Batch, Work
from plfed.engine.cohort import Cohort
from plfed.engine.protocol import Aggregator, Algorithm, ClientCallback
from plfed.engine.server import Server
from plfed.engine.uploads import Uploads
from plfed.engine.weights import State, Weights


def scad_prox(delta: Tensor, lam: float, a: float, xi: float, rho: float) -> Tensor:
    """argmin_θ P(‖θ‖) + (ρ/2) ‖θ − δ‖² for each row δ, where P is the smoothed SCAD penalty."""
    r = delta.norm(dim=-1, keepdim=True)
    scale = torch.where(r > a * lam, 1, (1 - a * lam / ((a - 1) * rho * r)).clamp(min=0) / (1 - 1 / ((a - 1) * rho)))
    scale = torch.where(r <= lam + lam / rho, 1 - lam / (rho * r), scale)
    return torch.where(r <= xi + lam / rho, xi * rho / (lam + xi * rho), scale) * delta


class FPFCClient(ClientCallback):
    def __init__(self, work: Work, rho: float, part: str) -> None:
        self.work, self.rho, self.part = work, rho, part

    def initial_state(self, model: Weights) -> State:
        return {"model": model.select(self.part)}

    def local_update(self, cohort: Cohort, message: State) -> State:
        v = super().personalize(cohort, message)
        fused = cohort.state["model"].part
        columns = v.part.columns(fused)

        def correction(vk: Weights, batch: Batch) -> Tensor:
            pull = torch.zeros_like(vk.params)
            pull[:, columns] = self.rho * (vk.params[:, columns] - message["anchor"][batch.rows])
            return pull

        cohort.state["model"] = cohort.fit(v, cohort.batches(self.work), correction=correction).select(fused)
        return {"fused": cohort.state["model"].params} | ({"model": v.select(~fused)} if "model" in message else {})

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        if "cluster" in message:
            cohort.state["model"].params.copy_(message["cluster"])
        return super().personalize(cohort, message)


class FPFCServer(Aggregator):
    """Keeps θ_ij and u_ij for i < j, a row a pair, and each client's Σ_j (θ_ij − u_ij/ρ) as its ``offset``."""

    weighting, stacked = "samples", ("fused",)

    def __init__(
        self, lam: float, a: float, xi: float, rho: float, threshold: float, part: str, cluster_models: bool
    ) -> None:
        self.lam, self.a = check_positive("lam", lam), check_range("a", a, 2, ends="()")
        self.xi, self.threshold = check_range("xi", xi, 0, lam, "()"), check_range("threshold", threshold, xi)
        if check_positive("rho", rho) <= 1 / (a - 1):
            raise ValueError(f"`rho` is {rho}. The prox is wrong unless it is above 1/(a − 1) = {1 / (a - 1):.4g}.")
        self.rho, self.part, self.cluster_models = rho, check_choice("part", part, ("all", "head")), cluster_models

    def initial_state(self, server: Server) -> State:
        count, fused = server.num_clients, shared_part(server, self.part)
        if server.num_sampled < 2:
            raise ValueError("FPFC updates pairs, so it needs two clients a round. Raise `participation`.")
        hint = (
            "Set `part: head` to fuse the heads alone" if self.part == "all" else "Use fewer clients or a smaller head"
        )
        server.check_memory(count * (count + 1) * fused.params.nbytes, hint)
        pairs = fused.params.new_zeros(count * (count - 1) // 2, fused.part.size)
        models = fused.params.repeat(count, 1)
        state = {"models": models, "offset": torch.zeros_like(models), "theta": pairs, "dual": pairs.clone()}
        state["updated"] = pairs.new_zeros(len(pairs), dtype=torch.bool)
        return state | ({"model": server.initial.select(~fused.part).clone()} if ~fused.part else {})

    def personal_message(self, server: Server, clients: Sequence[int]) -> State:
        return {"anchor": server.state["models"].mean(0) + server.state["offset"][list(clients)] / server.num_clients}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        state, count = server.state, server.num_clients
        models, offset = state["models"], state["offset"]
        models[uploads.clients] = uploads.stack("fused")
        active = sorted(uploads.clients)
        for position, i in enumerate(active[:-1]):
            j = torch.tensor(active[position + 1 :], device=models.device)
            pairs = i * (2 * count - i - 1) // 2 + j - i - 1
            gap, dual = models[i] - models[j], state["dual"][pairs]
            theta = scad_prox(gap + dual / self.rho, self.lam, self.a, self.xi, self.rho)
            change = (theta - state["theta"][pairs]) - (gap - theta)
            offset[i] += change.sum(0)
            offset[j] -= change
            state["theta"][pairs], state["dual"][pairs], state["updated"][pairs] = (
                theta,
                dual + self.rho * (gap - theta),
                True,
            )
        if "model" in state:
            state["model"] = uploads.mean("model")

    def clusters(self, server: Server) -> Tensor:
        """The connected components of the pairs closer than the threshold, numbered from 0."""
        state = server.state
        distances = torch.where(state["updated"], state["theta"].norm(dim=1), torch.pdist(state["models"]))
        links = squareform((distances < self.threshold).cpu().numpy())
        return torch.from_numpy(connected_components(links, directed=False)[1]).long()

    def scoring_message(self, server: Server, clients: Sequence[int]) -> State:
        if not self.cluster_models:
            return {}
        labels, models = self.clusters(server), server.state["models"]
        shares = ((labels[list(clients), None] == labels) * torch.tensor(server.sizes)).to(models)
        return {"cluster": shares / shares.sum(1, keepdim=True) @ models}

    def describe_clients(self, server: Server) -> Mapping[str, Sequence[Any]]:
        return {"cluster": self.clusters(server).tolist()}


class FPFC(Algorithm):
    """Minimises Σ f_i(v_i) + (1/2K) Σ_ij P(‖v_i − v_j‖), where P is the smoothed SCAD penalty, by ADMM::

        server to i:  ζ_i = (1/K) Σ_j (v_j + θ_ij − u_ij/ρ)
        client:       v_i ← v_i − η [g_i(v_i) + ρ (v_i − ζ_i)]
        each pair in the round:  θ_ij = prox(v_i − v_j + u_ij/ρ),  u_ij ← u_ij + ρ (v_i − v_j − θ_ij)

    Clients linked by ‖θ_ij‖ < threshold form a cluster, which ``clients.csv`` lists. Yu et al., "Clustered Federated
    Learning based on Nonconvex Pairwise Fusion", 2022.

    Args:
        lam: The penalty λ. Models more than aλ apart feel no pull.
        a: SCAD's shape, above 2.
        xi: The smoothing ξ, below λ.
        rho: ADMM's penalty ρ, above 1/(a − 1).
        threshold: The distance below which two clients are linked, at least ξ.
        part: What is fused. With ``head``, the body is averaged as in FedPer. The server holds K² copies of it.
        cluster_models: Give each client its cluster's mean, weighted by samples, in place of its own model.
        epochs: Local epochs a round, in place of steps.
        steps: Local steps a round (default 10).
    """

    def __init__(
        self,
        lam: float = 0.6,
        a: float = 3.7,
        xi: float = 1e-3,
        rho: float = 1.0,
        threshold: float = 0.1,
        part: Literal["all", "head"] = "all",
        cluster_models: bool = False,
        epochs: int | None = None,
        steps: int | None = None,
    ) -> None:
        server = FPFCServer(lam, a, xi, rho, threshold, part, cluster_models)
        super().__init__(FPFCClient(Work.of(epochs, steps, Work(steps=10)), rho, part), server)
