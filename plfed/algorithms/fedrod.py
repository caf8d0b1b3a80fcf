"""FedRoD: a shared model that is trained as if the classes were balanced, and a private head on top of it."""

from dataclasses import dataclass

from torch import Tensor

from plfed.algorithms.api import Algorithm, Amount, Cohort, State, Weights, Work
from plfed.algorithms.averaging import Averaging, FedAvgClient, ServerOptimizer
from plfed.algorithms.outputs import ModelPass, Objective, PredictionRule, RuledWeights
from plfed.algorithms.reducers import Reducer


@dataclass
class AddedHead(PredictionRule):
    """Adds the logits of a second head."""

    head: dict[str, Tensor]

    def __call__(self, seen: ModelPass) -> Tensor:
        return seen.logits + seen.rerun(self.head)


class FedRoDClient(FedAvgClient):
    needs = ("classes", "features", "one head")

    def initial_state(self, model: Weights) -> State:
        return {"head": model.select("head")}

    def local_update(self, cohort: Cohort, message: State) -> State:
        w, own = cohort.model(message["model"]), cohort.model(message["model"], cohort.state["head"])
        prior = cohort.class_counts().clamp(min=1e-30).log().unsqueeze(1)  # An absent class gets no probability.
        with (
            cohort.stepping(w, loss=Objective(keep=True)) as step_shared,
            cohort.stepping(own, "head", loss=Objective(), name="personal") as step_private,
        ):
            for batch in cohort.batches(self.work):
                step_shared(batch := batch.with_extras(shift=prior[batch.rows]))
                step_private(cohort.head_batch(batch).with_extras(shift=batch.outputs["logits"]))
        cohort.state["head"] = own.select("head")
        return {"model": w}

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        w, head = cohort.model(message["model"]), cohort.state["head"]
        if cohort.task.linear_head:
            return w.load(w.select("head") + head.params)
        return RuledWeights(w, [AddedHead(head[row].named()) for row in range(len(cohort))])

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        w, batches = message["model"], cohort.batches(work or Work(epochs=10))
        shifted = (batch.with_extras(shift=cohort.evaluate(w, batch).logits) for batch in batches)
        own = cohort.fit(cohort.model(w, cohort.state["head"]), shifted, "head", loss=Objective())
        cohort.state["head"] = own.select("head")
        return self.personalize(cohort, message)


class FedRoD(Algorithm):
    """A shared model (φ, h) and a private head h_k step on each batch, from one forward pass::

        (φ, h):  CE on the logits h(z)_c + log n_kc
        h_k:     CE on the logits h(z) + h_k(z),  with z and h(z) held constant

    The server averages (φ, h), and a client predicts h(z) + h_k(z). Chen and Chao, "On Bridging Generic and
    Personalized Federated Learning for Image Classification", 2022, without its hypernetwork.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        super().__init__(FedRoDClient(Work.of(epochs, steps)), Averaging("all", reducer, server_optimizer))
