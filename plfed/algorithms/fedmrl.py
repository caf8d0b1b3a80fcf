"""FedMRL: a private and a small shared model, whose features are fused into nested representations."""

from typing import Any

from torch import Tensor

from plfed.algorithms.api import Algorithm, Amount, Cohort, State, Weights, Work
from plfed.algorithms.averaging import Averaging
from plfed.algorithms.fedper import SplitClient
from plfed.models.paired import FedMRLModel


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
