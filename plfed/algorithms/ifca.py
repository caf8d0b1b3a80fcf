"""IFCA: several models, of which each client trains the one that suits it best."""

from typing import Literal

import torch
from torch import Tensor

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Weights, Work, average
from plfed.algorithms.averaging import FedAvgClient, stack_models
from plfed.utils.checks import check_choice, check_count


def starting_models(server: Server, count: int, redraw: str) -> list[Weights]:
    """The initial weights, and others in which the part ``redraw`` is drawn anew."""
    models = [server.initial.clone(), *(server.draw_weights(f"model {j}", redraw) for j in range(1, count))]
    if count > 1 and torch.equal(models[0].params, models[-1].params) and server.initial.params.any():
        raise ValueError(
            f"The {count} models would all start equal, as no layer of the part {redraw!r} draws its weights in a "
            "`reset_parameters` method. Give your layers one."
        )
    return models


def best_model(cohort: Cohort, models: Weights) -> tuple[Weights, Tensor]:
    """For each client, the row of ``models`` with the lowest loss on its training data, and its index."""
    best = torch.stack([cohort.losses(models[j]) for j in range(len(models.params))]).argmin(0)
    return cohort.model(models[best]), best


class IFCAClient(FedAvgClient):
    def local_update(self, cohort: Cohort, message: State) -> State:
        w, cluster = best_model(cohort, message["models"])
        return {"model": cohort.fit(w, cohort.batches(self.work)), "cluster": cluster}

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        return best_model(cohort, message["models"])[0]

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        return self.personalize(cohort, message)


class IFCAServer(Aggregator):
    stacked = ("model", "cluster")

    def __init__(self, clusters: int, redraw: str) -> None:
        self.clusters, self.redraw = check_count("clusters", clusters), check_choice("redraw", redraw, ("all", "head"))

    def initial_state(self, server: Server) -> State:
        models = stack_models(starting_models(server, self.clusters, self.redraw))
        return {"models": models, "clusters": [None] * server.num_clients}

    def message(self, server: Server) -> State:
        return {"models": server.state["models"]}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        models, choices = [], uploads.stack("cluster").tolist()
        for j in range(self.clusters):
            returned = [uploads.stack("model")[row] for row, choice in enumerate(choices) if choice == j]
            models.append(average(returned, [1] * len(returned)) if returned else server.state["models"][j])
            server.log(f"cluster_{j}_size", len(returned))
        server.state["models"] = stack_models(models)
        for client, choice in zip(uploads.clients, choices, strict=True):
            server.state["clusters"][client] = choice

    def describe_clients(self, server: Server) -> State:
        return {"cluster": server.state["clusters"]}


class IFCA(Algorithm):
    """The server sends J models that start differently. A client trains the one with the lowest training loss.

    Each model becomes the plain mean of its returns, or stays if it has none. Ghosh et al., "An Efficient Framework
    for Clustered Federated Learning", 2020.

    Args:
        clusters: The number J of models; 1 is FedAvg with a uniform mean.
        redraw: What is drawn anew in all models but the first: ``all``, or the ``head``, which keeps a pretrained body.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    reveals = ("statistics",)

    def __init__(
        self,
        clusters: int = 4,
        redraw: Literal["all", "head"] = "all",
        epochs: Amount | None = None,
        steps: Amount | None = None,
    ) -> None:
        super().__init__(IFCAClient(Work.of(epochs, steps)), IFCAServer(clusters, redraw))
