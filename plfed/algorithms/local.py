"""Local: every client on its own."""

from plfed.protocol import Aggregator, Algorithm, ClientCallback, Cohort, Server, State, Uploads, Weights, Work


class LocalClient(ClientCallback):
    def __init__(self, work: Work) -> None:
        self.work = work

    def initial_state(self, model: Weights) -> State:
        return {"model": model}

    def local_update(self, cohort: Cohort, message: State) -> State:
        cohort.fit(cohort.state["model"], cohort.batches(self.work))
        return {}


class NoServer(Aggregator):
    def initial_state(self, server: Server) -> State:
        return {}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        """There is nothing to combine."""


class Local(Algorithm):
    """Each client trains its own model, and nothing is sent: v_k ← v_k − η g_k(v_k).

    Only the sampled clients train, so at equal settings a client does as much work as under FedAvg.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
    """

    def __init__(self, epochs: int | None = None, steps: int | None = None) -> None:
        super().__init__(LocalClient(Work.of(epochs, steps)), NoServer())
