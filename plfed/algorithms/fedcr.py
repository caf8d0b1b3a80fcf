"""FedCR: stochastic features, aligned to a Gaussian for each class."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.algorithms.api import Algorithm, Amount, Batch, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.fedper import SplitClient
from plfed.algorithms.reducers import Mean, Reducer
from plfed.models import GaussianHead
from plfed.utils.checks import check_choice, check_count, check_range


def gaussian_kl(mean: Tensor, variance: Tensor, other_mean: Tensor, other_variance: Tensor) -> Tensor:
    """KL(N(mean, variance) ‖ N(other_mean, other_variance)), summed over the last dimension."""
    ratio = variance / other_variance
    return (ratio - ratio.log() + (mean - other_mean).square() / other_variance - 1).sum(-1) / 2


class FedCRClient(SplitClient):
    def __init__(self, work: Work, kl_weight: float, samples: int, product: str) -> None:
        super().__init__(work, "head")
        self.kl_weight, self.samples = check_range("kl_weight", kl_weight), check_count("samples", samples)
        self.geometric = check_choice("product", product, ("plain", "geometric")) == "geometric"

    def initial_state(self, model: Weights) -> State:
        if not model.part.resolve(lambda layer: isinstance(layer, GaussianHead)):
            raise TypeError("FedCR needs stochastic features. Use `plfed.models.GaussianModel`, which wraps any body.")
        return super().initial_state(model)

    def local_update(self, cohort: Cohort, message: State) -> State:
        w, (classes, width) = cohort.model(message["model"], cohort.state["model"]), message["mean"].shape
        precision, weighted = w.params.new_zeros(2, len(cohort), classes, width)
        counts = w.params.new_zeros(len(cohort), classes, 1)
        last_epochs = [(own.epochs or 1) - 1 for own in cohort.resolve(self.work)]
        last_epoch = counts.new_tensor(last_epochs).view(-1, 1, 1)

        def loss(module: Any, data: Any, noise: Tensor) -> dict[str, Tensor]:
            inputs, target = module.split_batch(data)
            labels = target.argmax(1) if target[0].numel() > 1 else target.flatten().long()
            mean, std = (tensor.to(noise.dtype) for tensor in module.encode(inputs))
            fit = module.loss(module.classify((mean + std * noise).flatten(0, 1)), torch.cat([target] * self.samples))
            kl = gaussian_kl(message["mean"][labels], message["variance"][labels], mean, std.square()).mean()
            return {"loss": fit + self.kl_weight * kl, "mean": mean, "precision": std.pow(-2), "target": labels}

        def batches() -> Iterator[Batch]:
            for batch in cohort.batches(self.work):
                batch.extras["noise"] = cohort.noise((self.samples, batch.size, width), "features", batch)
                yield batch
                if batch.epoch in last_epochs:
                    members = F.one_hot(batch.outputs["target"], classes).mT.to(counts)
                    members *= last_epoch[batch.rows] == batch.epoch
                    precision[batch.rows] += members @ batch.outputs["precision"]
                    weighted[batch.rows] += members @ (batch.outputs["precision"] * batch.outputs["mean"])
                    counts[batch.rows] += members.sum(2, keepdim=True)

        cohort.state["model"] = cohort.fit(w, batches(), loss=loss).select("head")
        root = counts.clamp(min=1) if self.geometric else 1
        experts = {"precision": precision / root, "weighted": weighted / root, "present": (counts > 0).to(counts)}
        return {"model": w.select("body"), **experts}


class FedCRServer(Averaging):
    def initial_state(self, server: Server) -> State:
        zeros = torch.zeros_like(next(iter(server.initial.select("head").named().values())))  # [classes, Z]
        return super().initial_state(server) | {"mean": zeros, "variance": zeros + 1}

    def message(self, server: Server) -> State:
        return {key: server.state[key] for key in ("model", "mean", "variance")}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        super().aggregate(server, uploads)
        state, present = server.state, uploads.mean("present") > 0
        variance = 1 / (1 + len(uploads) * uploads.mean("precision"))
        state["mean"] = torch.where(present, variance * len(uploads) * uploads.mean("weighted"), state["mean"])
        state["variance"] = torch.where(present, variance, state["variance"])


class FedCR(Algorithm):
    """FedPer on features z ~ N(μ_x, σ_x²), which are pulled towards the server's Gaussian for their class::

        loss:    mean over M draws of CE(head(z), y)  +  β KL(N(μ_y, σ_y²) ‖ N(μ_x, σ_x²))
        client:  for each class, the product of its samples' Gaussians in the last epoch
        server:  1/σ_c² = 1 + Σ_k 1/σ_kc²,   μ_c = σ_c² Σ_k μ_kc/σ_kc²

    The model must be a :class:`~plfed.models.GaussianModel`. Zhang et al., "FedCR: Personalized Federated Learning
    Based on Across-Client Common Representation with Conditional Mutual Information Regularization", 2023.

    Args:
        kl_weight: The weight β of the divergence.
        samples: The draws M for each training sample.
        product: The ``plain`` product of the authors' code, or the ``geometric`` mean, with N times the variance.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the bodies (default: the mean, uniform).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    reveals = ("statistics",)

    def __init__(
        self,
        kl_weight: float = 1e-4,
        samples: int = 18,
        product: Literal["plain", "geometric"] = "plain",
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        server = FedCRServer("body", reducer or Mean("uniform"), server_optimizer)
        if server.weighting != "uniform":
            raise ValueError('FedCR multiplies the clients\' Gaussians unweighted. Use `Mean(weighting="uniform")`.')
        super().__init__(FedCRClient(Work.of(epochs, steps), kl_weight, samples, product), server)
