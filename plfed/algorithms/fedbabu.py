"""FedBABU: train the body under a fixed head, then fine-tune."""

from typing import Literal

from plfed.algorithms.api import Algorithm, Amount, Cohort, State, Weights, Work, lora_layers
from plfed.algorithms.averaging import Averaging, ServerOptimizer
from plfed.algorithms.fedavg_ft import FineTuningClient
from plfed.algorithms.reducers import Reducer


class FedBABUClient(FineTuningClient):
    privacy_levels = ("client", "sample")

    def initial_state(self, model: Weights) -> State:
        head = model.select("head").named()
        if any(lora.b in head and lora.a not in head and not head[lora.b].any() for lora in lora_layers(model.part)):
            raise ValueError(
                "FedBABU keeps the head as it starts, and with LoRA's B at zero A would never move. Set the model's "
                "`personal` to head."
            )
        return super().initial_state(model)

    def local_update(self, cohort: Cohort, message: State) -> State:
        w = cohort.fit(cohort.model(message["model"]), cohort.batches(self.work), "body")
        return {"model": w.select("body")}


class FedBABU(Algorithm):
    """Clients train and share the body alone. The head keeps its initial value until each client fine-tunes.

    Oh et al., "FedBABU: Towards Enhanced Representation for Federated Image Classification", 2022.

    Args:
        epochs: Local epochs a round (default 1).
        steps: Local steps a round, in place of epochs.
        finetune_epochs: Epochs of fine-tuning.
        finetune_part: What is fine-tuned.
        reducer: Combines the updates (default: the mean, weighted by samples).
        server_optimizer: Applies the combined update with a torch optimizer.
    """

    def __init__(
        self,
        epochs: Amount | None = None,
        steps: Amount | None = None,
        finetune_epochs: int = 10,
        finetune_part: Literal["head", "body", "all"] = "head",
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        client = FedBABUClient(Work.of(epochs, steps), finetune_epochs, finetune_part)
        super().__init__(client, Averaging("body", reducer, server_optimizer))
