"""FedProto from outside the package: a loss on features, an upload that is no model, and a rule to predict by."""

from dataclasses import dataclass

import torch

from plfed import FederatedTrainer
from plfed.algorithms import Aggregator, Algorithm, ClientCallback, Objective, PredictionRule, RuledWeights, Work
from plfed.data import Digits
from plfed.models import MLP


@dataclass
class Nearest(PredictionRule):
    prototypes: torch.Tensor
    known: torch.Tensor

    def __call__(self, seen):
        logits = -(seen.features.unsqueeze(1) - self.prototypes).square().sum(2)
        return torch.where(self.known, logits, logits.amin(1, keepdim=True) - 30)


class PrototypeClient(ClientCallback):
    needs = ("classes", "features")

    def __init__(self, work, lam):
        self.work, self.lam = work, lam

    def initial_state(self, model):
        return {"model": model}

    def local_update(self, cohort, message):
        def pull(seen):
            errors = (seen.features - message["prototypes"][seen.labels]).square().mean(1)
            return self.lam * (errors * message["known"][seen.labels]).mean()

        v = cohort.fit(cohort.state["model"], cohort.batches(self.work), loss=Objective(pull))
        return {"means": cohort.class_means(v), "held": cohort.class_counts().clamp(max=1)}

    def personalize(self, cohort, message):
        return RuledWeights(cohort.state["model"], [Nearest(**message)] * len(cohort))

    def adapt(self, cohort, message, work):
        PrototypeClient(work or Work(epochs=10), self.lam).local_update(cohort, message)
        return self.personalize(cohort, message)


class PrototypeServer(Aggregator):
    summed = sparse = ("means", "held")

    def initial_state(self, server):
        prototypes = server.initial.params.new_zeros(server.task.classes, server.task.features)
        return {"prototypes": prototypes, "known": prototypes.any(1)}

    def message(self, server):
        return dict(server.state)

    def aggregate(self, server, uploads):
        holders = uploads.sum("held")
        sent = holders > 0
        server.state["prototypes"][sent] = uploads.sum("means")[sent] / holders[sent].unsqueeze(1)
        server.state["known"] |= sent


class Prototypes(Algorithm):
    def __init__(self, lam: float = 1.0, epochs: int | None = None, steps: int | None = None):
        super().__init__(PrototypeClient(Work.of(epochs, steps), lam), PrototypeServer())


if __name__ == "__main__":
    trainer = FederatedTrainer(max_rounds=10)
    trainer.fit(MLP(), Digits(), Prototypes())
    trainer.test()
