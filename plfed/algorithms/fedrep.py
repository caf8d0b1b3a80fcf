"""FedRep: fit the head, then the body."""

from plfed.algorithms.api import Algorithm, Amount, ClientCallback, Cohort, State, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.reducers import Reducer


class FedRepClient(ClientCallback):
    privacy_levels = ("client", "sample")

    def __init__(self, head_work: Work, body_work: Work, cache_features: bool) -> None:
        self.head_work, self.body_work, self.cache_features = head_work, body_work, cache_features

    def initial_state(self, model: Weights) -> State:
        return {"model": model.select("head")}

    def local_update(self, cohort: Cohort, message: State) -> State:
        w = cohort.model(message["model"], cohort.state["model"])
        cohort.fit_part(w, self.head_work, "head", self.cache_features)
        cohort.fit_part(w, self.body_work, "body")
        cohort.state["model"] = w.select("head")
        return {"model": w.select("body")}

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        return cohort.fit_part(cohort.model(message["model"]), work or self.head_work, "head", self.cache_features)


class FedRep(Algorithm):
    """Each client fits its head h_k on the frozen body φ, then trains φ under that frozen head; the server averages φ.

    Collins et al., "Exploiting Shared Representations for Personalized Federated Learning", 2021.

    Args:
        head_epochs: Epochs for the head (default 10).
        body_epochs: Epochs for the body (default 1).
        head_steps: Steps for the head, in place of epochs.
        body_steps: Steps for the body, in place of epochs.
        cache_features: Run the frozen body once a round, on un-augmented samples. The authors' code runs it for every
            batch, with augmentation, as ``False`` does.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    alike = ("body",)

    def __init__(
        self,
        head_epochs: Amount | None = None,
        body_epochs: Amount | None = None,
        head_steps: Amount | None = None,
        body_steps: Amount | None = None,
        cache_features: bool = True,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        head = Work.of(head_epochs, head_steps, Work(epochs=10), "head_")
        body = Work.of(body_epochs, body_steps, Work(epochs=1), "body_")
        super().__init__(FedRepClient(head, body, cache_features), Averaging("body", reducer, server_optimizer))
