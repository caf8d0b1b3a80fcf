"""FedPer: a shared body and a private head, trained together."""

from plfed.algorithms.api import Algorithm, Amount, ClientCallback, Cohort, PartLike, State, Weights, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.reducers import Reducer


class SplitClient(ClientCallback):
    """Keeps the ``private`` part, trains the whole model and sends the rest."""

    privacy_levels: tuple[str, ...] = ("client", "sample")

    def __init__(self, work: Work, private: PartLike) -> None:
        self.work, self.private = work, private

    def initial_state(self, model: Weights) -> State:
        return {"model": model.select(self.private)}

    def local_update(self, cohort: Cohort, message: State) -> State:
        w = cohort.fit(cohort.model(message["model"], cohort.state["model"]), cohort.batches(self.work))
        cohort.state["model"] = w.select(self.private)
        return {"model": w.select(message["model"].part)}


class FedPer(Algorithm):
    """Clients train the server's body φ with their own head h_k, and the server averages the bodies.

    Arivazhagan et al., "Federated Learning with Personalization Layers", 2019.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    alike: tuple[str, ...] | None = ("body",)
    _client, _shared, _private = SplitClient, "body", "head"

    def __init__(
        self,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        client = self._client(Work.of(epochs, steps), self._private)
        super().__init__(client, Averaging(self._shared, reducer, server_optimizer))
