"""FedTGP: FedProto, with prototypes that the server trains to lie apart."""

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Server, State, Uploads, Work
from plfed.algorithms.fedproto import FedProtoClient, no_prototypes
from plfed.utils.checks import check_count, check_positive, check_range


def widest_gap(means: Tensor) -> Tensor:
    """The largest distance from a row of ``means`` to the nearest other."""
    return (means.unsqueeze(1) - means).norm(dim=2).fill_diagonal_(torch.inf).amin(1).max()


def generate(e: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return F.linear(F.linear(e, w1, b1).relu(), w2, b2)


class FedTGPServer(Aggregator):
    stacked = sparse = ("means", "held")

    def __init__(self, margin: float, epochs: int, lr: float, batch_size: int) -> None:
        self.margin, self.epochs = check_range("margin", margin), check_count("server_epochs", epochs)
        self.lr, self.batch_size = check_positive("server_lr", lr), check_count("server_batch_size", batch_size)

    def initial_state(self, server: Server) -> State:
        random, d = server.random("generator"), server.task.features
        layers = [random.uniform(-1, 1, shape) / d**0.5 for shape in ((d, d), d, (d, d), d)]
        drawn = [random.standard_normal((server.task.classes, d)), *layers]
        return no_prototypes(server) | {"generator": list(map(server.initial.params.new_tensor, drawn))}

    def message(self, server: Server) -> State:
        return {key: server.state[key] for key in ("prototypes", "known")}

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
