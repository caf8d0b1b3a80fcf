"""FedCP: a gate divides each sample's features between a private and a shared head."""

from typing import Any

import torch
from torch import Tensor

from plfed.algorithms.api import Algorithm, Amount, Batch, Cohort, State, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.fedper import SplitClient
from plfed.algorithms.reducers import Reducer
from plfed.models.fedcp import FedCPModel
from plfed.utils.checks import check_range

BANDWIDTHS = (10, 15, 20, 50)


def squared_mmd(x: Tensor, y: Tensor) -> Tensor:
    """The biased estimate from two batches of equal size, with the kernel Σ_b exp(−distance² / 2b)."""
    points = torch.cat([x, y])
    norms = points.square().sum(1)
    distances = norms + norms.unsqueeze(1) - 2 * points @ points.T
    kernel, size = sum((distances / (-2 * bandwidth)).exp() for bandwidth in BANDWIDTHS), len(x)
    signs = torch.cat([x.new_ones(size), -x.new_ones(size)]) / size
    return signs @ kernel @ signs


def encode(module: FedCPModel, data: Any) -> Tensor:
    return module.body.encoder(module.split_batch(data)[0])


class FedCPClient(SplitClient):
    needs = (FedCPModel, "classes")

    def __init__(self, work: Work, lam: float) -> None:
        super().__init__(work, "head")
        self.lam = check_range("lam", lam)

    def loss(self, module: FedCPModel, data: Any, context: Tensor, noise: Tensor, anchors: Tensor) -> Tensor:
        z = encode(module, data)
        fit = module.loss(module.classify(z, context, noise), module.split_batch(data)[1])
        with torch.autocast(z.device.type, enabled=False):
            return fit + self.lam * squared_mmd(z.to(noise.dtype), anchors.to(noise.dtype))

    def local_update(self, cohort: Cohort, message: State) -> State:
        w, received = self.personalize(cohort, message), cohort.model(message["model"])[0]
        context, shared_head = FedCPModel.context(w.named()["head.0.weight"]), w.part.resolve("body.shared_head.*")

        def prepared(batch: Batch) -> Batch:
            anchors = cohort.evaluate(received, batch, encode)
            uniform = torch.special.ndtr(cohort.noise(anchors.shape[1:], "gate", batch))
            # The difference of two Gumbel draws is a logistic one.
            return batch.with_extras(context=context[batch.rows], noise=uniform.logit(1e-7), anchors=anchors)

        cohort.fit(w, map(prepared, cohort.batches(self.work)), ~shared_head, loss=self.loss)
        cohort.state["model"] = w.select("head")
        w.load(w.select(shared_head) + (w.select("head") - w.select(shared_head)) / 2)
        return {"model": w.select("body")}


class FedCP(Algorithm):
    """A client trains the body, a gate and its own head h_k, beside the server's frozen head h::

        r = the gate's Gumbel softmax of z ⊙ s,  where s is the sum of h_k's rows as the visit starts, of length 1
        loss = CE on h_k(r ⊙ z) + h((1 − r) ⊙ z)  +  λ MMD²(z, the received body's z)

    The server averages the body, the gate and (h_k + h)/2. Predictions have no Gumbel noise. The model must be a
    :class:`~plfed.models.FedCPModel`. Zhang et al., "FedCP: Separating Feature Information for Personalized Federated
    Learning via Conditional Policy", 2023.

    Args:
        lam: The weight λ of the distance between the two sets of features.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        lam: float = 5.0,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        super().__init__(FedCPClient(Work.of(epochs, steps), lam), Averaging("body", reducer, server_optimizer))
