"""A new algorithm, from outside the package: each client is pulled towards the models that are most like its own."""

import torch

from plfed import FederatedTrainer
from plfed.algorithms import Aggregator, Algorithm, ClientCallback, Work
from plfed.data import Digits
from plfed.models import MLP


class PulledClient(ClientCallback):
    def __init__(self, work, mu):
        self.work, self.mu = work, mu

    def initial_state(self, model):
        return {"model": model}

    def local_update(self, cohort, message):
        def pull(v, batch):
            return self.mu * (v.params - message["anchor"][batch.rows])

        v = cohort.fit(cohort.state["model"], cohort.batches(self.work), correction=pull)
        return {"params": v.params}


class NeighbourServer(Aggregator):
    stacked = ("params",)

    def initial_state(self, server):
        return {"models": server.initial.params.repeat(server.num_clients, 1)}

    def personal_message(self, server, clients):
        models = server.state["models"]
        return {"anchor": (-torch.cdist(models[clients], models).square()).softmax(1) @ models}

    def aggregate(self, server, uploads):
        server.state["models"][uploads.clients] = uploads.stack("params")


class Neighbours(Algorithm):
    def __init__(self, mu: float = 0.1, epochs: int | None = None, steps: int | None = None):
        super().__init__(PulledClient(Work.of(epochs, steps), mu), NeighbourServer())


if __name__ == "__main__":
    trainer = FederatedTrainer(max_rounds=10)
    trainer.fit(MLP(), Digits(), Neighbours())
    trainer.test()
