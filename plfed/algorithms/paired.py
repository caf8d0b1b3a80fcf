"""FedMRL and FedKD: each client trains a private and a small shared model on one loss."""

from typing import Any

import torch
from torch import Tensor

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import Averaging, shared_part
from plfed.algorithms.fedper import SplitClient
from plfed.models.group import FedKDModel, FedMRLModel
from plfed.utils.checks import check_count, check_range


class PairedClient(SplitClient):
    """Trains both halves of a ``PairedModel`` on one ``loss(module, data)``, and sends the shared one."""

    loss: Any

    def train(self, cohort: Cohort, message: State, work: Work) -> Weights:
        return cohort.fit(self.personalize(cohort, message), cohort.batches(work), loss=self.loss)

    def local_update(self, cohort: Cohort, message: State) -> State:
        w = self.train(cohort, message, self.work)
        cohort.state["model"] = w.select("head")
        return {"model": w.select("body")}

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        return self.train(cohort, message, work or Work(epochs=10))


class FedMRLClient(PairedClient):
    needs = (FedMRLModel, "classes")

    def loss(self, module: Any, data: Any) -> Tensor:
        (x, y), (encoder, h_w), (branch, fuse, h_v) = module.split_batch(data), module.body, module.head
        r = fuse(branch((encoder(x), x)))
        return module.loss(h_v(r), y) + module.loss(h_w(r[:, : h_w.in_features]), y)


class FedMRL(Algorithm):
    """With r = R[z_v, z_w], a client trains on CE(h_v(r)) + CE(h_w(r[:d])), and predicts h_v(r).

    The server averages the small model w, of d features, by samples. The model is a ``FedMRLModel`` or a group. Yi et
    al., "Federated Model Heterogeneous Matryoshka Representation Learning", 2024.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    alike = ("shared",)

    def __init__(self, epochs: Amount | None = None, steps: Amount | None = None) -> None:
        super().__init__(FedMRLClient(Work.of(epochs, steps), "head"), Averaging("body"))


def truncated(start: Weights, end: Weights, share: float) -> tuple[Weights, Tensor]:
    """``end``, with each matrix's change cut to the singular values that hold ``share``; and each row's bytes."""
    update, lead = end - start, end.params.dim() - 1
    nbytes = torch.full(update.shape[:-1], start.nbytes, device=update.device)
    for view in end.part.split(update).values():
        if view.dim() - lead > 1:
            u, sigma, v = torch.linalg.svd((matrix := view.flatten(lead + 1)).nan_to_num(0, 0, 0), full_matrices=False)
            energy, (m, n) = sigma.square(), matrix.shape[-2:]
            kept = energy.cumsum(-1) - energy < share * energy.sum(-1, keepdim=True)
            view.mul_(0).add_(((u * (sigma * kept).unsqueeze(-2)) @ v).view_as(view))  # What is not finite stays so.
            nbytes -= (m * n - kept.sum(-1) * (m + n + 1)).clamp(min=0) * update.element_size()
    return end.with_params(start.params + update), nbytes


class FedKDClient(PairedClient):
    needs = (FedKDModel, "classes")

    def loss(self, module: Any, data: Any) -> Tensor:
        x, y = module.split_batch(data)
        z_v, z_w = module.head[0](x), module.body[0](x)
        v, w = module.head[1](z_v), module.body[1](z_w)
        labels, p_v, p_w = module.loss(v, y) + module.loss(w, y), v.log_softmax(1), w.log_softmax(1)
        divergences = ((p_v.exp() - p_w.exp()) * (p_v - p_w)).sum(1).mean()
        return labels + (divergences + 2 * (z_v - z_w @ module.head.bridge.T).square().mean()) / labels

    def local_update(self, cohort: Cohort, message: State) -> State:
        w, nbytes = truncated(message["model"], super().local_update(cohort, message)["model"], message["share"])
        return {"truncated": w, "bytes": nbytes}


class FedKDServer(Aggregator):
    summed = ("bytes",)

    def __init__(self, first: float, last: float, rounds: int) -> None:
        self.first, self.last = check_range("energy", first, 0, 1, "(]"), check_range("last_energy", last, 0, 1, "(]")
        self.rounds = check_count("ramp_rounds", rounds)

    def initial_state(self, server: Server) -> State:
        model = shared_part(server, "body")
        return {"model": model, "behind": torch.full([server.num_clients], model.nbytes, device=model.params.device)}

    def message(self, server: Server) -> State:
        share = self.first + (self.last - self.first) * min(1, (server.round - 1) / self.rounds)
        return {"model": server.state["model"], "share": share}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        """A client is sent the updates that it is ``behind`` by, or the model if that is shorter."""
        model, nbytes = truncated(server.state["model"], uploads.mean("truncated"), self.message(server)["share"])
        behind = server.state["behind"].clone()
        server.log("bytes_up", uploads.sum("bytes"))
        server.log("bytes_down", behind[uploads.clients].sum())
        behind[uploads.clients] = 0
        server.state |= {"model": model, "behind": (behind + nbytes).clamp(max=model.nbytes)}


class FedKD(Algorithm):
    """A private model v and a copy of the shared w train on one loss, in which nothing is held constant::

        CE_v + CE_w + (KL(p_v ‖ p_w) + KL(p_w ‖ p_v) + 2 MSE(z_v, W z_w)) / (CE_v + CE_w)

    The server takes the plain mean of the w. The model is a ``FedKDModel`` or a group. Wu et al.,
    "Communication-efficient federated learning via knowledge distillation", 2022.

    Args:
        energy: The share of each update matrix's squared norm that its singular values must hold, in both directions.
        last_energy: What that share rises to.
        ramp_rounds: The rounds that it takes to get there.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    alike = ("shared",)

    def __init__(
        self,
        energy: float = 0.95,
        last_energy: float = 0.98,
        ramp_rounds: int = 100,
        epochs: Amount | None = None,
        steps: Amount | None = None,
    ) -> None:
        super().__init__(FedKDClient(Work.of(epochs, steps), "head"), FedKDServer(energy, last_energy, ramp_rounds))
