"""FedProto and its variants FedTGP and FD: clients keep their models, and share a mean for each class."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.local import LocalClient
from plfed.algorithms.outputs import Evaluation, ModelPass, Objective, PredictionRule, RuledWeights
from plfed.utils.checks import check_choice, check_count, check_positive, check_range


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
        return {key: server.state[key] for key in ("prototypes", "known")}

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


def widest_gap(means: Tensor) -> Tensor:
    """The largest distance from a row of ``means`` to the nearest other."""
    return (means.unsqueeze(1) - means).norm(dim=2).fill_diagonal_(torch.inf).amin(1).max()


def generate(e: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return F.linear(F.linear(e, w1, b1).relu(), w2, b2)


class FedTGPServer(FedProtoServer):
    stacked, summed = ("means", "held"), ()  # type: ignore[assignment]

    def __init__(self, margin: float, epochs: int, lr: float, batch_size: int) -> None:
        self.margin, self.epochs = check_range("margin", margin), check_count("server_epochs", epochs)
        self.lr, self.batch_size = check_positive("server_lr", lr), check_count("server_batch_size", batch_size)

    def initial_state(self, server: Server) -> State:
        random, d = server.random("generator"), server.task.features
        layers = [random.uniform(-1, 1, shape) / d**0.5 for shape in ((d, d), d, (d, d), d)]
        drawn = [random.standard_normal((server.task.classes, d)), *layers]
        return no_prototypes(server) | {"generator": list(map(server.initial.params.new_tensor, drawn))}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        means, held, random = uploads.stack("means"), uploads.stack("held"), server.random("order")
        centres = (means.sum(0) / held.sum(0).unsqueeze(1))[held.any(0)]
        server.log("margin", margin := widest_gap(centres).clamp(max=self.margin))
        mu, labels = means[held > 0], held.nonzero()[:, 1]
        margins = margin * F.one_hot(labels, held.shape[1])
        theta = [tensor.clone().requires_grad_() for tensor in server.state["generator"]]
        for _ in range(self.epochs):
            for rows in torch.from_numpy(random.permutation(len(mu))).to(mu.device).split(self.batch_size):
                with torch.enable_grad():
                    distances = (mu[rows].unsqueeze(1) - generate(*theta)).norm(dim=2)
                    loss = F.cross_entropy(-distances - margins[rows], labels[rows])
                for tensor, gradient in zip(theta, torch.autograd.grad(loss, theta), strict=True):
                    tensor.sub_(gradient, alpha=self.lr)
        known = torch.ones_like(server.state["known"])
        server.state |= {"generator": [t.detach() for t in theta], "prototypes": generate(*theta), "known": known}


class FedTGP(Algorithm):
    """Clients are FedProto's. The server trains P_c = F(e_c), with F a network of two layers, on their means μ_kc::

        δ = min(τ, max_c min_{c'≠c} ‖μ̄_c − μ̄_c'‖),      loss = CE over j of −(‖μ_kc − P_j‖ + δ [j = c])

    Zhang et al., "FedTGP: Trainable Global Prototypes with Adaptive-Margin-Enhanced Contrastive Learning", 2024.

    Args:
        lam: The weight λ of the clients' pull. The authors' 10 is for a learning rate of 0.01, and unstable at 0.05.
        margin: The largest margin τ.
        server_epochs: The server's passes over the means in a round.
        server_lr: The size of its gradient steps.
        server_batch_size: The means in each step.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    alike, reveals = ("classes", "features"), ("statistics",)

    def __init__(
        self,
        lam: float = 2.0,
        margin: float = 100.0,
        server_epochs: int = 100,
        server_lr: float = 0.01,
        server_batch_size: int = 32,
        epochs: Amount | None = None,
        steps: Amount | None = None,
    ) -> None:
        server = FedTGPServer(margin, server_epochs, server_lr, server_batch_size)
        super().__init__(FedProtoClient(Work.of(epochs, steps), lam, "prototypes"), server)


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
