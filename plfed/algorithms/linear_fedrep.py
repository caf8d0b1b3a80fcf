"""FedRep for linear regression, with exact heads."""

from typing import Literal

import torch
from torch import Tensor

from plfed.algorithms.api import Algorithm, Batch, ClientCallback, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.reducers import Mean, Reducer
from plfed.utils.checks import check_choice, check_count

PROJECTED_STEPS, PROJECTED_LR = 10, 0.1


def factors(w: Weights) -> tuple[Tensor, Tensor]:
    """Views of Bᵀ, ``[..., k, d]``, and of the head, ``[..., 1, k]``."""
    tensors = list(w.part.split(w.params).values())
    sides = [w.part.slots[name].side for name in w.part.params]
    two_matrices = sides == ["body", "head"] and all(t.dim() == w.params.dim() + 1 for t in tensors)
    if not two_matrices or tensors[1].shape[-2] != 1 or any(not n.startswith("head.rescale.") for n in w.buffers):
        raise ValueError(
            "LinearFedRep needs a body `Linear(d, k, bias=False)` and a head `Linear(k, 1, bias=False)`, as "
            "`plfed.models.Linear(rank=k, bias=False)` has. For other models use FedRep."
        )
    return tensors[0], tensors[1]


def regression(cohort: Cohort, batch: Batch) -> tuple[Tensor, Tensor]:
    """A batch as X, ``[clients, b, d]``, and y, ``[clients, b, 1]``, on the scale of a ready model's last layer."""
    (x, y), scale = cohort.samples(batch), cohort.model()[0].buffers
    y = y.reshape(len(batch), batch.size, 1).to(x.dtype)
    return x.flatten(2), (y - scale["head.rescale.mean"]) / scale["head.rescale.std"] if scale else y


def least_squares(features: Tensor, y: Tensor) -> Tensor:
    """The head that fits best, as a row; with fewer samples than features, the shortest such head."""
    return (torch.linalg.pinv(features) @ y).mT


class LinearFedRepClient(ClientCallback):
    tasks = ("local_update", "moments", "descend")
    privacy_levels = ("client",)
    plain_steps = True

    def __init__(self, head_steps: int | None) -> None:
        self.head_steps = None if head_steps is None else check_count("head_steps", head_steps)

    def initial_state(self, model: Weights) -> State:
        return {} if self.head_steps is None else {"model": model.select("head")}

    def local_update(self, cohort: Cohort, message: State) -> State:
        local = super().personalize(cohort, message)
        for batch in cohort.batches(Work(steps=1)):
            w, (x, y) = local[batch.rows], regression(cohort, batch)
            basis, head = factors(w)
            body_lr, head_lr = factors(Weights(w.part, cohort.lr.expand_as(w.params), {}))
            features = x @ basis.mT
            if self.head_steps is None:
                head.copy_(least_squares(features, y))
            for _ in range(self.head_steps or 0):
                head -= head_lr * ((features @ head.mT - y).mT @ features) / batch.size
            residual = features @ head.mT - y
            cohort.log("loss", residual.square().mean((1, 2)) / 2, batch)
            basis -= body_lr * (head.mT @ (residual.mT @ x)) / batch.size
        if self.head_steps is not None:
            cohort.state["model"] = local.select("head")
        return {"model": local.select("body")}

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        return self.adapt(cohort, message, None) if self.head_steps is None else super().personalize(cohort, message)

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        personal = cohort.model(message["model"])
        for batch in cohort.full_batches():
            (basis, head), (x, y) = factors(personal[batch.rows]), regression(cohort, batch)
            head.copy_(least_squares(x @ basis.mT, y))
        return personal

    def moments(self, cohort: Cohort, message: State) -> State:
        """Each client's Σ y² x xᵀ."""
        pairs = (regression(cohort, batch) for batch in cohort.full_batches())
        return {"moment": torch.cat([(y * x).mT @ (y * x) for x, y in pairs])}

    def descend(self, cohort: Cohort, message: State) -> State:
        """Each client's unfactored regressor after a gradient step."""
        regressors = message["regressor"].unsqueeze(2).clone()
        for batch in cohort.full_batches():
            x, y = regression(cohort, batch)
            regressors[batch.rows] -= PROJECTED_LR * x.mT @ (x @ regressors[batch.rows] - y) / batch.size
        return {"regressor": regressors.squeeze(2)}


class LinearFedRepServer(Averaging):
    privacy_levels: tuple[str, ...] = ()
    stacked = ("regressor",)

    def __init__(self, init: str, reducer: Reducer, server_optimizer: ServerOptimizer | None) -> None:
        super().__init__("body", reducer, server_optimizer)
        self.init = check_choice("init", init, ("moments", "projected", "random"))
        if init == "random":  # The others ask every client again, for statistics of its data.
            self.privacy_levels = ("client",)

    def initial_state(self, server: Server) -> State:
        factors(server.initial)
        return super().initial_state(server)

    def run_round(self, server: Server) -> None:
        if server.round == 1:
            server.state["model"] = server.state["model"].with_params(self.initial_basis(server).flatten())
        super().run_round(server)

    def initial_basis(self, server: Server) -> Tensor:
        """Bᵀ, with orthonormal rows. It is random if no client answers."""
        like, everyone = factors(server.initial)[0], range(server.num_clients)
        rank, width = like.shape
        basis = torch.linalg.qr(like.new_tensor(server.random("basis").standard_normal((width, rank)))).Q.T
        if self.init == "moments" and (uploads := server.exchange(everyone, {}, task="moments")):
            basis = torch.linalg.eigh(uploads.mean("moment")).eigenvectors[:, -rank:].T
        elif self.init == "projected":
            regressors = like.new_zeros(server.num_clients, width)
            for _ in range(PROJECTED_STEPS):
                if uploads := server.exchange(everyone, {}, {"regressor": regressors}, task="descend"):
                    regressors[uploads.clients] = uploads.stack("regressor")
                    basis = torch.linalg.svd(regressors, full_matrices=len(regressors) < rank).Vh[:rank]
                    regressors = regressors @ basis.T @ basis
        return basis

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        super().aggregate(server, uploads)
        body = server.state["model"]
        q, r = torch.linalg.qr(body.params.view_as(factors(server.initial)[0]).T)
        signs = torch.where(r.diagonal() < 0, -1, 1)  # So that no column flips under the heads that clients keep.
        server.state["model"] = body.with_params((q * signs).T.flatten())


class LinearFedRep(Algorithm):
    """FedRep for y = w_iᵀ Bᵀ x with squared error. Each sampled client takes one batch X, y of b samples::

        w_i = argmin ‖y − X B w‖²
        B_i = B − (η/b) Xᵀ (X B w_i − y) w_iᵀ
        server:  B ← the Q factor of mean(B_i)

    Algorithm 2 of Collins et al., "Exploiting Shared Representations for Personalized Federated Learning", 2021. The
    initialisation is part of round 1.

    Args:
        head_steps: Gradient steps on the head in place of least squares: 1 is GD-GD, and 10 is 10GD-GD.
        init: How B starts: from the leading eigenvectors of the ``moments`` y² x xᵀ, from ten steps of ``projected``
            gradient descent on the unfactored regressors, or ``random``.
        reducer: Combines the updates (default: the mean, uniform).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    reveals = ("statistics",)

    def __init__(
        self,
        head_steps: int | None = None,
        init: Literal["moments", "projected", "random"] = "moments",
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        server = LinearFedRepServer(init, reducer or Mean("uniform"), server_optimizer)
        super().__init__(LinearFedRepClient(head_steps), server)
