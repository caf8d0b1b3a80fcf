"""FedGH: private bodies, and a head that the server trains on their class means."""

from plfed.algorithms.api import Aggregator, Algorithm, Amount, Cohort, Server, State, Uploads, Work
from plfed.algorithms.averaging import shared_part
from plfed.algorithms.fedper import SplitClient
from plfed.utils.checks import check_positive

SERVER_BATCH = 10


class FedGHClient(SplitClient):
    needs = ("classes", "features", "one head")

    def local_update(self, cohort: Cohort, message: State) -> State:
        w = cohort.fit(self.personalize(cohort, message), cohort.batches(self.work))
        cohort.state["model"] = w.select("body")
        return {"means": cohort.class_means(w), "held": cohort.class_counts().clamp(max=1)}


class FedGHServer(Aggregator):
    stacked = sparse = ("means", "held")

    def __init__(self, server_lr: float) -> None:
        self.server_lr = check_positive("server_lr", server_lr)

    def initial_state(self, server: Server) -> State:
        return {"model": shared_part(server, "head")}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        head, pairs = server.state["model"], uploads.stack("held").nonzero()
        for some in pairs[server.random("order").permutation(len(pairs)).tolist()].split(SERVER_BATCH):
            rows, labels = some.T
            head = head - self.server_lr * server.head_grad(head, uploads.stack("means")[rows, labels], labels)
        server.state["model"] = head


class FedGH(Algorithm):
    """A client trains its own body with the server's head, and sends the mean features μ_kc of each class it holds.

    The server trains the head for one shuffled pass over the pairs (μ_kc, c), ten at a time. A client predicts with its
    body and that head. Yi et al., "FedGH: Heterogeneous Federated Learning with Generalized Global Header", 2023.

    Args:
        server_lr: The size of the server's gradient steps.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    alike, reveals = ("head", "features"), ("statistics",)

    def __init__(self, server_lr: float = 0.01, epochs: Amount | None = None, steps: Amount | None = None) -> None:
        super().__init__(FedGHClient(Work.of(epochs, steps), "body"), FedGHServer(server_lr))
