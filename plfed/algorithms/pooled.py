"""Pooled: one model on everyone's data."""

from plfed.algorithms.api import Aggregator, Algorithm, ClientCallback, Cohort, Server, State, Uploads, Work


class IdleClient(ClientCallback):
    def local_update(self, cohort: Cohort, message: State) -> State:
        return {}


class PoolingServer(Aggregator):
    def __init__(self, work: Work) -> None:
        self.work = work

    def run_round(self, server: Server) -> None:
        server.state["model"] = server.fit_pooled(server.state["model"], self.work)

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        """There is nothing to combine."""


class Pooled(Algorithm):
    """One model trains on all clients' training samples, shuffled together: w ← w − η g(w).

    This is no federation. It shows what moving the data to one place would give, and is scored client by client like
    any other algorithm. Participation and drop-outs do not apply, and moving the data is not counted as traffic.

    Args:
        epochs: Epochs over all the samples a round (default 1).
        steps: Steps a round, in place of epochs.
    """

    def __init__(self, epochs: int | None = None, steps: int | None = None) -> None:
        super().__init__(IdleClient(), PoolingServer(Work.of(epochs, steps)))
