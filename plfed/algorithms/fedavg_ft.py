"""FedAvg, then fine-tuning on each client."""

from typing import Literal

from plfed.algorithms.api import Algorithm, Amount, Cohort, State, Weights, Work
from plfed.algorithms.averaging import Averaging, FedAvgClient, ServerOptimizer
from plfed.algorithms.reducers import Reducer
from plfed.utils.checks import check_choice


class FineTuningClient(FedAvgClient):
    privacy_levels = ("client", "sample")

    def __init__(self, work: Work, finetune_epochs: int, finetune_part: str) -> None:
        super().__init__(work)
        self.finetuning = Work.of(finetune_epochs, None, prefix="finetune_")
        self.part = check_choice("finetune_part", finetune_part, ("head", "body", "all"))

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        return self.adapt(cohort, message, None)

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        return cohort.fit_part(cohort.model(message["model"]), work or self.finetuning, self.part)


class FedAvgFT(Algorithm):
    """FedAvg, where each client uses a copy of the global model that it has fine-tuned on its own training data.

    The baseline of Collins et al., 2021. A head is fine-tuned on cached, un-augmented features.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        finetune_epochs: Epochs of fine-tuning.
        finetune_part: What is fine-tuned.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    _client, _shared = FineTuningClient, "all"

    def __init__(
        self,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        finetune_epochs: int = 10,
        finetune_part: Literal["head", "body", "all"] = "head",
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        client = self._client(Work.of(epochs, steps), finetune_epochs, finetune_part)
        super().__init__(client, Averaging(self._shared, reducer, server_optimizer))
