"""FedLC: FedAvg with a margin for the classes that a client has few of."""

from plfed.algorithms.api import Algorithm, Amount, ClientCallback, Cohort, State, Work
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.outputs import Objective
from plfed.algorithms.reducers import Reducer
from plfed.utils.checks import check_range


class FedLCClient(ClientCallback):
    needs = ("classes",)

    def __init__(self, work: Work, tau: float, absent_count: float) -> None:
        self.work, self.tau = work, check_range("tau", tau)
        self.absent_count = check_range("absent_count", absent_count, 0, 1, "(]")

    def local_update(self, cohort: Cohort, message: State) -> State:
        shift = -self.tau * cohort.class_counts().clamp(min=self.absent_count).pow(-0.25).unsqueeze(1)
        batches = (batch.with_extras(shift=shift[batch.rows]) for batch in cohort.batches(self.work))
        return {"model": cohort.fit(cohort.model(message["model"]), batches, loss=Objective())}


class FedLC(Algorithm):
    """FedAvg on the cross-entropy of the logits h(z)_c − τ n_kc^(−1/4), where n_kc is client k's count of class c.

    Everyone predicts with the plain logits. Zhang et al., "Federated Learning with
    Label Distribution Skew via Logits Calibration", 2022.

    Args:
        tau: The size τ of the margins; 0 is FedAvg.
        absent_count: The count of a class that a client lacks, as 0 would give it an infinite margin. Other
            libraries take 1e-8, under which a client never learns that a sample is not of such a class.
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        tau: float = 1.0,
        absent_count: float = 0.1,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        client = FedLCClient(Work.of(epochs, steps), tau, absent_count)
        super().__init__(client, Averaging("all", reducer, server_optimizer))
