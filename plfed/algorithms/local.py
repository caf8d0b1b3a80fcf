"""Local: every client on its own."""

from collections.abc import Collection, Sequence

from plfed.algorithms.api import Aggregator, Algorithm, ClientCallback, Cohort, Server, State, Uploads, Weights, Work


class LocalClient(ClientCallback):
    privacy_levels: Collection[str] = ("client", "sample")

    def __init__(self, work: Work) -> None:
        self.work = work

    def initial_state(self, model: Weights) -> State:
        return {"model": model}

    def local_update(self, cohort: Cohort, message: State) -> State:
        cohort.fit(cohort.state["model"], cohort.batches(self.work))
        return {}


class NoServer(Aggregator):
    privacy_levels = ("client", "sample")

    def initial_state(self, server: Server) -> State:
        return {}

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        """There is nothing to combine."""


class EveryoneAlone(NoServer):
    privacy_levels = ("client", "sample")

    def select(self, server: Server) -> Sequence[int]:
        return range(server.num_clients)


class Local(Algorithm):
    """Each client trains its own model, and nothing is sent: v_k ← v_k − η g_k(v_k).

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        everyone: Whether every client trains in every round, whatever the participation. Otherwise only the
            sampled ones do, which is as much work as under FedAvg.
    """

    alike = ()

    def __init__(self, epochs: int | None = None, steps: int | None = None, everyone: bool | None = True) -> None:
        super().__init__(LocalClient(Work.of(epochs, steps)), EveryoneAlone() if everyone else NoServer())
