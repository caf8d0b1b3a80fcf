"""GPFL: one body, whose features are conditioned once for everyone and once for the client."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.algorithms.api import Algorithm, Amount, Cohort, State, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.fedper import SplitClient
from plfed.algorithms.reducers import Reducer
from plfed.models.gpfl import GPFLModel
from plfed.utils.checks import check_range


class GPFLClient(SplitClient):
    needs = (GPFLModel, "classes")

    def __init__(self, work: Work, lam: float, mu: float) -> None:
        super().__init__(work, "head")
        self.lam, self.mu = check_range("lam", lam), check_range("mu", mu)

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        w, table = super().personalize(cohort, message), message["model"].named()["body.table"]
        w.buffers["head.context"][:, 0] = cohort.class_counts() / cohort.sizes @ table
        return w

    def local_update(self, cohort: Cohort, message: State) -> State:
        w, table = self.personalize(cohort, message), message["model"].named()["body.table"]
        generic, decay = table.mean(0, keepdim=True), torch.zeros_like(w.params[0])
        for name, view in w.part.split(decay).items():
            view.fill_(self.mu if name.startswith(("body.table", "body.gamma.", "body.beta.")) else 0)

        def loss(module: GPFLModel, data: Any) -> Tensor:
            inputs, target = module.split_batch(data)
            contexts = torch.stack([generic, module.head.context])  # type: ignore[list-item]
            z_g, z_p = module.body.transform(module.body.encoder(inputs), contexts).to(table.dtype)
            cosines, labels = F.normalize(z_g, dim=1) @ F.normalize(module.body.table, dim=1).T, target.flatten().long()
            guidance = F.cross_entropy(cosines, labels) + self.lam * (z_g - table[labels]).norm()
            return module.loss(module.head(z_p), target) + guidance

        cohort.fit(w, cohort.batches(self.work), correction=lambda wk, _: decay * wk.params, loss=loss)
        cohort.state["model"] = w.select("head")
        return {"model": w.select("body")}


class GPFL(Algorithm):
    """Clients share a body φ, a table T with a row a class, and two networks γ and β. With T̂ the received table::

        t(z, s) = ReLU((1 + γ(s)) ⊙ z + β(s)),   z_G = t(z, mean_c T̂_c),   z_P = t(z, Σ_c π_kc T̂_c)
        loss = CE on h_k(z_P) + CE on the logits cos(z_G, T_c) + λ ‖z_G − T̂_y‖

    π_kc is the share of class c on client k, and the norm spans the batch. The model must be a
    :class:`~plfed.models.GPFLModel`. Zhang et al., "GPFL: Simultaneously Learning Global and Personalized Feature
    Information for Personalized Federated Learning", 2023.

    Args:
        lam: The weight λ of the distance to the table.
        mu: The weight decay μ of T, γ and β.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        lam: float = 0.01,
        mu: float = 0.1,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        super().__init__(GPFLClient(Work.of(epochs, steps), lam, mu), Averaging("body", reducer, server_optimizer))
