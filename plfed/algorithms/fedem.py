"""FedEM: shared component models, which each client mixes in its own proportions."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Weights, Work
from plfed.algorithms.averaging import FedAvgClient
from plfed.algorithms.ifca import starting_models
from plfed.algorithms.outputs import ModelPass, Objective, PredictionRule, RuledWeights
from plfed.utils.checks import check_choice, check_count


@dataclass
class Mixture(PredictionRule):
    """Σ_j r_j softmax(model j). The first model is the client's weights; the ``others`` are under ``j/name``."""

    shares: Tensor
    others: dict[str, Tensor] = field(default_factory=dict)

    def __call__(self, seen: ModelPass) -> Tensor:
        logits = [seen.logits]
        for j in range(1, len(self.shares)):
            own = {key.partition("/")[2]: tensor for key, tensor in self.others.items() if key.startswith(f"{j}/")}
            logits.append(seen.rerun(own))
        return (torch.stack(logits, 2).log_softmax(1) + self.shares.log()).logsumexp(2)


class FedEMClient(FedAvgClient):
    needs = ("classes",)

    def __init__(self, work: Work, keys: tuple[str, ...]) -> None:
        self.work, self.keys = work, keys

    def initial_state(self, model: Weights) -> State:
        return {"shares": model.params.new_full((len(self.keys),), 1 / len(self.keys))}

    def expect(self, cohort: Cohort, message: State) -> Tensor:
        """Update the shares r, and return q as ``[C, samples, J]``, padded with zeros."""
        found, q = zip(*(cohort.evaluate_all(message[key]) for key in self.keys), strict=True), []
        for shares, own in zip(cohort.state["shares"], found, strict=True):
            losses = torch.stack([F.cross_entropy(seen.logits, seen.labels, reduction="none") for seen in own], 1)
            q.append((shares.log() - losses).softmax(1))
            shares[:] = q[-1].mean(0)
        return pad_sequence(q, batch_first=True)

    def local_update(self, cohort: Cohort, message: State) -> State:
        upload = {}
        for key, q in zip(self.keys, self.expect(cohort, message).unbind(2), strict=True):
            batches = (batch.with_extras(sample_weights=batch.take(q)) for batch in cohort.batches(self.work))
            upload[key] = cohort.fit(cohort.model(message[key]), batches, loss=Objective(), name=key)
        return upload

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        first, *rest = (message[key] for key in self.keys)
        others = {f"{j}/{name}": tensor for j, model in enumerate(rest, 1) for name, tensor in model.named().items()}
        return RuledWeights(cohort.model(first), [Mixture(shares, others) for shares in cohort.state["shares"]])

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        self.expect(cohort, message)
        return self.personalize(cohort, message)


class FedEMServer(Aggregator):
    weighting = "samples"

    def __init__(self, keys: tuple[str, ...], redraw: str) -> None:
        self.keys, self.redraw = keys, check_choice("redraw", redraw, ("all", "head"))

    def initial_state(self, server: Server) -> State:
        return dict(zip(self.keys, starting_models(server, len(self.keys), self.redraw), strict=True))

    def message(self, server: Server) -> State:
        return dict(server.state)

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        server.state.update({key: uploads.mean(key) for key in self.keys})


class FedEM(Algorithm):
    """J models that start differently go down and up. With ℓ_ij the cross-entropy of model j on sample i::

        q_ij = softmax over j of (log r_kj − ℓ_ij),   r_kj ← mean_i q_ij
        model j trains on the batch mean of q_ij ℓ_ij

    Each model is averaged by samples, and a client predicts Σ_j r_kj softmax(model j). Marfoq et al., "Federated
    Multi-Task Learning under a Mixture of Distributions", 2021.

    Args:
        components: The number J of models; 1 is FedAvg.
        redraw: What is drawn anew in all models but the first: ``all``, or the ``head``, which keeps a pretrained body.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    def __init__(
        self,
        components: int = 3,
        redraw: Literal["all", "head"] = "all",
        epochs: Amount | None = None,
        steps: Amount | None = None,
    ) -> None:
        keys = tuple(f"component_{j}" for j in range(check_count("components", components)))
        super().__init__(FedEMClient(Work.of(epochs, steps), keys), FedEMServer(keys, redraw))
