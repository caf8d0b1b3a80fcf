"""FedProto: clients keep their models, and share the mean features of each class."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from plfed.algorithms.api import (
    Aggregator,
    Algorithm,
    Amount,
    Cohort,
    Evaluation,
    ModelPass,
    Objective,
    PredictionRule,
    RuledWeights,
    Server,
    State,
    Uploads,
    Weights,
    Work,
)
from plfed.algorithms.local import LocalClient
from plfed.utils.checks import check_choice, check_range


def alignment(message: State, lam: float) -> Objective:
    """The module's loss plus λ times the mean of ‖z − P_y‖² / D, which is 0 for a class without a prototype."""

    def penalty(seen: Evaluation) -> Tensor:
        errors = (seen.features - message["prototypes"][seen.labels]).square()
        return lam * (errors.mean(1) * message["known"][seen.labels]).mean()

    return Objective(penalty)


def no_prototypes(server: Server) -> State:
    prototypes = server.initial.params.new_zeros(server.task.classes, server.task.features)
    return {"prototypes": prototypes, "known": prototypes.new_zeros(len(prototypes), dtype=torch.bool)}


def update_prototypes(server: Server, sums: Tensor, counts: Tensor) -> None:
    """Each class's prototype becomes its sum over its count. A class that nobody sent keeps the one that it has."""
    sent, means = counts > 0, sums / counts.clamp(min=1).unsqueeze(1)
    server.state["prototypes"] = torch.where(sent.unsqueeze(1), means, server.state["prototypes"])
    server.state["known"] = server.state["known"] | sent


@dataclass
class NearestPrototype(PredictionRule):
    """The logits are −‖z − P_c‖². A class without a prototype lies far behind the others."""

    prototypes: Tensor
    known: Tensor

    def __call__(self, seen: ModelPass) -> Tensor:
        logits = -(seen.features.unsqueeze(1) - self.prototypes).square().sum(2)
        return torch.where(self.known, logits, logits.amin(1, keepdim=True) - 30)


class FedProtoClient(LocalClient):
    needs = ("classes", "features")

    def __init__(self, work: Work, lam: float, predict: str) -> None:
        self.work, self.lam = work, check_range("lam", lam)
        self.by_prototypes = check_choice("predict", predict, ("prototypes", "head")) == "prototypes"

    def local_update(self, cohort: Cohort, message: State) -> State:
        v = cohort.fit(cohort.state["model"], cohort.batches(self.work), loss=alignment(message, self.lam))
        return {"means": cohort.class_means(v), "held": cohort.class_counts().clamp(max=1)}

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        if not (self.by_prototypes and message["known"].any()):
            return cohort.state["model"]
        rule = NearestPrototype(message["prototypes"], message["known"])
        return RuledWeights(cohort.state["model"], [rule] * len(cohort))

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        cohort.fit(cohort.state["model"], cohort.batches(work or Work(epochs=10)), loss=alignment(message, self.lam))
        return self.personalize(cohort, message)


class FedProtoServer(Aggregator):
    summed = sparse = ("means", "held")

    def initial_state(self, server: Server) -> State:
        return no_prototypes(server)

    def message(self, server: Server) -> State:
        return dict(server.state)

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        update_prototypes(server, uploads.sum("means"), uploads.sum("held"))


class FedProto(Algorithm):
    """Each client trains its own model, whose features z are pulled towards the prototype P_y of their class::

        loss:    CE + λ · mean of ‖z − P_y‖² / D
        client:  after training, sends the mean z of each class that it holds
        server:  P_c = the plain mean of those

    Tan et al., "FedProto: Federated Prototype Learning across Heterogeneous Clients", 2022.

    Args:
        lam: The weight λ of the pull; 0 trains as Local.
        predict: Whether a client predicts the nearest of all the ``prototypes``, or with its ``head``.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    alike, reveals = ("classes", "features"), ("statistics",)

    def __init__(
        self,
        lam: float = 1.0,
        predict: Literal["prototypes", "head"] = "prototypes",
        epochs: Amount | None = None,
        steps: Amount | None = None,
    ) -> None:
        super().__init__(FedProtoClient(Work.of(epochs, steps), lam, predict), FedProtoServer())
