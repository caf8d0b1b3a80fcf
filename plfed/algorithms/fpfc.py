"""FPFC: a fusion penalty that finds clusters of clients."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Batch, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import shared_part, without_buffers
from plfed.algorithms.fedper import SplitClient
from plfed.utils.checks import check_choice, check_positive, check_range


def scad_prox(delta: Tensor, lam: float, a: float, xi: float, rho: float) -> Tensor:
    """argmin_θ P(‖θ‖) + (ρ/2) ‖θ − δ‖² for each row δ, where P is the smoothed SCAD penalty."""
    r = delta.norm(dim=-1, keepdim=True)
    scale = torch.where(r > a * lam, 1, (1 - a * lam / ((a - 1) * rho * r)).clamp(min=0) / (1 - 1 / ((a - 1) * rho)))
    scale = torch.where(r <= lam + lam / rho, 1 - lam / (rho * r), scale)
    return torch.where(r <= xi + lam / rho, xi * rho / (lam + xi * rho), scale) * delta


def pair_rows(i: Tensor | int, j: Tensor, count: int) -> Tensor:
    """Where the pairs {i, j} lie in a table that lists (0, 1), (0, 2), ... for ``count`` clients."""
    first, second = j.clamp(max=i), j.clamp(min=i)
    return first * (2 * count - first - 1) // 2 + second - first - 1


class FPFCClient(SplitClient):
    privacy_levels = ("sample",)

    def __init__(self, work: Work, rho: float, part: str) -> None:
        self.work, self.rho, self.private = work, rho, part

    def local_update(self, cohort: Cohort, message: State) -> State:
        v, fused = self.personalize(cohort, message), cohort.state["model"].part
        columns = v.part.columns(fused)

        def correction(vk: Weights, batch: Batch) -> Tensor:
            pull = torch.zeros_like(vk.params)
            pull[:, columns] = self.rho * (vk.params[:, columns] - message["anchor"][batch.rows])
            return pull

        cohort.state["model"] = cohort.fit(v, cohort.batches(self.work), correction=correction).select(fused)
        upload = {"fused": without_buffers(cohort.state["model"])}
        return upload | {"model": v.select(~fused)} if "model" in message else upload

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        if "cluster" in message:
            cohort.state["model"].params.copy_(message["cluster"])
        return super().personalize(cohort, message)


class FPFCServer(Aggregator):
    """Keeps every v_i, and θ_ij and u_ij for i < j alone, a row a pair, as both are antisymmetric."""

    privacy_levels = ("sample",)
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
        hints = {"all": "Set `part: head` to fuse the heads alone", "head": "Use fewer clients or a smaller head"}
        server.check_memory(count**2 * fused.params.nbytes, hints[self.part])
        theta = fused.params.new_zeros(count * (count - 1) // 2, fused.part.size)
        updated = theta.new_zeros(len(theta), dtype=torch.bool)
        state = {"models": fused.params.repeat(count, 1), "theta": theta, "dual": theta.clone(), "updated": updated}
        return state | {"model": server.initial.select(~fused.part).clone()} if ~fused.part else state

    def personal_message(self, server: Server, clients: Sequence[int]) -> State:
        """Each ζ_i. It is summed afresh, as a running sum would drift from the tables in float32."""
        state, count = server.state, server.num_clients
        i, j = torch.tensor(clients).unsqueeze(1), torch.arange(count)
        rows = pair_rows(i, j, count).clamp(min=0).to(state["theta"].device)
        signs = (j - i).sign().to(state["theta"])  # 0 for j = i, whose row is no pair's.
        theta, dual = (F.embedding_bag(rows, state[k], per_sample_weights=signs, mode="sum") for k in ("theta", "dual"))
        return {"anchor": (state["models"].sum(0) + theta - dual / self.rho) / count}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        state, active = server.state, sorted(uploads.clients)
        v, dual = state["models"], state["dual"]
        v[uploads.clients] = uploads.stack("fused").params
        indices = torch.tensor(active, device=v.device)
        for position, i in enumerate(active[:-1]):
            j = indices[position + 1 :]
            rows, gap = pair_rows(i, j, server.num_clients), v[i] - v[j]
            state["theta"][rows] = theta = scad_prox(gap + dual[rows] / self.rho, self.lam, self.a, self.xi, self.rho)
            dual[rows] += self.rho * (gap - theta)
            state["updated"][rows] = True
        if "model" in state:
            state["model"] = uploads.mean("model")

    def clusters(self, server: Server) -> Tensor:
        """The connected components of the pairs closer than the threshold, numbered from 0.

        A pair that was never updated has θ_ij = 0 and only looks fused, so ‖v_i − v_j‖ stands in for it.
        """
        from scipy.sparse.csgraph import connected_components
        from scipy.spatial.distance import squareform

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

    def describe_clients(self, server: Server) -> State:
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

    reveals = ("personal",)

    def __init__(
        self,
        lam: float = 0.6,
        a: float = 3.7,
        xi: float = 1e-3,
        rho: float = 1.0,
        threshold: float = 0.1,
        part: Literal["all", "head"] = "all",
        cluster_models: bool = False,
        epochs: Amount | None = None,
        steps: Amount | None = None,
    ) -> None:
        server = FPFCServer(lam, a, xi, rho, threshold, part, cluster_models)
        super().__init__(FPFCClient(Work.of(epochs, steps, Work(steps=10)), rho, part), server)
