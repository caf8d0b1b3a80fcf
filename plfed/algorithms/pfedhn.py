"""pFedHN: a network on the server generates each client's weights from an embedding."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import FedAvgClient, ServerOptimizer, apply_optimizer, without_buffers
from plfed.utils.checks import check_count, check_positive

LARGEST_NORM = 50.0


def generate(network: Sequence[Tensor], embeddings: Tensor) -> Tensor:
    """G(e): linear layers, given as weight, bias, weight, ..., with a ReLU after each but the last two."""
    layers = list(zip(network[::2], network[1::2], strict=True))
    for depth, (weight, bias) in enumerate(layers):
        embeddings = F.linear(embeddings.relu() if 0 < depth < len(layers) - 1 else embeddings, weight, bias)
    return embeddings


class PFedHNClient(FedAvgClient):
    def initial_state(self, model: Weights) -> State:
        return {"model": model.select(model.part.of(model.buffers))} if model.buffers else {}

    def local_update(self, cohort: Cohort, message: State) -> State:
        theta = cohort.fit(self.personalize(cohort, message), cohort.batches(self.work))
        if cohort.state:
            cohort.state["model"] = theta.select(cohort.state["model"].part)
        return {"model": without_buffers(theta)}

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        """Learn only the embedding, from the mean one, with an update after each epoch."""
        theta, embeddings = cohort.model(), message["embedding"].repeat(len(cohort), 1)
        for epoch in range(10 if work is None else work.epochs):
            start, pull_back = torch.func.vjp(partial(generate, message["network"]), embeddings)[:2]
            theta.params[:] = start
            cohort.fit(theta, cohort.batches(Work(epochs=1), f"embedding {epoch}"))
            # The step along the gradient that brings G(e) nearest to the trained weights, to first order.
            (gradient,) = pull_back(start - theta.params)
            moved = torch.func.jvp(partial(generate, message["network"]), (embeddings,), (gradient,))[1]
            size = gradient.square().sum(1, keepdim=True) / moved.square().sum(1, keepdim=True).clamp(min=1e-30)
            embeddings = embeddings - size * gradient
        return theta.with_params(generate(message["network"], embeddings))


class PFedHNServer(Aggregator):
    stacked = ("model",)
    generate = staticmethod(generate)

    def __init__(self, hidden: Sequence[int], embedding_size: int | None, optimizer: ServerOptimizer) -> None:
        self.hidden, self.optimizer = [check_count("hidden", width) for width in hidden], optimizer
        self.embedding_size = None if embedding_size is None else check_count("embedding_size", embedding_size)

    def initial_state(self, server: Server) -> State:
        """The last layer starts with zero weights and the model as its bias, so everyone starts from the model."""
        initial, random = server.initial.params, server.random("hypernetwork")
        widths = [self.embedding_size or 1 + server.num_clients // 4, *self.hidden]
        needed = 3 * (widths[-1] + 1) * initial.nbytes
        server.check_memory(needed, "Narrow the last of `hidden`, or use a smaller model")
        network = []
        for inputs, outputs in pairwise(widths):
            weight = random.standard_normal((outputs, inputs)) * (2 / inputs) ** 0.5
            network += [initial.new_tensor(weight), initial.new_zeros(outputs)]
        network += [initial.new_zeros(len(initial), widths[-1]), initial.clone()]
        embeddings = initial.new_tensor(random.standard_normal((server.num_clients, widths[0])))
        return {"network": network, "embeddings": embeddings, "optimizer": {}}

    def personal_message(self, server: Server, clients: Sequence[int]) -> State:
        theta = self.generate(server.state["network"], server.state["embeddings"][list(clients)])
        return {"model": without_buffers(server.initial).with_params(theta)}

    scoring_message = personal_message

    def newcomer_message(self, server: Server) -> State:
        return {"network": server.state["network"], "embedding": server.state["embeddings"].mean(0)}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        tensors = [server.state["embeddings"], *server.state["network"]]
        embeddings, *network = leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with torch.enable_grad():
            theta = self.generate(network, embeddings[uploads.clients])
        change = (theta.detach() - uploads.stack("model").params) / len(uploads)
        gradients = torch.autograd.grad(theta, leaves, change, materialize_grads=True)
        factor = (LARGEST_NORM / torch.nn.utils.get_total_norm(gradients)).clamp(max=1)
        clipped = [gradient.mul_(factor) for gradient in gradients]
        server.state["optimizer"] = apply_optimizer(self.optimizer, tensors, clipped, server.state["optimizer"])


class PFedHN(Algorithm):
    """The server holds a network G with weights ψ, and an embedding e_k for each client::

        client:  trains from θ_k = G(e_k), which gives Δ_k = θ_k − (the trained weights)
        server:  a step on ψ and the embeddings, with the gradient  mean_k (∂θ_k / ∂(ψ, e_k))ᵀ Δ_k

    That gradient is clipped to norm 50. A client predicts with G(e_k), and keeps only its buffers. Shamsian et al.,
    "Personalized Federated Learning using Hypernetworks", 2021.

    Args:
        server_lr: The step of the server's SGD, which has momentum 0.9 and weight decay 0.001.
        hidden: The widths of G's layers. G has about as many weights as the last of them times the model's.
        embedding_size: The length of an embedding. The default is 1 + K/4 for K clients.
        epochs: Local epochs a round, in place of steps.
        steps: Local steps a round (default 50).
        server_optimizer: A torch optimizer for the server, in place of that SGD.
    """

    reveals = ("personal",)

    def __init__(
        self,
        server_lr: float = 0.01,
        hidden: Sequence[int] = (100, 100, 100, 100),
        embedding_size: int | None = None,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        sgd = partial(torch.optim.SGD, lr=check_positive("server_lr", server_lr), momentum=0.9, weight_decay=1e-3)
        client = PFedHNClient(Work.of(epochs, steps, Work(steps=50)))
        super().__init__(client, PFedHNServer(hidden, embedding_size, server_optimizer or sgd))
