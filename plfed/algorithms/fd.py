"""Federated distillation: clients keep their models, and share the mean logits of each class."""

from typing import Literal

from torch import Tensor

from plfed.algorithms.api import Algorithm, Amount, Cohort, Evaluation, Objective, Server, State, Weights, Work
from plfed.algorithms.fedproto import FedProtoServer
from plfed.algorithms.local import LocalClient
from plfed.utils.checks import check_choice, check_range


class FDClient(LocalClient):
    needs = ("classes",)

    def __init__(self, work: Work, lam: float, distance: str) -> None:
        self.work, self.lam = work, check_range("lam", lam)
        self.squares = check_choice("distance", distance, ("ce", "mse")) == "mse"

    def train(self, cohort: Cohort, message: State, work: Work) -> Weights:
        def penalty(seen: Evaluation) -> Tensor:
            z, teacher = seen.logits, message["prototypes"][seen.labels]
            gaps = (z - teacher).square().mean(1) if self.squares else -(teacher.softmax(1) * z.log_softmax(1)).sum(1)
            return self.lam * (gaps * message["known"][seen.labels]).mean()

        return cohort.fit(cohort.state["model"], cohort.batches(work), loss=Objective(penalty))

    def local_update(self, cohort: Cohort, message: State) -> State:
        found = cohort.evaluate_all(self.train(cohort, message, self.work))
        means = cohort.class_means([seen._replace(features=seen.logits) for seen in found])
        return {"means": means, "held": cohort.class_counts().clamp(max=1)}

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        return self.train(cohort, message, work or Work(epochs=10))


class FDServer(FedProtoServer):
    def initial_state(self, server: Server) -> State:
        logits = server.initial.params.new_zeros(server.task.classes, server.task.classes)
        return {"prototypes": logits, "known": logits[0].bool()}


class FD(Algorithm):
    """Each client trains its own model on CE + λ CE(logits, softmax(L_y)), and sends its mean logits of each class.

    L_c is the plain mean of those. Jeong et al., "Communication-Efficient On-Device Machine Learning", 2018.

    Args:
        lam: The weight λ of the teacher; 0 trains as Local.
        distance: ``ce`` as above, or ``mse`` for the mean squared difference of the logits from L_y.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    alike, reveals = ("classes",), ("statistics",)

    def __init__(
        self,
        lam: float = 1.0,
        distance: Literal["ce", "mse"] = "ce",
        epochs: Amount | None = None,
        steps: Amount | None = None,
    ) -> None:
        super().__init__(FDClient(Work.of(epochs, steps), lam, distance), FDServer())
