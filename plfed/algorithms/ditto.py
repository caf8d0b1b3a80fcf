"""Ditto: a global model, and personal models that are pulled towards it."""

from plfed.algorithms.api import Algorithm, Amount, Cohort, State, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.local import LocalClient
from plfed.algorithms.reducers import Mean, Reducer
from plfed.utils.checks import check_range


class DittoClient(LocalClient):
    privacy_levels = ("client", "sample")

    def __init__(self, work: Work, personal_work: Work, mu: float) -> None:
        self.work, self.personal_work, self.mu = work, personal_work, check_range("mu", mu)

    def local_update(self, cohort: Cohort, message: State) -> State:
        self.fit_personal(cohort, cohort.state["model"], message["model"], self.personal_work)
        return {"model": cohort.fit(cohort.model(message["model"]), cohort.batches(self.work))}

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        return self.fit_personal(cohort, cohort.model(message["model"]), message["model"], work or Work(epochs=10))

    def fit_personal(self, cohort: Cohort, v: Weights, w: Weights, work: Work) -> Weights:
        return cohort.fit(v, cohort.batches(work), correction=lambda vk, _: self.mu * (vk - w), name="personal")


class Ditto(Algorithm):
    """FedAvg, beside a personal model on each client: v_k ← v_k − η [g_k(v_k) + μ (v_k − w)].

    w is the model received this round, and v_k is never reset. Li et al., "Ditto: Fair and Robust Federated Learning
    Through Personalization", 2021.

    Args:
        mu: The strength μ of the pull (the authors' λ); 0 is Local.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        personal_epochs: Epochs for the personal model (default: as for the global one).
        personal_steps: Steps for the personal model, in place of epochs.
        reducer: Combines the updates (default: the mean, uniform).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        mu: float = 1.0,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        personal_epochs: Amount | None = None,
        personal_steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        work = Work.of(epochs, steps)
        client = DittoClient(work, Work.of(personal_epochs, personal_steps, work, "personal_"), mu)
        super().__init__(client, Averaging("all", reducer or Mean("uniform"), server_optimizer))
