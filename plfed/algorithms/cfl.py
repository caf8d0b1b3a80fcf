"""CFL: FedAvg in clusters, which split when their members pull in opposite directions."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Weights, Work, average
from plfed.algorithms.averaging import FedAvgClient, stack_models
from plfed.algorithms.ifca import best_model
from plfed.utils.checks import check_count, check_range


def halves(changes: Tensor) -> list[bool]:
    """Whether each row is in the second of two groups, by complete linkage on −cos. The first row is in the first."""
    from scipy.cluster.hierarchy import cut_tree, linkage
    from scipy.spatial.distance import squareform

    directions = F.normalize(changes, dim=1)
    distances = (1 - directions @ directions.T).clamp(min=0).cpu().double().numpy()
    groups = cut_tree(linkage(squareform(distances, checks=False), "complete"), 2).flatten()
    return (groups != groups[0]).tolist()


class CFLClient(FedAvgClient):
    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        return best_model(cohort, message["models"])[0]


class CFLServer(Aggregator):
    stacked, needs_everyone = ("model",), True

    def __init__(self, eps1: float, eps2: float, warmup_rounds: int) -> None:
        self.eps1, self.eps2 = check_range("eps1", eps1), check_range("eps2", eps2)
        self.warmup_rounds = check_count("warmup_rounds", warmup_rounds, 0)

    def initial_state(self, server: Server) -> State:
        return {"models": stack_models([server.initial]), "clusters": [0] * server.num_clients}

    def personal_message(self, server: Server, clients: Sequence[int]) -> State:
        return {"model": server.state["models"][[server.state["clusters"][client] for client in clients]]}

    scoring_message = personal_message

    def newcomer_message(self, server: Server) -> State:
        return {"models": server.state["models"]}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        trained, before = uploads.stack("model"), [server.state["clusters"][client] for client in uploads.clients]
        groups, norms = [], []
        for j in range(len(server.state["models"].params)):
            rows = [row for row, cluster in enumerate(before) if cluster == j]
            changes = trained[rows] - server.state["models"][j]
            norms.append((mean := float(changes.mean(0).norm()), largest := float(changes.norm(dim=1).max())))
            if len(rows) > 2 and server.round > self.warmup_rounds and mean < self.eps1 and largest > self.eps2:
                sides = halves(changes)
                groups += [[row for row, own in zip(rows, sides, strict=True) if own == side] for side in (0, 1)]
            else:
                groups.append(rows)
        means = [average([trained[row] for row in rows], [1] * len(rows)) for rows in groups]
        server.state["models"] = stack_models(means)
        cluster_of = {uploads.clients[row]: j for j, rows in enumerate(groups) for row in rows}
        server.state["clusters"] = [cluster_of[client] for client in range(server.num_clients)]
        server.log("clusters", len(groups))
        for name, value in zip(("mean_update_norm", "max_update_norm"), max(norms, key=lambda n: n[1]), strict=True):
            server.log(name, value)

    def describe_clients(self, server: Server) -> State:
        return {"cluster": server.state["clusters"]}


class CFL(Algorithm):
    """All clients start in one cluster. With Δ_k a client's change to its cluster's model, a cluster splits in two if::

        ‖mean Δ_k‖ < ε₁   and   max ‖Δ_k‖ > ε₂

    and it has more than two members. Each cluster then adds the plain mean of its Δ_k. The thresholds depend on the
    model and the learning rate, so both norms are logged, for the cluster with the longest update. Sattler et al.,
    "Clustered Federated Learning: Model-Agnostic Distributed Multi-Task Optimization under Privacy Constraints", 2019.

    Args:
        eps1: The threshold ε₁; 0 is FedAvg with a uniform mean.
        eps2: The threshold ε₂.
        warmup_rounds: The rounds before any cluster may split.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    reveals = ("statistics",)

    def __init__(
        self,
        eps1: float = 0.4,
        eps2: float = 1.6,
        warmup_rounds: int = 20,
        epochs: Amount | None = None,
        steps: Amount | None = None,
    ) -> None:
        super().__init__(CFLClient(Work.of(epochs, steps)), CFLServer(eps1, eps2, warmup_rounds))
