"""kNN-Per: the global model, mixed with a vote of the client's nearest training samples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from plfed.algorithms.api import Algorithm, Amount, Cohort, State, Weights, Work
from plfed.algorithms.averaging import Averaging, FedAvgClient, ServerOptimizer
from plfed.algorithms.outputs import Evaluation, ModelPass, PredictionRule, RuledWeights
from plfed.algorithms.reducers import Reducer
from plfed.utils.checks import check_count, check_positive, check_range

HELD_OUT, CANDIDATES = 0.2, 11  # λ is chosen among 0, 0.1, ..., 1.


@dataclass
class NearestNeighbours(PredictionRule):
    """Holds the features and labels of a client's training samples."""

    holds_samples = True
    features: Tensor
    labels: Tensor
    neighbours: int
    scale: float
    lam: float

    def vote(self, features: Tensor, classes: int) -> Tensor:
        centre = self.features.mean(0)
        queries, keys = features - centre, self.features - centre
        distances = keys.square().sum(1) - 2 * queries @ keys.T  # Without ‖z‖², which the softmax would cancel.
        nearest = distances.topk(min(self.neighbours, len(keys)), largest=False)
        shares = (-nearest.values / (keys.shape[1] * self.scale)).softmax(1)
        return shares.new_zeros(features.shape[0], classes).scatter_add(1, self.labels[nearest.indices], shares)

    def __call__(self, seen: ModelPass) -> Tensor:
        near = self.vote(seen.features, seen.logits.shape[1])
        return (self.lam * near + (1 - self.lam) * seen.logits.softmax(1)).clamp(min=1e-30).log()


class KNNPerClient(FedAvgClient):
    needs = ("classes", "features")

    def __init__(self, work: Work, neighbours: int, lam: float | None, scale: float) -> None:
        super().__init__(work)
        self.neighbours, self.scale = check_count("neighbours", neighbours), check_positive("scale", scale)
        self.lam = None if lam is None else check_range("lam", lam, 0, 1, "[]")

    def rule(self, store: Evaluation, lam: float) -> NearestNeighbours:
        return NearestNeighbours(store.features, store.labels, self.neighbours, self.scale, lam)

    def choose_lam(self, store: Evaluation, held: Evaluation) -> float:
        """The λ that makes the labels of ``held`` most likely."""
        near, model = self.rule(store, 1).vote(held.features, held.logits.shape[1]), held.logits.softmax(1)
        near, model = (chances.gather(1, held.labels.unsqueeze(1)) for chances in (near, model))
        lams = torch.linspace(0, 1, CANDIDATES, dtype=near.dtype, device=near.device)
        return int((lams * near + (1 - lams) * model).clamp(min=1e-30).log().sum(0).argmax()) / (CANDIDATES - 1)

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        w = message["model"]
        if self.lam is not None:
            return RuledWeights(cohort.model(w), [self.rule(store, self.lam) for store in cohort.evaluate_all(w)])
        rules = []
        for rest, held in zip(*(side.evaluate_all(w) for side in cohort.split(HELD_OUT, "lam")), strict=True):
            store = Evaluation(*map(torch.cat, zip(rest, held, strict=True)))
            rules.append(self.rule(store, self.choose_lam(rest, held)))
        return RuledWeights(cohort.model(w), rules)


class KNNPer(Algorithm):
    """Training is FedAvg. A client stores the features z_i and labels y_i of its training data, and predicts::

        p_near(c) ∝ Σ exp(−‖z − z_i‖² / (Dσ))      over those of the N nearest z_i whose y_i is c
        p = λ p_near + (1 − λ) softmax(h(z))

    A client's state dict holds that store, so an export needs ``include_samples``. Marfoq et al., "Personalized
    Federated Learning through Local Memorization", 2022.

    Args:
        neighbours: The number N of neighbours.
        lam: Their weight λ; 0 is FedAvg. By default each client chooses it on a fifth of its training data, which is
            left out of the store for that choice.
        scale: The scale σ of the distances.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        neighbours: int = 5,
        lam: float | None = None,
        scale: float = 1.0,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        client = KNNPerClient(Work.of(epochs, steps), neighbours, lam, scale)
        super().__init__(client, Averaging("all", reducer, server_optimizer))
